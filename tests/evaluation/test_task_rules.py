"""Rules, metrics and reports of anomaly and multi-label models, and the overkill budget."""

import json
from dataclasses import replace

import numpy as np
import pytest

from evolens.core.card import Card
from evolens.core.decision import Predictions, Rule
from evolens.core.errors import EvolensError
from evolens.data.frames import Frames
from evolens.evaluation.calibration import RuleSettings, fit_rule
from evolens.evaluation.escape_budget import apply_budget
from evolens.evaluation.label_review import find_label_issues, find_unusual_images
from evolens.evaluation.metrics import compute_metrics
from evolens.evaluation.quality_gate import summarize_validation
from evolens.evaluation.rule_text import describe_rule
from evolens.reporting.report import write_test_results
from evolens.reporting.terminal import print_metrics


def create_predictions(fault_logits):
    logits = np.c_[np.zeros(len(fault_logits)), fault_logits].astype(np.float32)
    return Predictions(logits, np.zeros((len(logits), 2), np.float32))


def create_frames(labels, label_matrix=None):
    count = len(labels)
    pixels = np.random.default_rng(0).integers(256, size=(count, 8, 8, 1), dtype=np.uint8)
    paths = [f"{index}.png" for index in range(count)]
    return Frames(pixels, labels, np.arange(count), paths, label_matrix=label_matrix)


def fit_card(card, predictions, targets, groups=None, **budget):
    groups = np.arange(len(targets)) if groups is None else groups
    train = predictions.take(np.arange(2))  # too few for a novelty detector
    return replace(
        card, rule=fit_rule(card, train, predictions, targets, groups, RuleSettings(**budget))
    )


@pytest.fixture
def anomaly_card(make_card):
    return make_card(("ok", "anomaly"), task="anomaly")


@pytest.mark.parametrize(("group_count", "shot_count"), [(2, 1), (5, 1), (12, 3), (19, 1), (40, 1)])
def test_anomaly_threshold_keeps_the_mean_overkill(anomaly_card, group_count, shot_count):
    rng, rates = np.random.default_rng(0), []
    groups = np.repeat(np.arange(group_count), shot_count)
    new_parts = create_predictions(rng.normal(size=1000))
    for _ in range(300):
        val = create_predictions(rng.normal(size=group_count)[groups])
        card = fit_card(anomaly_card, val, 0 * groups, groups, max_overkill=0.05)
        rates.append(1 - card.decide(new_parts).passed.mean())
    assert 0.02 < np.mean(rates) < 0.065


@pytest.mark.parametrize(("group_count", "budget"), [(14, 0.2), (29, 0.1), (40, 0.08), (59, 0.05)])
def test_two_outliers_do_not_set_the_default_anomaly_threshold(anomaly_card, group_count, budget):
    val = create_predictions(np.r_[np.linspace(0, 1, group_count - 2), 8, 9])
    card = fit_card(anomaly_card, val, labels := np.zeros(group_count, int))
    assert card.rule.max_overkill == budget
    assert card.decide(create_predictions([0.9, 1.5])).passed.tolist() == [True, False]
    issues = find_unusual_images(card.decide(val), list(map(str, range(len(labels)))))
    assert [int(issue.path) for issue in issues] == [group_count - 1, group_count - 2]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-30, 0.1), (500, 40)])
def test_anomaly_rule_ignores_offset_scale_and_faulty_frames(anomaly_card, offset, scale):
    val = create_predictions(offset + scale * np.r_[np.arange(39), -5, 90])
    card = fit_card(anomaly_card, val, np.r_[[0] * 39, 1, 1], max_overkill=0.1)
    card = Card.from_json(card.to_json())
    decisions = card.decide(create_predictions(offset + scale * np.array([19, 35, 35.2, 60])))
    assert decisions.labels.tolist() == [0, 0, 1, 1]
    assert decisions.scores == pytest.approx([0.056, 0.495, 0.504, 0.987], abs=2e-3)


def test_anomaly_rule_states_what_few_groups_support(anomaly_card):
    val, labels = create_predictions(np.arange(5)), np.zeros(5, int)
    card = fit_card(anomaly_card, val, labels, max_overkill=0.05)
    text = describe_rule(card, val, labels, np.arange(5))
    assert "overkill budget of 5%" in text and "16.7%" in text and "19 groups" in text
    with pytest.raises(EvolensError, match="at least 2 groups"):
        fit_card(anomaly_card, val, labels, labels)
    with pytest.raises(EvolensError, match="use --max_overkill"):
        fit_card(anomaly_card, val, labels, max_escape=0.1)


@pytest.mark.parametrize(("scores", "is_usable"), [(np.arange(8), True), (np.ones(8), False)])
def test_quality_gate_refuses_a_constant_anomaly_score(anomaly_card, scores, is_usable):
    val, frames = create_predictions(scores), create_frames(np.zeros(8, int))
    card = fit_card(anomaly_card, val, frames.labels)
    summary = summarize_validation(card, val, frames.labels, frames.pixels)
    assert (summary.failure is None, summary.escape_rate) == (is_usable, None)


def test_anomaly_report_has_ranking_metrics(anomaly_card, tmp_path):
    card = fit_card(
        anomaly_card, create_predictions(np.arange(20)), np.zeros(20, int), max_overkill=0.05
    )
    frames = create_frames(np.array([0, 0, 1, 1]))
    metrics = write_test_results(tmp_path, card, create_predictions([3, 25, 9, 50]), frames, "")
    assert (metrics.auroc, metrics.escape_rate, metrics.overkill_rate) == (0.75, 0.5, 0.5)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "good parts only" in html and "Overkill is above" in html and "max_escape" not in html


def test_overkill_budget_of_a_classifier(make_card, sample_outputs):
    val, labels, groups = sample_outputs(3000)
    card = replace(make_card(), rule=apply_budget(make_card(), val, labels, groups, None, 0.03))
    assert compute_metrics(card, *sample_outputs(9000, seed=1)).overkill_rate == pytest.approx(
        0.03, abs=0.012
    )
    assert apply_budget(card, val, labels, groups, None) == Rule()
    with pytest.raises(EvolensError, match="only one"):
        apply_budget(card, val, labels, groups, 0.1, 0.1)
    with pytest.raises(EvolensError, match=r"9,?999 good groups"):
        apply_budget(card, val, labels, groups, None, 1e-4)


def sample_multilabel(count, seed=0, separation=4.0):
    """Return predictions whose two faults have opposite offsets, and their label matrix."""
    rng = np.random.default_rng(seed)
    faults = rng.random((count, 2)) < (0.4, 0.2)
    logits = separation * (faults - 0.5) + rng.normal(size=faults.shape) + (2, -2)
    return create_predictions(logits), np.c_[~faults.any(axis=1), faults]


def test_multilabel_rule_calibrates_each_label_and_keeps_the_escape_budget(make_card):
    card, (val, matrix) = make_card(task="multilabel"), sample_multilabel(1000)
    test, groups = sample_multilabel(5000, seed=1), np.arange(5000)
    assert compute_metrics(card, *test, groups).exact_match < 0.7
    metrics = compute_metrics(fit_card(card, val, matrix), *test, groups)
    assert metrics.exact_match > 0.94 and metrics.calibration_error < 0.03
    budgeted = fit_card(card, val, matrix, max_escape=0.005)
    assert compute_metrics(budgeted, *test, groups).escape_rate < 0.01 < metrics.escape_rate


@pytest.mark.parametrize(("separation", "is_usable"), [(4, True), (0, False)])
def test_quality_gate_scores_each_label(make_card, separation, is_usable):
    val, matrix = sample_multilabel(100, separation=separation)
    card = fit_card(make_card(task="multilabel"), val, matrix)
    summary = summarize_validation(card, val, matrix, create_frames(matrix).pixels)
    assert (summary.failure is None) == is_usable


def test_multilabel_results_have_per_label_figures(make_card, tmp_path, capsys):
    matrix = np.array([[1, 0, 0], [0, 1, 1], [0, 1, 0], [0, 1, 1]], dtype=bool)
    predictions = create_predictions([[-5, -5], [4, 5], [5, 3], [5, -3]])
    frames = create_frames(matrix.argmax(axis=1), matrix)
    print_metrics(
        write_test_results(tmp_path, make_card(task="multilabel"), predictions, frames, "")
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text("utf-8"))
    assert (metrics["top1"], metrics["exact_match"]) == (1, 0.5)
    assert metrics["mean_average_precision"] == pytest.approx((1 + 5 / 6) / 2)
    assert [metrics["classes"]["dent"][key] for key in ("count", "recall", "f1")] == [2, 0.5, 0.5]
    assert "Mean average precision 0.917" in capsys.readouterr().out
    assert "Mean AP" in (tmp_path / "report.html").read_text("utf-8")
    review = (tmp_path / "review.csv").read_text("utf-8")
    assert '"2.png","likely double","crack"' in review and '"3.png","likely wrong","dent"' in review


def test_second_fault_is_listed_as_double_not_as_wrong(make_card):
    card, labels = make_card(rule=Rule(present_above=(2, 2, 2))), np.array([1, 1, 1])
    predictions = create_predictions([[4, 9], [0, 9], [9, 0]])
    issues = find_label_issues(card, card.decide(predictions), labels, "abc")
    assert {(issue.path, issue.finding, issue.suggested) for issue in issues} == {
        ("a", "likely double", 2),
        ("b", "likely wrong", 2),
    }
    assert compute_metrics(card, predictions, labels, labels).label_found == pytest.approx(2 / 3)


def test_second_faults_are_found_although_validation_has_unlabelled_ones(make_card):
    rng, labels = np.random.default_rng(0), np.arange(1000) % 5
    truth = np.eye(5, dtype=bool)[labels]
    truth[np.arange(1000), rng.integers(1, 5, 1000)] |= (labels > 0) & (rng.random(1000) < 0.2)
    predictions = create_predictions(8 * truth[:, 1:] - 3 + rng.normal(size=(1000, 4)))
    card = fit_card(make_card(("ok", *"abcd")), predictions, labels)
    is_exact = (card.decide(predictions).present[:, 1:] == truth[:, 1:]).all(axis=1)
    assert is_exact[truth.sum(axis=1) == 2].mean() > 0.9 and is_exact.mean() > 0.95


def test_fault_that_resembles_another_does_not_list_it_as_second(make_card):
    rng, labels = np.random.default_rng(0), np.arange(1000) % 5
    odds = rng.normal(-4, 0.5, (1000, 4))
    odds[labels > 0, labels[labels > 0] - 1] = strengths = rng.uniform(4, 20, 800)
    odds[labels == 1, 1] += 0.6 * strengths[labels[labels > 0] == 1]
    card = fit_card(
        make_card(("ok", "blur", "shake", "dirt", "dark")), create_predictions(odds), labels
    )
    card = Card.from_json(card.to_json())
    assert card.decide(create_predictions(odds)).present[labels == 1, 2].mean() < 0.1
    frames = create_predictions([[18, 6.8, -4, -4], [18, 14, -4, -4], [-4, 6.8, 18, -4]])
    assert card.decide(frames).present[:, 2].tolist() == [False, True, True]
