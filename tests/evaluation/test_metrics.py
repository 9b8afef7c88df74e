import json
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from evolens.core.decision import Predictions, Rule, log_softmax
from evolens.evaluation.metrics import (
    compute_calibration_error,
    compute_interval,
    compute_metrics,
)
from evolens.reporting.terminal import print_metrics

CLASSES = ("ok", "a", "b", "c", "d")


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(make_card, sample_outputs, seed):
    predictions, labels, groups = sample_outputs(
        400, seed, class_count=5, separation=1.2, shots=3, normal_share=0.6
    )
    metrics = compute_metrics(make_card(CLASSES, parameters=7), predictions, labels, groups)
    predicted = predictions.logits.argmax(axis=1)

    assert (metrics.count, metrics.groups, metrics.parameters) == (len(labels), 400, 7)
    assert np.array_equal(metrics.confusion, reference.confusion_matrix(labels, predicted))
    expected = {
        "top1": reference.accuracy_score(labels, predicted),
        "top3": reference.top_k_accuracy_score(labels, predictions.logits, k=3),
        "macro_f1": reference.f1_score(labels, predicted, average="macro"),
        "anomaly_accuracy": reference.accuracy_score(labels == 0, predicted == 0),
        "escape_rate": 1 - reference.recall_score(labels != 0, predicted != 0),
        "overkill_rate": 1 - reference.recall_score(labels == 0, predicted == 0),
    }
    assert {key: getattr(metrics, key) for key in expected} == pytest.approx(expected)
    columns = reference.precision_recall_fscore_support(labels, predicted, average=None)
    for key, column in zip(("precision", "top1", "f1", "count"), columns, strict=True):
        assert [getattr(metrics.classes[name], key) for name in CLASSES] == pytest.approx(column)


@pytest.mark.parametrize("decimals", [-1, 0, 6])  # all tied, many ties, no ties
@pytest.mark.parametrize("normal", ["ok", "crack"])
def test_ranking_metrics_match_scikit_learn(make_card, sample_outputs, decimals, normal):
    predictions, labels, groups = sample_outputs(300, class_count=2, separation=1)
    logits = np.c_[np.zeros(300), predictions.logits[:, 1].round(decimals)]
    card = make_card(("ok", "crack"), normal)
    metrics = compute_metrics(card, Predictions(logits, logits), labels, groups)
    is_faulty, scores = labels != card.normal_index, logits[:, 1] * (1 if normal == "ok" else -1)
    assert metrics.auroc == pytest.approx(reference.roc_auc_score(is_faulty, scores))
    expected = reference.average_precision_score(is_faulty, scores)
    assert metrics.average_precision == pytest.approx(expected)


def test_ranking_metrics_use_the_calibrated_score(make_card, sample_outputs, capsys):
    predictions, labels, groups = sample_outputs(300, separation=1)
    rule = Rule(temperature=3, bias=(0, 2, -2))
    metrics = compute_metrics(make_card(rule=rule), predictions, labels, groups)
    normal_probabilities = np.exp(rule.calibrate(predictions.logits))[:, 0]
    expected = reference.roc_auc_score(labels != 0, -normal_probabilities)
    assert metrics.to_dict()["auroc"] == pytest.approx(expected)
    print_metrics(metrics)
    assert f"AUROC {expected:.3f}" in capsys.readouterr().out


def test_ranking_survives_saturated_probabilities(make_card):
    logits = np.array([[900.0, 0, 0], [800, 0, 0], [0, 800, 0], [0, 900, 0]])
    labels = np.array([0, 0, 0, 1])
    metrics = compute_metrics(make_card(), Predictions(logits, logits), labels, np.arange(4))
    assert (metrics.auroc, metrics.average_precision) == (1, 1)
    with pytest.raises(FrozenInstanceError):
        metrics.auroc = 0


def test_doubtful_frames_get_a_second_score(make_card, sample_outputs, capsys):
    card, (predictions, labels, groups) = make_card(), sample_outputs(60)
    doubtful = np.arange(60) < 20
    metrics = compute_metrics(card, predictions, labels, groups, doubtful)
    expected = compute_metrics(card, predictions.take(~doubtful), labels[20:], groups[20:])
    assert (metrics.count, metrics.doubtful_count, metrics.without_doubtful) == (60, 20, expected)
    assert metrics.to_dict()["without_doubtful"] == expected.to_dict()
    print_metrics(metrics)
    assert f"20 doubtful frames: top-1 {expected.top1:.1%} on 40" in capsys.readouterr().out
    for flag in (False, True):
        metrics = compute_metrics(card, predictions, labels, groups, np.full(60, flag))
        assert (metrics.doubtful_count, metrics.without_doubtful) == (60 * flag, None)


def test_calibration_error_matches_scikit_learn(sample_outputs):
    predictions, labels, _ = sample_outputs(2000)
    probabilities = np.exp(log_softmax(predictions.logits.astype(float)))
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    accuracy, mean_confidence = calibration_curve(
        is_correct, confidence, n_bins=15, strategy="uniform"
    )
    counts = np.histogram(confidence, 15, (0, 1))[0]
    expected = np.average(abs(accuracy - mean_confidence), weights=counts[counts > 0])
    assert compute_calibration_error(probabilities, labels) == pytest.approx(expected)


def test_rates_follow_the_final_verdict(make_card, sample_outputs):
    predictions, labels, groups = sample_outputs(200)
    metrics = compute_metrics(make_card(rule=Rule(pass_above=99)), predictions, labels, groups)
    assert (metrics.escape_rate, metrics.overkill_rate) == (0, 1)
    assert metrics.classes["ok"].top1 == 0


def test_metrics_over_zero_frames_are_none(make_card, sample_outputs, capsys):
    predictions, labels, groups = sample_outputs(50, separation=20, normal_share=1)
    metrics = compute_metrics(make_card(), predictions, labels, groups)
    assert metrics.escape_rate is metrics.classes["dent"].top1 is None
    assert metrics.macro_f1 == 1
    assert metrics.auroc is metrics.average_precision is None
    json.dumps(metrics.to_dict(), allow_nan=False)
    print_metrics(metrics)
    assert "Escape" not in capsys.readouterr().out


def test_without_a_normal_class_there_are_no_pass_rates(make_card, sample_outputs, capsys):
    metrics = compute_metrics(
        make_card(names=("[red]正常", "b", "c"), normal=None), *sample_outputs(50)
    )
    assert not {"escape_rate", "overkill_rate", "anomaly_accuracy", "auroc"} & set(
        metrics.to_dict()
    )
    assert "anomaly_accuracy" not in metrics.to_dict()["classes"]["ok"]
    print_metrics(metrics)
    assert "[red]正常" in capsys.readouterr().out


def test_singleton_groups_get_the_wilson_interval():
    assert compute_interval(np.arange(100) < 10, np.arange(100)) == pytest.approx(
        [0.0552, 0.1744], abs=1e-4
    )


@pytest.mark.parametrize("error_count", [0, 3])
def test_copies_of_a_frame_do_not_narrow_the_interval(error_count):
    events, groups = np.arange(30) < error_count, np.arange(30)
    assert compute_interval(events.repeat(6), groups.repeat(6)) == pytest.approx(
        compute_interval(events, groups)
    )


@pytest.mark.parametrize("rate", [0.03, 0.2])
def test_intervals_cover_the_rate_under_intra_group_correlation(rate):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        groups = np.repeat(np.arange(40), rng.integers(1, 12, size=40))
        error_probabilities = rng.beta(0.5 * rate, 0.5 * (1 - rate), size=40)
        low, high = compute_interval(rng.random(len(groups)) < error_probabilities[groups], groups)
        covered.append(low <= rate <= high)
    assert np.mean(covered) >= 0.93
