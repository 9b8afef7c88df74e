"""The margins of `test`, and the pass threshold of `validate`."""

import numpy as np
import pytest

import evolens as api
from evolens.data.perturbations import CAMERA_CHANGES, PERTURBATIONS, Perturbation
from evolens.reporting.report import read_predictions
from evolens.workflows.robustness import select_sample
from tests.runs import read_contents, read_metrics


def test_the_margins_are_printed_stored_and_reported(evolens, run_copy):
    output = evolens("test", run_copy).out
    metrics, page = read_metrics(run_copy), (run_copy / "report.html").read_text(encoding="utf-8")
    changes = metrics["robustness"]["changes"]
    assert list(changes) == ["none", *CAMERA_CHANGES]
    assert metrics["robustness"]["count"] == metrics["count"]
    for key in ("top1", "escape_rate", "overkill_rate"):
        assert changes["none"][key] == metrics[key]
    assert all(
        rates["description"] in text for rates in changes.values() for text in (output, page)
    )


def test_each_row_scores_its_own_perturbation(evolens, run_copy, monkeypatch):
    identity = Perturbation("Identity", lambda image, _: image)
    for name in CAMERA_CHANGES:
        monkeypatch.setitem(PERTURBATIONS, name, identity)
    blank = Perturbation("White", lambda image, _: image.point(lambda _: 255))
    monkeypatch.setitem(PERTURBATIONS, "webp", blank)
    changes = api.test(run_copy).robustness.changes
    assert [name for name, rates in changes.items() if rates.changed_count] == ["webp"]
    assert (changes["webp"].escape_rate, changes["webp"].overkill_rate) == (0, 1)


def test_the_sample_is_resized_or_turned_off(evolens, run_copy):
    evolens("test", run_copy, "--robustness_frames", 6)
    robustness = read_metrics(run_copy)["robustness"]
    assert (robustness["count"], robustness["faulty_count"]) == (6, 3)
    assert "Margins" not in evolens("test", run_copy, "--robustness_frames", 0).out
    assert read_metrics(run_copy)["robustness"] is None
    assert "got -1" in evolens("test", run_copy, "--robustness_frames", -1, code=2).err


def test_the_sample_is_balanced_and_takes_distinct_groups_first():
    is_normal, groups = np.arange(600) >= 60, np.arange(600) // 6
    indices = select_sample(is_normal, groups, 20)
    assert (is_normal[indices].sum(), len(set(groups[indices]))) == (10, 20)


def test_a_manual_threshold_is_stored_and_replaces_the_budget(evolens, run_copy):
    evolens("validate", run_copy, "--max_escape", 0.2)
    evolens("test", run_copy, "--robustness_frames", 0)
    card, predictions, labels, _ = read_predictions(run_copy)
    scores = card.decide(predictions).scores
    threshold = float(np.sort(scores[labels == card.normal_index])[2:4].mean())

    assert "by hand" in evolens("validate", run_copy, "--threshold", threshold).err
    card = api.Inspector(api.export(run_copy / "best.ckpt")).card
    decisions = card.decide(predictions)
    assert card.rule.max_escape is None
    assert (decisions.passed == (scores < threshold) & ~decisions.unfamiliar).all()

    evolens("validate", run_copy, "--max_overkill", 0.2)
    assert api.test(run_copy, {"robustness_frames": 0}).max_overkill == 0.2
    evolens("validate", run_copy, "--max_escape", "off")
    assert api.Inspector(api.export(run_copy)).card.rule.pass_above is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [("1", "(0, 1), got 1"), ("0", "got 0"), ("0.3 --max_escape 0.2", "give only one")],
)
def test_an_invalid_threshold_changes_nothing(evolens, run_copy, flags, message):
    contents = read_contents(run_copy)
    assert message in evolens("validate", run_copy, "--threshold", *flags.split(), code=2).err
    assert read_contents(run_copy) == contents


def test_the_drift_limits_follow_the_rule(evolens, run_copy):
    def read_drift_limits():
        return api.Inspector(api.export(run_copy / "best.ckpt")).card.drift

    initial = read_drift_limits()
    evolens("validate", run_copy, "--threshold", 1e-12)
    changed = read_drift_limits()
    assert changed.score != initial.score
    assert changed.brightness == initial.brightness
