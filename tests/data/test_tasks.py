"""Data sets with good images only, and with several labels for an image."""

import json

import numpy as np
import pytest

from evolens.core.errors import EvolensError
from evolens.data.held_out import load_held_out
from evolens.data.layouts.reader import read_layout
from evolens.data.pipeline import load_dataset, load_stored_dataset
from evolens.data.run_split import load_run_split
from evolens.data.settings import DataSettings
from tests.data.layouts.trees import draw_texture, save_image, write_lines


def write_counts(root, counts, prefix=""):
    for directory, count in counts.items():
        for index in range(count):
            name = f"{prefix}{index}.png"
            save_image(root / directory / name, draw_texture(f"{directory}/{name}"))
    return root


def get_settings(root, **fields):
    return DataSettings(root=str(root), grouping="off", **fields)


def count_labels(dataset):
    return [np.bincount(frames.labels, minlength=2).tolist() for frames in dataset.splits.values()]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"train/good": 10, "test/good": 2, "test/crack": 3, "test/dent": 1}, [8, 2, 2, 4]),
        ({"train": 10, "test/good": 2, "test/crack": 4}, [8, 2, 2, 4]),
        ({"train/good": 10, "test/OK": 2, "test/anomaly": 4}, [8, 2, 2, 4]),
        ({"train/good": 8, "val/good": 2, "val/crack": 4, "test/good": 2}, [8, 2, 2, 4]),
        ({"train/good": 10, "val/crack": 4, "test/good": 2}, [8, 2, 2, 4]),
        ({"good": 25}, [16, 4, 5, 0]),
        ({"": 25}, [16, 4, 5, 0]),
    ],
)
def test_good_images_alone_give_the_anomaly_task(tmp_path, counts, expected):
    dataset = load_dataset(get_settings(write_counts(tmp_path / "parts", counts)))
    card = dataset.card
    assert (card.task, card.classes, card.normal) == ("anomaly", ("good", "anomaly"), "good")
    assert count_labels(dataset) == [[expected[0], 0], [expected[1], 0], expected[2:]]


def test_normal_class_may_be_configured_for_the_anomaly_task(tmp_path):
    write_counts(tmp_path, {"train/pcb": 10, "test/pcb": 2, "test/bent": 2})
    with pytest.raises(EvolensError, match=r"--data\.normal pcb"):
        load_dataset(get_settings(tmp_path))
    assert load_dataset(get_settings(tmp_path, normal="pcb")).card.classes == ("pcb", "anomaly")


def test_stored_and_other_faults_count_as_anomaly(tmp_path):
    root = write_counts(tmp_path / "parts", {"train/good": 10, "test/good": 2, "test/crack": 3})
    settings, manifest_path = get_settings(root), tmp_path / "manifest.csv"
    dataset = load_dataset(settings)
    dataset.manifest.write(manifest_path)
    restored = load_stored_dataset(manifest_path, settings)
    assert (restored.card, restored.fingerprint) == (dataset.card, dataset.fingerprint)
    frames = load_run_split(manifest_path, settings, dataset.card, "test")
    assert (frames.labels.tolist(), frames.findings) == ([1, 1, 1, 0, 0], [])
    other = write_counts(tmp_path / "other", {"good": 1, "hole": 2}, "new")
    assert load_held_out(other, dataset.card, settings).labels.tolist() == [0, 1, 1]
    with pytest.raises(EvolensError, match="no labelled images"):
        load_held_out(other / "hole", dataset.card)


@pytest.mark.parametrize("is_root_a_file", [True, False])
@pytest.mark.parametrize(
    "lines",
    [
        ["path,label", "0.png,good", "1.png,dent", "2.png,hole; Dent", "3.png,hole"],
        ["path,label", "0.png,", "1.png,dent", "2.png,dent;hole", "3.png,hole"],
        ["path,label", "0.png,good", "1.png,dent", "2.png,dent|hole", "3.png,hole"],
        ["path,labels", "0.png,good", "1.png,dent", "2.png,dent hole", "3.png,hole"],
        ["path,label", "0.png,good", "2.png,hole", "1.png,dent", "2.png,dent", "3.png,hole"],
        ["path,dent,hole", "0.png,0,0", "1.png,1,0", "2.png,1,1", "3.png,0,1"],
        ["path,good,dent,hole", "0.png,1,0,0", "1.png,0,1,0", "2.png,0,1,1", "3.png,0,0,1"],
        [
            json.dumps({"path": f"{index}.png", "labels": labels})
            for index, labels in enumerate([[], ["dent"], ["dent", "hole"], ["hole"]])
        ],
    ],
)
def test_every_notation_of_several_labels_is_read(tmp_path, lines, is_root_a_file):
    path = write_counts(tmp_path, {"": 4}) / ("labels.jsonl" if "{" in lines[0] else "labels.csv")
    write_lines(path, *lines)
    rows = read_layout(path if is_root_a_file else tmp_path)[0].rows
    labels = [[label.lower() for label in row.labels] for row in sorted(rows)]
    assert labels == [["good"], ["dent"], ["dent", "hole"], ["hole"]]


def test_a_class_directory_with_a_semicolon_stays_one_class(tmp_path):
    root = write_counts(tmp_path / "parts", {"a": 5, "b": 5, "a;b": 5})
    settings, manifest_path = get_settings(root), tmp_path / "manifest.csv"
    dataset = load_dataset(settings)
    assert (dataset.card.task, dataset.card.classes) == ("multiclass", ("a", "a;b", "b"))
    dataset.manifest.write(manifest_path)
    assert load_stored_dataset(manifest_path, settings).card == dataset.card
    assert load_dataset(get_settings(manifest_path)).card.classes == dataset.card.classes


def test_multilabel_file_with_class_directories_adds_only_groups(tmp_path):
    write_counts(tmp_path, {"good": 1, "faulty": 1})
    write_lines(tmp_path / "types.csv", "path,a,b,group", "good/0.png,0,0,7", "faulty/0.png,1,1,7")
    manifest, findings = read_layout(tmp_path)
    assert [(row.labels, row.group) for row in manifest.rows] == [
        (["faulty"], "7"),
        (["good"], "7"),
    ]
    assert [finding.kind for finding in findings] == ["label_lists"]


def test_label_matrix_is_stratified_stored_and_restored(tmp_path):
    cells = ["good"] * 10 + ["a"] * 10 + ["a;b"] * 7 + ["a;rare", "b;rare", "good;rare"]
    path, manifest_path = write_counts(tmp_path, {"": 30}) / "labels.csv", tmp_path / "run.csv"
    write_lines(path, "path,label", *(f"{index}.png,{cell}" for index, cell in enumerate(cells)))
    dataset = load_dataset(settings := get_settings(path))
    assert (dataset.card.task, dataset.card.classes) == ("multilabel", ("a", "b", "good", "rare"))
    counts = np.array([frames.label_matrix.sum(axis=0) for frames in dataset.splits.values()])
    assert counts.all() and counts.sum(axis=0).tolist() == [18, 8, 10, 3]
    dataset.manifest.write(manifest_path)
    assert load_stored_dataset(manifest_path, settings).fingerprint == dataset.fingerprint
    frames = load_run_split(manifest_path, settings, dataset.card, "test")
    assert np.array_equal(frames.label_matrix, dataset.splits["test"].label_matrix)
    assert not frames.findings
