"""Which validation results count as no better than a constant answer, and why."""

from dataclasses import replace

import numpy as np
import pytest

from evolens.core.card import Card
from evolens.core.decision import Predictions, Rule
from evolens.core.decoding import Preprocessing
from evolens.evaluation.quality_gate import beats_constant_answer, summarize_validation

CARD = Card(("good", "scratch"), ("good", "scratch"), "good", Preprocessing(8, 8, 1))


def expand_confusion_matrix(matrix):
    """Return the labels and the predicted labels whose counts are `matrix`."""
    matrix = np.array(matrix)
    return np.divmod(np.repeat(np.arange(matrix.size), matrix.ravel()), len(matrix))


def summarize(labels, fault_logits, card=CARD, max_pixel=255):
    logits = np.stack([np.zeros(len(labels)), fault_logits], axis=1)
    pixels = np.random.default_rng(0).integers(0, max_pixel + 1, (len(labels), 8, 8, 1), np.uint8)
    return summarize_validation(card, Predictions(logits, logits), labels, pixels)


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[990, 0], [10, 0]], False),  # 99% top-1
        ([[970, 20], [7, 3]], True),  # lower top-1 than the constant, but it finds faults
        ([[500, 0], [4, 1]], True),
        ([[90, 10], [9, 1]], False),
        ([[28, 22], [24, 26]], False),  # 54%, within chance
        ([[2800, 2200], [2400, 2600]], True),
        ([[0, 50], [50, 0]], False),
        ([[1, 0], [0, 1]], True),  # too few frames for significance
        ([[3, 1], [1, 3]], True),
        ([[0, 9, 0], [0, 9, 0], [0, 9, 0]], False),
        ([[9, 0, 0], [0, 9, 0], [0, 9, 0]], True),
        ([[9, 0], [0, 0]], True),  # validation has one class
        ([[0, 9], [0, 0]], False),
    ],
)
def test_beats_constant_answer(matrix, expected):
    assert beats_constant_answer(*expand_confusion_matrix(matrix)) is expected


def test_random_answers_rarely_pass():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [80, 20])
    assert sum(beats_constant_answer(labels, rng.permutation(labels)) for _ in range(40)) <= 4


def test_a_usable_model_has_figures_and_no_failure():
    labels, predicted = expand_confusion_matrix([[90, 10], [1, 4]])
    summary = summarize(labels, 2.0 * predicted - 1)
    assert summary.failure is None
    assert (summary.escape_rate, summary.overkill_rate) == pytest.approx((0.2, 0.1))
    assert summary.balanced_accuracy == pytest.approx(0.85)


def test_rejecting_faults_under_wrong_fault_labels_is_usable():
    classes = ("good", *"abcde")
    labels, predicted = np.r_[[0] * 30, 1:6], np.r_[[0] * 30, 2:6, 1]
    logits, pixels = np.eye(6)[predicted], np.zeros((35, 8, 8, 1), np.uint8)
    card = replace(CARD, classes=classes, names=classes)
    assert not beats_constant_answer(labels, predicted)
    assert summarize_validation(card, Predictions(logits, logits), labels, pixels).failure is None


def test_each_failure_names_its_likely_cause():
    labels = np.repeat([0, 1], [90, 10])
    noise = np.random.default_rng(0).normal(0, 0.1, 100)
    ranked_failure = summarize(labels, labels + noise - 3).failure
    assert "100% escape" in ranked_failure
    assert "set --max_escape" in ranked_failure
    assert "lower --model.lr" in summarize(labels, np.full(100, -1.0)).failure
    assert "--data.bit_depth" in summarize(labels, noise - 1, max_pixel=1).failure
    assert "labels that do not match" in summarize(labels, noise).failure
    strict_card = replace(CARD, rule=Rule(max_escape=0.01, pass_above=9.0))
    budget_failure = summarize(labels, 2.0 * labels - 1, strict_card).failure
    assert "100% overkill" in budget_failure
    assert "raise --max_escape" in budget_failure


def test_a_budget_makes_a_well_ranked_model_usable():
    labels = np.repeat([0, 1], [90, 10])
    card = replace(CARD, rule=Rule(max_escape=0.1, pass_above=2.5))
    assert summarize(labels, labels - 3.0, card).failure is None
