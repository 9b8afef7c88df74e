"""Detect a model whose validation verdicts are no better than a constant answer."""

from dataclasses import dataclass

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Flags, Floats, Ints, Predictions
from evolens.core.decoding import Pixels
from evolens.core.formatting import format_count, format_percent
from evolens.core.targets import Targets, get_predicted_matrix, resolve_labels
from evolens.evaluation.metrics import compute_ranking_metrics

_SIGNIFICANCE_LEVEL = 0.05
_PERMUTATION_COUNT = 999
_TOLERANCE = 1e-9  # rounding must not break a tie between balanced accuracies
_SAMPLED_FRAME_COUNT = 32
_UNIFORM_GREY_LEVELS = 2.0  # frames with a lower standard deviation are treated as blank
_USEFUL_AUROC = 0.8


@dataclass(frozen=True)
class ValidationSummary:
    """Validation figures of a model's verdicts. The field names are checkpoint keys.

    `escape_rate` and `overkill_rate` are None without the frames that they are counted on.
    `failure` states why the model is unusable and the likely cause; None if it is usable.
    """

    count: int
    top1: float
    balanced_accuracy: float
    escape_rate: float | None
    overkill_rate: float | None
    failure: str | None

    def format_figures(self) -> str:
        """Return the figures as one sentence."""
        rates = {
            "top-1": self.top1,
            "balanced accuracy": self.balanced_accuracy,
            "escape": self.escape_rate,
            "overkill": self.overkill_rate,
        }
        figures = (
            f"{name} {format_percent(rate)}" for name, rate in rates.items() if rate is not None
        )
        return f"On validation ({format_count(self.count, 'frame')}): {', '.join(figures)}."


def summarize_validation(
    card: Card, predictions: Predictions, targets: Targets, pixels: Pixels
) -> ValidationSummary:
    """Score the verdicts of `card`'s rule, and diagnose them if they are unusable.

    `predictions`, `targets` and `pixels` each have one row for every validation frame.
    """
    decisions = card.decide(predictions)
    labels, predicted = resolve_labels(targets, decisions), decisions.labels
    escape_rate = overkill_rate = None
    if card.normal_index is not None:
        is_normal, passed = labels == card.normal_index, predicted == card.normal_index
        escape_rate = None if is_normal.all() else float(passed[~is_normal].mean())
        overkill_rate = float((~passed[is_normal]).mean()) if is_normal.any() else None
    # A label matrix poses one binary problem for each class.
    problems = _list_binary_problems(targets, get_predicted_matrix(decisions))
    problems = problems or [(labels, predicted)]
    balanced_accuracy = float(np.mean([compute_balanced_accuracy(*pair) for pair in problems]))
    symptom = None
    if escape_rate == 1:
        symptom = "it passes every faulty frame (100% escape)"
    elif overkill_rate == 1:
        symptom = "it rejects every normal frame (100% overkill)"
    elif card.task == "anomaly" and len(labels) > 1 and _is_constant(predictions.logits):
        symptom = "every frame gets the same score"
    elif not _is_informative(card, labels, predicted, problems):
        symptom = (
            f"its balanced accuracy is {format_percent(balanced_accuracy)}, not significantly "
            f"above a constant answer's {format_percent(1 / len(np.unique(problems[0][0])))}"
        )
    failure = symptom and (
        f"The model is no better than a constant answer: on validation, {symptom}. "
        f"Likely cause: {_diagnose_failure(card, predictions, labels, pixels)}."
    )
    top1 = float((predicted == labels).mean())
    return ValidationSummary(
        len(labels), top1, balanced_accuracy, escape_rate, overkill_rate, failure
    )


def compute_balanced_accuracy(labels: Ints, predicted: Ints) -> float:
    """Return the mean recall of the classes that occur in `labels`."""
    class_sizes = np.bincount(labels)
    correct_counts = np.bincount(labels, predicted == labels)
    return float(np.mean(correct_counts[class_sizes > 0] / class_sizes[class_sizes > 0]))


def beats_constant_answer(labels: Ints, predicted: Ints) -> bool:
    """Return whether `predicted` has a higher balanced accuracy than a constant, beyond chance.

    Balanced accuracy, unlike top-1, gives a majority-class answer no advantage. The gain must
    pass a permutation test, or halve the constant's error: a few frames can pass no such test.
    """
    class_count = len(np.unique(labels))
    if class_count == 1:  # a constant is perfect here, so only a majority of errors is evidence
        return bool((predicted == labels).mean() >= 0.5)
    observed = compute_balanced_accuracy(labels, predicted)
    if observed >= (1 + 1 / class_count) / 2 - _TOLERANCE:
        return True
    rng = np.random.default_rng(0)
    exceedance_count = sum(
        compute_balanced_accuracy(labels, rng.permutation(predicted)) >= observed - _TOLERANCE
        for _ in range(_PERMUTATION_COUNT)
    )
    return bool((exceedance_count + 1) / (_PERMUTATION_COUNT + 1) <= _SIGNIFICANCE_LEVEL)


def _list_binary_problems(targets: Targets, predicted: Flags) -> list[tuple[Ints, Ints]]:
    """Return the true and the predicted column of each class that varies in a label matrix."""
    if targets.ndim == 1:
        return []
    return [
        (targets[:, index].astype(np.int64), predicted[:, index].astype(np.int64))
        for index in np.flatnonzero(targets.any(axis=0) & ~targets.all(axis=0))
    ]


def _is_constant(logits: Floats, tolerance: float = 1e-6) -> bool:
    return bool(np.allclose(logits, logits[0], rtol=tolerance, atol=tolerance / 10))


def _is_informative(
    card: Card, labels: Ints, predicted: Ints, problems: list[tuple[Ints, Ints]]
) -> bool:
    """A model that confuses rare faults with each other is usable if it still rejects them."""
    if 2 * sum(beats_constant_answer(*pair) for pair in problems) >= len(problems):
        return True
    is_normal, passed = labels == card.normal_index, predicted == card.normal_index
    if len(card.classes) == 2 or is_normal.all() or not is_normal.any():
        return False
    return beats_constant_answer(is_normal.astype(np.int64), passed.astype(np.int64))


def _diagnose_failure(card: Card, predictions: Predictions, labels: Ints, pixels: Pixels) -> str:
    """Return the most specific cause that the evidence supports, with its remedy."""
    sample = pixels[:: max(1, len(pixels) // _SAMPLED_FRAME_COUNT)]
    if max(frame.std() for frame in sample) < _UNIFORM_GREY_LEVELS:
        return "the frames are blank after preprocessing; check --data.bit_depth and --data.roi"
    logits = predictions.logits
    if not np.isfinite(logits).all() or _is_constant(logits, 1e-3):
        return "the network's outputs do not depend on the image; lower --model.lr"
    if card.task == "anomaly":
        return "too high a pass threshold, or good parts unlike those in training; add good parts"
    budget = card.rule.max_escape or card.rule.max_overkill
    if budget and beats_constant_answer(labels, logits.argmax(axis=1)):
        name, effect = ("escape", "rejects") if card.rule.max_escape else ("overkill", "passes")
        return (
            f"the {name} budget of {budget:g} {effect} almost every frame; raise "
            f"--max_{name}, or train a more accurate model"
        )
    normal_scores = card.rule.calibrate(logits)[:, card.normal_index or 0]
    auroc, _ = compute_ranking_metrics(normal_scores, labels == card.normal_index)
    if card.rule.max_escape is None and (auroc or 0) >= _USEFUL_AUROC:
        return (
            "its scores separate normal from faulty frames, but not at the default threshold, as "
            "happens with imbalanced classes or a short training; set --max_escape, raise "
            "--data.balance or train for longer"
        )
    preprocessing = card.preprocessing
    return (
        "too short a training, an unsuitable --model.lr, faults that are invisible at "
        f"{preprocessing.height} x {preprocessing.width} px (raise --data.size or set --data.roi), "
        "or labels that do not match the images"
    )
