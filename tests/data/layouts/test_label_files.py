import json
import re
import unicodedata

import pytest
import yaml

from evolens.core.errors import EvolensError, UsageError
from evolens.data.layouts.reader import read_layout
from tests.data.layouts.trees import (
    draw_mask,
    summarize_layout,
    write_images,
    write_lines,
)

LABELS = ["good", "too dark", "good", "too dark"]
EXPECTED = {f"images/a{index}.png": label for index, label in enumerate(LABELS)}


def read_labels(root, **options):
    """Return each image's label by its last directory and its name."""
    manifest, _ = read_layout(root, **options)
    return {
        "/".join(manifest.resolve_path(row).split("/")[-2:]): row.label for row in manifest.rows
    }


def format_lines(pattern):
    return [
        pattern.format(index=index, label=label, is_good=1 - index % 2, is_dark=index % 2)
        for index, label in enumerate(LABELS)
    ]


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "parts", ["images"], 4, "a{}.png")


@pytest.mark.parametrize("passes_file", [False, True])
@pytest.mark.parametrize(
    ("name", "header", "pattern"),
    [
        ("labels.csv", "filename,class", "a{index}.png,{label}"),
        ("metadata.csv", "file_name,label", "images/a{index}.png,{label}"),
        ("list.tsv", "Image\tClass Name", "A{index}.PNG\t{label}"),
        ("data.csv", "id,label", "a{index},{label}"),
        ("data.csv", ",id,shot,label", "{index},9{index},a{index}.png,{label}"),
        ("data.csv", "image_id,width,defect_class", "a{index},32,{label}"),
        ("data.csv", "path,label", "C:\\old\\images\\a{index}.png,{label}"),
        ("_classes.csv", "filename, good, too dark", "a{index}.png, {is_good}, {is_dark}"),
        ("labels.csv", None, "a{index}.png,{label}"),
        ("labels.txt", None, "images/a{index}.png {label}"),
        ("labels.txt", "# path label", "images/a{index}.png\t{label}"),
        ("labels.txt", "image label", "a{index}.png {label}"),
        ("annotations/all.csv", "path,label", "../images/a{index}.png,{label}"),
        ("annotations/all.csv", "path,label", "a{index}.png,{label}"),
        ("metadata.jsonl", None, '{{"file_name": "a{index}.png", "label": "{label}"}}'),
    ],
)
def test_label_file_forms(root, name, header, pattern, passes_file):
    path = write_lines(root / name, *filter(None, [header]), *format_lines(pattern))
    assert read_labels(path if passes_file else root) == EXPECTED


def test_json_objects(root):
    records = {
        str(index): {"image_filepath": path, "anomaly_class": label}
        for index, (path, label) in enumerate(EXPECTED.items())
    }
    for value in (records, list(records.values()), EXPECTED):
        write_lines(root / "module_metadata.json", json.dumps(value, indent=1))
        assert read_labels(root.parent) == EXPECTED


@pytest.mark.parametrize("passes_file", [False, True])
@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("photo,serial,defect", "a{index}.png,{index},{label}"),
        ("file,defect", "a{index},{label}"),
        (None, "a{index}.png,{label},{index}"),
    ],
)
def test_unusual_columns_are_refused_with_a_flag_that_works(root, header, pattern, passes_file):
    path = write_lines(root / "line3.csv", *filter(None, [header]), *format_lines(pattern))
    with pytest.raises(EvolensError, match=r"line3\.csv") as error:
        read_layout(path if passes_file else root)
    columns = yaml.safe_load(re.search(r'--data.columns "(.*)"', str(error.value))[1])
    assert read_labels(path if passes_file else root, columns=columns) == EXPECTED


def test_wrong_columns_are_named(root):
    write_lines(root / "labels.csv", "file,defect", *format_lines("a{index}.png,{label}"))
    with pytest.raises(EvolensError, match="'fault' for label, but the columns are: file, defect"):
        read_layout(root, columns={"label": "fault"})
    with pytest.raises(UsageError, match="got 'class'"):
        read_layout(root, columns={"class": "defect"})


def test_one_hot_file_in_each_split(tmp_path):
    for split in ("train", "valid"):
        write_images(tmp_path, [split], 3)
        lines = ["filename, good, scratch", "0.png, 1, 0", "1.png, 0, 1", "2.png, 0, 1"]
        write_lines(tmp_path / split / "_classes.csv", *lines)
    counts = {"train/good": 1, "train/scratch": 2, "val/good": 1, "val/scratch": 2}
    assert summarize_layout(tmp_path) == (counts, {})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["image,ok,hole", "a0.png,0,0", "a1.png,0,1"], "line 2 sets no class"),
        (["image,a,b", "a0.png,,1.0", "a1.png,1,", "a2.png,0,1", "a3.png,N/A,1"], "5 has 'N/A'"),
        (["image,label", "a0.png,ok", "a1.png,a;b", "a2.png,"], "line 4 needs both"),
    ],
)
def test_rows_without_a_class_are_refused(root, lines, cause):
    write_lines(root / "train.csv", *lines)
    with pytest.raises(EvolensError, match=cause):
        read_layout(root)


def test_competition_layout(tmp_path):
    write_images(tmp_path, ["train_images", "test_images"], 4)
    write_images(tmp_path, ["train_masks"], 4, draw=draw_mask)
    write_lines(tmp_path / "train.csv", "id,label", *format_lines("{index},{is_dark}"))
    write_lines(tmp_path / "test.csv", "id,width", *format_lines("{index},32"))
    write_lines(tmp_path / "sample_submission.csv", "id,label", *format_lines("{index},0"))
    expected = {f"train_images/{index}.png": str(index % 2) for index in range(4)}
    assert read_labels(tmp_path) == read_labels(tmp_path / "train.csv") == expected
    assert len(summarize_layout(tmp_path)[1]["unlabelled"]) == 4


def test_lists_give_the_splits(root):
    lines = format_lines("images/a{index}.png {is_dark}")
    for name, selected in {"trainval": lines[:3], "train": lines[:2], "val": lines[2:3]}.items():
        write_lines(root / f"{name}.txt", *selected)
    write_lines(root / "test.txt", lines[3])
    assert summarize_layout(root) == ({"train/0": 1, "train/1": 1, "val/0": 1, "test/1": 1}, {})


def test_path_lists_split_class_directories(tmp_path):
    write_images(tmp_path, ["images/cat", "images/dog"])
    write_lines(tmp_path / "meta/train.txt", "cat/0", "dog/0")
    write_lines(tmp_path / "meta/test.txt", "cat/1", "dog/1")
    counts = {"train/cat": 1, "train/dog": 1, "test/cat": 1, "test/dog": 1}
    assert summarize_layout(tmp_path) == (counts, {})


@pytest.mark.parametrize("directories", [["batch1", "batch2"], ["left", "right"]])
def test_a_label_file_overrides_directories_that_are_not_classes(tmp_path, directories):
    write_images(tmp_path, directories)
    lines = [f"{name}/{index}.png,{'xy'[index]}" for name in directories for index in range(2)]
    write_lines(tmp_path / "labels.csv", "path,label", *lines)
    assert summarize_layout(tmp_path) == ({"/x": 2, "/y": 2}, {})
    write_lines(tmp_path / "labels.csv", "path,defect", *lines)
    with pytest.raises(EvolensError, match="label: defect"):
        read_layout(tmp_path)


@pytest.mark.parametrize(
    ("header", "labels", "expected_kinds"),
    [
        ("path,label", ["0", "0", "1", "1"], []),
        ("path,label", ["cat", "dog", "dog", "dog"], ["label_conflicts"]),
        ("path,label", ["manx", "siamese", "pug", "pug"], ["label_conflicts"]),
        ("path,photographer", ["A", "B", "A", "B"], ["label_file"]),
    ],
)
def test_class_directories_override_a_label_file(tmp_path, header, labels, expected_kinds):
    write_images(tmp_path, ["cat", "dog"])
    paths = ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"]
    write_lines(tmp_path / "notes.csv", header, *map(",".join, zip(paths, labels, strict=True)))
    counts, findings = summarize_layout(tmp_path)
    assert (counts, list(findings)) == ({"/cat": 2, "/dog": 2}, expected_kinds)


def test_a_manifest_adds_groups_to_class_directories(tmp_path):
    write_images(tmp_path, ["good", "dent"])
    write_lines(tmp_path / "manifest.csv", "path,label,group", "good/0.png,good,7")
    assert [row.group for row in read_layout(tmp_path)[0].rows] == ["", "", "7", ""]
    write_lines(tmp_path / "manifest.csv", "path,label,group", "good/0.png,good,7", "good/1.png,,7")
    with pytest.raises(EvolensError, match="line 3"):
        read_layout(tmp_path)


def test_unrelated_text_files_are_ignored(tmp_path):
    write_images(tmp_path, ["cat", "dog"])
    write_lines(tmp_path / "classes.txt", "0 cat", "1 dog")
    write_lines(tmp_path / "labels.csv", "id,label", "0,cat", "1,dog")
    write_lines(tmp_path / "labels.json", '{"0": "cat", "1": "dog"}')
    write_lines(tmp_path / "notes.txt", 'Taken on line 3, "night shift')
    write_lines(tmp_path / "cat/0.txt", "0 0.5 0.5 0.1 0.1", "1 0.5 0.5 0.1 0.1")
    assert summarize_layout(tmp_path) == ({"/cat": 2, "/dog": 2}, {})


def test_a_detection_set_is_refused(tmp_path):
    write_images(tmp_path, ["group1/1", "group2/2"], 2, "{}_test.jpg")
    lines = [f"group1/1/{index}.jpg group1/1_not/{index}.txt" for index in range(2)]
    write_lines(tmp_path / "trainval.txt", *lines)
    with pytest.raises(EvolensError, match=r"trainval\.txt.*path,label"):
        read_layout(tmp_path)


def test_conflicting_label_files_are_refused(root):
    write_lines(root / "labels.csv", "path,label", *format_lines("a{index}.png,{label}"))
    write_lines(root / "labels_v2.csv", "path,label", *format_lines("a{index}.png,good"))
    with pytest.raises(EvolensError, match=r"different labels to images/a1\.png.*--data\.root"):
        read_layout(root)


def test_an_ambiguous_id_is_refused(tmp_path):
    write_images(tmp_path, ["left", "right"], 4, "a{}.png")
    path = write_lines(tmp_path / "labels.csv", "id,label", *format_lines("a{index},{label}"))
    for root in (tmp_path, path):
        with pytest.raises(EvolensError, match=r"a0 could be left/a0\.png or right/a0\.png"):
            read_layout(root)


@pytest.mark.parametrize("passes_file", [False, True])
@pytest.mark.parametrize(
    "forms", [("NFD", "NFD", "NFC"), ("NFC", "NFC", "NFD"), ("NFC", "NFD", "NFC")]
)
def test_unicode_normalization_is_ignored(tmp_path, forms, passes_file):
    texts = ("été", "rayé{}", "été/rayé")
    directory, name, listed = map(unicodedata.normalize, forms, texts, strict=True)
    write_images(tmp_path, [directory], 2, f"{name}.png")
    path = write_lines(
        tmp_path / "labels.csv", "path,label", f"{listed}0.png,x", f"{listed}1.png,y"
    )
    assert read_labels(path if passes_file else tmp_path) == {
        f"{directory}/{name.format(index)}.png": label for index, label in enumerate("xy")
    }


def test_a_missing_file_is_not_replaced_by_a_namesake(tmp_path):
    write_images(tmp_path, ["new", "backup/new"], 3)
    (tmp_path / "new/2.png").unlink()
    lines = [f"new/{index}.png,{'xyy'[index]}" for index in range(3)]
    path = write_lines(tmp_path / "labels.csv", "path,label", *lines)
    for root in (tmp_path, path):
        assert [row.path for row in read_layout(root)[0].rows] == [line[:-2] for line in lines]
