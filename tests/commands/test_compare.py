"""`compare` on two runs whose data overlap."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import evolens as api
from evolens.cli import main
from evolens.core.card import CARD_KEY
from evolens.evaluation.paired import compute_paired_difference
from tests.runs import draw_parts, get_quick_fit_args, read_splits


@pytest.fixture(scope="module")
def retrained(tmp_path_factory, parts):
    """A run with another input size and split, on `parts` and a new class; and its data."""
    directory = tmp_path_factory.mktemp("retrained")
    root = shutil.copytree(parts, directory / "data")
    draw_parts(root, ["good", "dent"], count=20, seed=5, prefix="week2_")
    args = (*get_quick_fit_args(root), "--data.size", 24, "--data.split_seed", 1)
    assert main([*map(str, args), "--out", str(directory / "run")]) == 0
    return directory / "run", root


def test_both_models_are_scored_on_the_frames_new_to_both(evolens, finished_run, retrained):
    run, root = retrained
    result = json.loads(evolens("compare", finished_run, run, "--data.root", root, "--json").out)
    old_splits = read_splits(finished_run)
    expected = {
        path
        for path, split in read_splits(run).items()
        if split == "test" == old_splits.get(path, "test")
    }
    assert result["count"] == result["old"]["count"] == result["new"]["count"] == len(expected)

    # The old model lacks the class, so it gets every such frame wrong.
    dents = {path for path in expected if path.startswith("dent/")}
    assert result["old"]["classes"]["dent"]["count"] == len(dents) > 0
    assert result["old"]["classes"]["dent"]["top1"] == 0
    changed = {"/".join(change["path"].split("/")[-2:]): change for change in result["changed"]}
    assert dents <= changed.keys() <= expected
    assert {changed[path]["outcome"] for path in dents} == {"improvement"}
    for key, difference in result["differences"].items():
        assert difference["value"] == pytest.approx(result["new"][key] - result["old"][key])

    (directory,) = run.glob("compare-*")
    assert json.loads((directory / "comparison.json").read_bytes()) == result
    page = (directory / "comparison.html").read_text(encoding="utf-8")
    assert page.count("<img") == len(changed)
    assert all(path in page for path in changed)
    assert str(root) not in page


def test_a_model_file_agrees_with_its_run(evolens, run_copy, tmp_path):
    model_file = api.export(run_copy, out=tmp_path / "line" / "model.onnx")
    comparison = api.compare(model_file, run_copy)
    assert comparison.count == list(read_splits(run_copy).values()).count("test")
    assert comparison.changed == []
    assert not any(difference.is_significant for difference in comparison.differences.values())
    assert "No verdict changed" in evolens("compare", model_file, run_copy).out


def test_changed_verdicts_beyond_the_gallery_are_listed_as_text(
    evolens, finished_run, run_copy, tmp_path, monkeypatch
):
    monkeypatch.setattr("evolens.reporting.comparison_report.MAX_THUMBNAIL_COUNT", 2)
    draw_parts(tmp_path / "new", ["good", "stain"], count=12, seed=7, prefix="a&b")
    evolens("validate", run_copy, "--threshold", 1e-12)
    output = evolens("compare", finished_run, run_copy, "--data.root", "new", "--out", "out").out
    assert "worse" in next(line for line in output.splitlines() if line.startswith("Overkill"))
    changed = json.loads((tmp_path / "out/comparison.json").read_bytes())["changed"]
    assert {(change["label"], change["outcome"]) for change in changed} == {("good", "regression")}
    page = (tmp_path / "out/comparison.html").read_text(encoding="utf-8")
    assert (page.count("<img"), page.count("a&amp;b")) == (2, len(changed))


def test_data_that_either_model_has_seen_is_refused(evolens, finished_run, retrained, tmp_path):
    run, root = retrained
    old_splits = read_splits(finished_run)
    for path, split in read_splits(run).items():
        if (split == "test") != (old_splits.get(path, "test") == "test"):
            (tmp_path / "seen" / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / path, tmp_path / "seen" / path)
    error = evolens("compare", finished_run, run, "--data.root", "seen", code=1).err
    assert "no image is new to both models" in error


def test_single_frames_get_the_bonett_price_interval():
    old, new = np.arange(100) < 10, (np.arange(100) < 4) | (np.arange(100) == 99)
    difference = compute_paired_difference(old, new, np.arange(100))
    gain, loss = 2 / 102, 7 / 102
    half_width = 1.96 * ((gain + loss - (gain - loss) ** 2) / 102) ** 0.5
    assert difference.value == pytest.approx(-0.05)
    assert difference.interval == pytest.approx(gain - loss + np.array([-1, 1]) * half_width)


def test_repeated_shots_do_not_narrow_the_paired_interval():
    old, new, groups = np.arange(30) < 8, np.arange(30) < 3, np.arange(30)
    repeated = compute_paired_difference(*(array.repeat(6) for array in (old, new, groups)))
    assert repeated.interval == pytest.approx(compute_paired_difference(old, new, groups).interval)


def test_an_anomaly_model_is_compared_by_pass_and_reject_only(evolens, run_copy, tmp_path):
    draw_parts(tmp_path / "binary", ["good", "stain"], seed=8)
    evolens(*get_quick_fit_args("binary"), "--out", "binary-run")
    model = onnx.load(model_file := api.export("binary-run"))
    card = replace(api.Inspector(model_file).card, task="anomaly", classes=("good", "anomaly"))
    onnx.helper.set_model_props(model, {CARD_KEY: card.to_json()})
    onnx.save(model, "anomaly.onnx")
    evolens("validate", run_copy, "--threshold", 1e-12)
    draw_parts(tmp_path / "new", ["good", "stain"], count=12, seed=9)

    comparison = api.compare(run_copy, "anomaly.onnx", {"data.root": "new"})
    assert list(comparison.differences) == ["escape_rate", "overkill_rate", "unfamiliar_rate"]
    assert comparison.count == 24
    assert {(item.label, item.outcome) for item in comparison.changed} == {("good", "improvement")}
