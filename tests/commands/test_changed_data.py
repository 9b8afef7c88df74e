"""`evolens test` on other data, on changed data, and after manual edits to its results."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evolens.core.card import CARD_KEY, Card
from evolens.training import checkpoints
from tests.runs import draw_parts, read_metrics, read_splits

CLASSES = ("good", "scratch", "stain")
RESULT_FILES = ("metrics.json", "report.html", "review.csv", "predictions.npz")


def list_images(run, split):
    return [name for name, image_split in read_splits(run).items() if image_split == split]


def read_results(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES}


def rewrite_manifest(run, update_row):
    with (run / "manifest.csv").open(newline="") as file:
        rows = [update_row(row) for row in csv.DictReader(file)]
    with (run / "manifest.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def downgrade_run(run):
    """Remove the signatures and digests, which earlier releases did not store."""
    checkpoint = checkpoints.read_checkpoint(run / "best.ckpt")
    card = replace(Card.from_json(checkpoint[CARD_KEY]), signatures=())
    checkpoints.write_checkpoint(checkpoint | {CARD_KEY: card.to_json()}, run / "best.ckpt")
    rewrite_manifest(
        run, lambda row: {key: row[key] for key in ("path", "label", "group", "split")}
    )


@pytest.fixture
def root(parts, run_copy, tmp_path):
    """A writable copy of the data, to which `run_copy` refers."""
    root = shutil.copytree(parts, tmp_path / "data")
    for path in (run_copy / "config.yaml", run_copy / "manifest.csv"):
        path.write_text(path.read_text().replace(str(parts), str(root)))
    return root


@pytest.fixture
def altered_copies(parts, finished_run, tmp_path):
    """12 new images, and 12 training images that were re-encoded or shifted."""
    directory = draw_parts(tmp_path / "mixed", CLASSES, count=4, seed=7, prefix="new")
    for index, name in enumerate(list_images(finished_run, "train")[::3][:12]):
        pixels = np.asarray(Image.open(parts / name))
        if index % 2:
            Image.fromarray(pixels).save((directory / name).with_suffix(".jpg"))
        else:
            Image.fromarray(np.roll(pixels, 1, 1)).save(directory / name)
    return directory


def test_other_data_gets_its_own_output_directory(evolens, run_copy, tmp_path):
    evolens("test", run_copy)
    own_results = read_results(run_copy)
    for count in (2, 3):
        other = draw_parts(tmp_path / str(count) / "other", CLASSES, count, seed=9)
        evolens("test", run_copy, "--data.root", other)
    assert "--out" in evolens("test", run_copy, "--data.root", other, "--out", run_copy, code=2).err
    assert read_results(run_copy) == own_results
    assert {read_metrics(path)["count"] for path in run_copy.glob("test-other-*")} == {6, 9}


def test_altered_training_images_are_not_new_to_a_model_file(evolens, run_copy, altered_copies):
    evolens("export", run_copy, "--out", "line/line.onnx")
    command = ("test", "line/line.onnx", "--data.root", altered_copies, "--out", "results")
    assert "Left out 12 images" in evolens(*command).err
    metrics = read_metrics(Path("results"))
    assert (metrics["count"], len(metrics["findings"]["training_images"])) == (12, 12)
    evolens(*command, "--data.grouping", "off")
    assert read_metrics(Path("results"))["count"] == 24


def test_an_earlier_run_is_compared_with_its_training_files(evolens, run_copy, altered_copies):
    downgrade_run(run_copy)
    options = ("--data.root", altered_copies, "--out", "results")
    evolens("test", run_copy, *options)
    assert read_metrics(Path("results"))["count"] == 12
    shutil.copy(run_copy / "best.ckpt", "old.ckpt")
    assert "only exact copies" in evolens("test", "old.ckpt", *options).err


def test_doubtful_frames_are_also_scored_separately(evolens, run_copy, parts):
    other = draw_parts(Path("other"), CLASSES, count=3, seed=7, prefix="new")
    name = list_images(run_copy, "train")[0]
    Image.open(parts / name).point(lambda level: level - 15).save(other / name)
    output = evolens("test", run_copy, "--data.root", other, "--out", "results").out
    metrics = read_metrics(Path("results"))
    assert (metrics["count"], metrics["without_doubtful"]["count"]) == (10, 9)
    assert "Without the 1 doubtful frame" in output
    assert "Without the doubtful frames" in Path("results/report.html").read_text("utf-8")


def test_label_file_columns_can_be_named(evolens, run_copy):
    other = draw_parts(Path("other"), CLASSES, count=2, seed=7)
    lines = [f"{label}/part{index}.png,{label}" for label in CLASSES for index in range(2)]
    (other / "list.csv").write_text("\n".join(["shot,outcome", *lines]))
    options = ("--data.columns", "{path: shot, label: outcome}", "--out", "results")
    evolens("test", run_copy, "--data.root", other / "list.csv", *options)
    assert read_metrics(Path("results"))["count"] == 6


def test_a_replaced_test_image_is_reported(evolens, run_copy, root, parts):
    name = list_images(run_copy, "test")[0]
    shutil.copy(
        draw_parts(Path("other"), ["dent"], count=1, seed=5) / "dent/part0.png", root / name
    )
    assert name in evolens("test", run_copy).err
    metrics = read_metrics(run_copy)
    assert metrics["findings"] == {"replaced": [str(root / name)]}
    assert metrics["without_doubtful"]["count"] == metrics["count"] - 1
    assert "replaced after training: 1" in (run_copy / "report.html").read_text("utf-8")

    Image.open(parts / list_images(run_copy, "train")[0]).save(root / name, "JPEG")
    assert "now training images" in evolens("test", run_copy, code=1).err


@pytest.mark.parametrize("is_earlier_run", [False, True])
def test_a_moved_test_image_is_scored_under_its_new_class(evolens, run_copy, root, is_earlier_run):
    names = list_images(run_copy, "test")
    source = root / next(name for name in names if name.startswith("good/"))
    # Every class has a file of this name, so the move needs another name or a subdirectory.
    target = root / "stain" / (f"checked/{source.name}" if is_earlier_run else "renamed.png")
    if is_earlier_run:
        downgrade_run(run_copy)
    evolens("test", run_copy)
    before = read_metrics(run_copy)["classes"]
    target.parent.mkdir(exist_ok=True)
    source.rename(target)
    assert "good -> stain" in evolens("test", run_copy).err
    after = read_metrics(run_copy)["classes"]
    assert [after[label]["count"] - before[label]["count"] for label in CLASSES] == [-1, 0, 1]

    (root / "dent").mkdir()
    target.rename(root / "dent" / target.name)
    assert "good -> dent" in evolens("test", run_copy).err
    assert read_metrics(run_copy)["count"] == len(names) - 1


def test_a_move_onto_a_file_of_the_same_name_is_followed(evolens, run_copy, root):
    names = list_images(run_copy, "test")
    source = next(name for name in names if name.startswith("good/"))
    target = source.replace("good/", "stain/")
    (root / source).replace(root / target)
    assert "good -> stain" in evolens("test", run_copy).err
    assert read_metrics(run_copy)["count"] == len(names) - (target in names)


def test_a_rerun_keeps_manual_edits(evolens, run_copy):
    evolens("test", run_copy)
    file_names = {path.name for path in run_copy.iterdir()}
    evolens("test", run_copy, "--max_escape", 0.2)
    assert {path.name for path in run_copy.iterdir()} - {".lock"} <= file_names

    for number in (1, 2):
        for name in RESULT_FILES[:3]:
            with (run_copy / name).open("a") as file:
                file.write(f"note {number}")
        assert "review-2.csv" in evolens("test", run_copy).err
    assert (run_copy / "review.csv").read_bytes().endswith(b"note 1note 2")
    for name in ("metrics.backup-{}.json", "report.backup-{}.html"):
        for number in (1, 2):
            assert (run_copy / name.format(number)).read_bytes().endswith(b"note %d" % number)
    assert read_metrics(run_copy)["max_escape"] == 0.2


def test_results_without_checksums_are_kept(evolens, run_copy):
    (run_copy / "review.csv").write_text("edited under an earlier release")
    evolens("test", run_copy)
    assert (run_copy / "review.csv").read_text() == "edited under an earlier release"
    assert (run_copy / "review-2.csv").read_text("utf-8-sig").startswith('"path"')
