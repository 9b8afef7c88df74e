"""Whole commands on multi-label data, and on good images only."""

import numpy as np
import pytest
from PIL import Image

from tests.runs import MARKS, draw_parts, get_quick_fit_args, read_metrics

SEARCH_ARGS = (
    *("search", "--generations", 1, "--population", 2, "--short_images", 128, "--playoff", 0),
    *("--final_epochs", 12, "--strengths", "[0]", "--max_macs", 100_000),
)


@pytest.fixture(scope="module")
def label_file(tmp_path_factory):
    directory, rng, lines = tmp_path_factory.mktemp("lists"), np.random.default_rng(0), []
    for index, cell in enumerate(["good", "scratch", "stain", "scratch;stain"] * 30):
        pixels = rng.integers(20, 160, (32, 32), dtype=np.uint8)
        for label in cell.split(";"):
            pixels[MARKS[label]] += 80
        Image.fromarray(pixels).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{cell}\n")
    (directory / "labels.csv").write_text("".join(["path,label\n", *lines]), encoding="utf-8")
    return directory / "labels.csv"


def test_fit_learns_several_labels_for_an_image(evolens, tmp_path, label_file):
    evolens(*get_quick_fit_args(label_file, epochs=6), "--data.grouping", "off", "--out", "run")
    assert "Mean average precision" in evolens("test", "run").out
    metrics = read_metrics(tmp_path / "run")
    assert metrics["task"] == "multilabel"
    assert metrics["mean_average_precision"] > 0.95 and metrics["exact_match"] > 0.85


def test_search_learns_several_labels_for_an_image(evolens, tmp_path, label_file, inline_jobs):
    args = (*SEARCH_ARGS, "--data.root", label_file, "--data.grouping", "off", "--out", "run")
    evolens(*args)
    assert read_metrics(tmp_path / "run")["mean_average_precision"] > 0.9
    inline_jobs.clear()
    assert "only its decision rule changes" in evolens(*args, "--max_overkill", 0.5).err
    evolens(*args)
    assert not inline_jobs and read_metrics(tmp_path / "run")["max_overkill"] == 0.5


@pytest.mark.parametrize("command", [("search",), ("fit", "--config", "mnist.yaml")])
def test_classifiers_refuse_good_images_alone(evolens, tmp_path, command):
    root = draw_parts(tmp_path / "parts", ["good"])
    captured = evolens(*command, "--data.root", root, "--data.grouping", "off", code=2)
    assert "only good parts" in captured.err and "fit --config auto.yaml" in captured.err
