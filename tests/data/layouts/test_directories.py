import re
import shlex
import shutil
import subprocess

import pytest

from evolens.core.errors import EvolensError
from evolens.data.class_names import find_normal_classes
from evolens.data.layouts.reader import read_layout
from tests.data.layouts.trees import summarize_layout, write_images

CLASSES = ("good", "scratch")
SPLIT_COUNTS = {"train/good": 2, "train/scratch": 2, "test/good": 2, "test/scratch": 2}


@pytest.mark.parametrize(
    ("train_pattern", "test_pattern"),
    [
        ("training_set/training_set/{}", "test_set/test_set/{}"),
        ("Training Images/{}", "TestData/{}"),
        ("trainset/{}", "holdout/{}"),
        ("train2017/{}", "test2017/{}"),
        ("训练集/{}", "测试集/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train_cleaned/{}", "test/{}"),
        ("parts/parts/train/{}", "parts/parts/test/{}"),
        ("images/train/{}", "images/test/{}"),
        ("train/images/{}", "test/images/{}"),
        ("train/{}/images", "test/{}/batch1"),
        ("{}/train", "{}/test"),
        ("train_{}", "test_{}"),
    ],
)
def test_split_directories_are_not_classes(tmp_path, train_pattern, test_pattern):
    patterns = (train_pattern, test_pattern)
    write_images(tmp_path, [pattern.format(label) for pattern in patterns for label in CLASSES])
    assert summarize_layout(tmp_path) == (SPLIT_COUNTS, {})


@pytest.mark.parametrize(
    "directories",
    [
        ["bus", "train", "truck"],
        ["bus/images", "train/images"],
        ["bullet_train", "test_tube"],
        ["invalid/day1", "valid/day1"],
        ["drawings", "photos"],
        ["cat/batch1", "cat/batch2", "dog/batch1", "dog/batch2"],
        ["class1/back", "class1/front", "class2/back", "class2/front"],
        ["defect/dent", "defect/scratch", "good"],
        ["control", "test"],
    ],
)
def test_classes_with_misleading_names_are_kept(tmp_path, directories):
    counts, findings = summarize_layout(write_images(tmp_path, directories))
    assert set(counts) == {"/" + directory.split("/")[0] for directory in directories}
    assert sum(counts.values()) == 2 * len(directories)
    assert findings == {}


def test_a_lone_class_is_not_a_wrapper(tmp_path):
    write_images(tmp_path / "normal", ["good/day1", "good/day2"])
    assert summarize_layout(tmp_path / "normal")[0] == {"/good": 4}
    write_images(tmp_path / "faulty", ["dent/left", "dent/right"])
    assert summarize_layout(tmp_path / "faulty", classes=["Dent", "good"])[0] == {"/Dent": 4}


@pytest.mark.parametrize("directory", ["val/images", "test", "test/unknown", "extra_images"])
def test_unlabelled_directories_are_reported(tmp_path, directory):
    write_images(tmp_path, ["train/good/images", "train/scratch/images", directory])
    assert summarize_layout(tmp_path) == (
        {"train/good": 2, "train/scratch": 2},
        {"unlabelled": [f"{directory}/0.png", f"{directory}/1.png"]},
    )


@pytest.mark.parametrize("directory", ["test", "Unlabeled"])
def test_an_unlabelled_directory_beside_classes_is_not_a_class(tmp_path, directory):
    counts, findings = summarize_layout(write_images(tmp_path, [*CLASSES, directory]))
    assert counts == {"/good": 2, "/scratch": 2}
    assert len(findings["unlabelled"]) == 2


def test_an_image_beside_the_wrapper_is_reported(tmp_path):
    write_images(tmp_path, ["parts/good", "parts/scratch"])
    write_images(tmp_path, ["."], 1, "preview.png")
    manifest, (finding,) = read_layout(tmp_path)
    assert (manifest.base, manifest.rows[0].path) == (tmp_path / "parts", "good/0.png")
    assert finding.items == ["preview.png"]


@pytest.mark.parametrize(
    "directories",
    [
        [f"{name}/{split}" for name in ("a", "b") for split in ("train/x", "train/y", "test/x")],
        ["bottle/good", "bottle/crack", "cable/good", "cable/cut"],
        ["day1/cat", "day1/dog", "day2/cat", "day2/dog"],
        ["images/cat", "images/dog", "figures"],
        ["train/a/ok", "train/a/ng", "train/b/ok", "train/b/ng"],
    ],
)
def test_several_datasets_are_refused_with_a_root_that_works(tmp_path, directories):
    with pytest.raises(EvolensError, match="data set") as error:
        read_layout(write_images(tmp_path, directories))
    root = re.search(r"--data.root (\S+),", str(error.value))[1]
    labels = {row.label for row in read_layout(tmp_path / root)[0].rows}
    assert len(labels) == 2
    assert labels <= {directory.split("/")[-1] for directory in directories}


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
@pytest.mark.parametrize("passes_directory", [False, True])
def test_an_archive_is_refused_with_a_command_that_works(
    tmp_path, archive_format, passes_directory
):
    source = write_images(tmp_path / "source", ["parts/good", "parts/scratch"])
    archive = shutil.make_archive(tmp_path / "downloads" / "my parts", archive_format, source)
    with pytest.raises(EvolensError, match="unpack the archive") as error:
        read_layout(tmp_path / ("downloads" if passes_directory else archive))
    command, root = re.search(r"`(.*)`, then pass --data.root (.*)", str(error.value)).groups()
    subprocess.run(shlex.split(command), check=True)
    assert summarize_layout(tmp_path / shlex.split(root)[0])[0] == {"/good": 2, "/scratch": 2}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["Pass", "Fail"], ["Pass"]),
        (["non-defective", "defective"], ["non-defective"]),
        (["NoDefect", "Defect"], ["NoDefect"]),
        (["No-Anomaly", "Cell", "Cell-Multi"], ["No-Anomaly"]),
        (["良品", "不良品"], ["良品"]),
        (["合格", "不合格"], ["合格"]),
        (["0_good", "1_bad"], ["0_good"]),
        (["MT_Crack", "MT_Free"], ["MT_Free"]),
        (["def_front", "ok_front"], ["ok_front"]),
        (["ＯＫ", "ＮＧ"], ["ＯＫ"]),
        (["good", "not_good", "no good"], ["good"]),
        (["not_ok", "not_sharp"], []),
        (["abnormal", "sugar_free", "bypass"], []),
        (["crack", "free", "pass"], ["free", "pass"]),
    ],
)
def test_usual_names_of_the_normal_class(classes, expected):
    assert find_normal_classes(classes) == expected
