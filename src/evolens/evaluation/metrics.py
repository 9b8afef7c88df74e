"""Metrics of the final verdicts, with confidence intervals that account for groups."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from evolens.core.card import Card, Task
from evolens.core.decision import Flags, Floats, Ints, Predictions, compute_normal_odds
from evolens.core.targets import (
    Targets,
    convert_to_matrix,
    flag_correct,
    get_predicted_matrix,
    resolve_labels,
)
from evolens.evaluation.robustness import Robustness

FORMAT = 1
Z_SCORE = 1.96  # 95% intervals
CALIBRATION_BIN_COUNT = 15
# Keys that metrics.json omits for a model without a normal class.
_BINARY_KEYS = ("anomaly_accuracy", "escape_rate", "overkill_rate", "auroc", "average_precision")

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    """The metrics of one true class. A rate over zero frames is None."""

    name: str
    count: int
    top1: float | None
    top3: float | None
    anomaly_accuracy: float | None
    precision: float | None
    f1: float | None
    recall: float | None = None
    average_precision: float | None = None  # of a fault, where frames have several labels


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The metrics of one model on one set of frames. Field names are the keys of metrics.json.

    Rates are fractions. A metric is None if it is undefined: over zero frames, or without a
    normal class.
    """

    count: int
    groups: int
    top1: float
    top3: float
    label_found: float | None = None  # the label is the verdict, or another fault that is present
    anomaly_accuracy: float | None
    unfamiliar_rate: float
    escape_rate: float | None
    overkill_rate: float | None
    auroc: float | None
    average_precision: float | None
    macro_f1: float
    calibration_error: float
    parameters: int
    normal: str | None
    max_escape: float | None
    max_overkill: float | None = None
    task: Task = "multiclass"
    # Only where frames have several labels: the mean over the faults, and the rate of frames
    # whose set of labels is predicted exactly.
    mean_average_precision: float | None = None
    exact_match: float | None = None
    intervals: Mapping[str, Interval | None]  # by the name of the rate
    classes: Mapping[str, ClassMetrics]  # by label, in the order of the logits
    confusion: tuple[tuple[int, ...], ...]  # true class, predicted class
    origin: str = ""
    trained_on: str = ""
    doubtful_count: int = 0
    without_doubtful: Metrics | None = None  # None if no frame or every frame is doubtful
    findings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # items by finding kind
    robustness: Robustness | None = None  # None if it was not measured

    def to_dict(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        content = {"format": FORMAT, **asdict(self)}
        if self.without_doubtful is not None:
            content["without_doubtful"] = self.without_doubtful.to_dict()
        if self.normal is None:
            for key in _BINARY_KEYS:
                del content[key]
            for section in content["classes"].values():
                del section["anomaly_accuracy"]
        return content


def compute_metrics(
    card: Card,
    predictions: Predictions,
    targets: Targets,
    groups: Ints,
    doubtful: Flags | None = None,
) -> Metrics:
    """Evaluate `card`'s decision rule on `predictions`.

    Args:
        card: The model's classes and decision rule.
        predictions: The network's outputs for at least one frame.
        targets: Each frame's true classes. With a label matrix, a verdict is right if it is any
            of them, and precision, recall and F1 are those of `Decisions.present`.
        groups: Equal for frames of one part.
        doubtful: True for frames that may show a training part. If any is, the result also
            holds the metrics of the other frames.
    """
    metrics = _compute_subset_metrics(card, predictions, targets, groups)
    if doubtful is None or not doubtful.any():
        return metrics
    metrics = replace(metrics, doubtful_count=int(doubtful.sum()))
    if doubtful.all():
        return metrics
    subset = predictions.take(~doubtful), targets[~doubtful], groups[~doubtful]
    return replace(metrics, without_doubtful=_compute_subset_metrics(card, *subset))


def _compute_subset_metrics(
    card: Card, predictions: Predictions, targets: Targets, groups: Ints
) -> Metrics:
    decisions, class_count = card.decide(predictions), len(card.classes)
    labels, truth = resolve_labels(targets, decisions), convert_to_matrix(targets, class_count)
    matrix = compute_confusion_matrix(labels, decisions.labels, class_count)
    is_top1 = decisions.labels == labels
    is_top3 = np.take_along_axis(truth, decisions.get_top_classes(3), axis=1).any(axis=1)
    # For each rate: the per-frame event, and the mask of the frames in its denominator.
    all_frames = np.ones(len(labels), dtype=bool)
    events = {
        "top1": (is_top1, all_frames),
        "top3": (is_top3, all_frames),
        "label_found": ((truth & get_predicted_matrix(decisions)).any(axis=1), all_frames),
        "unfamiliar_rate": (decisions.unfamiliar, all_frames),
    }
    auroc = average_precision = None
    if (normal_index := card.normal_index) is not None and decisions.passed is not None:
        is_faulty = labels != normal_index
        events["anomaly_accuracy"] = (decisions.passed != is_faulty, all_frames)
        events["escape_rate"] = (decisions.passed, is_faulty)
        events["overkill_rate"] = (~decisions.passed, ~is_faulty)
        fault_scores = -compute_normal_odds(card.rule.calibrate(predictions.logits), normal_index)
        auroc, average_precision = compute_ranking_metrics(fault_scores, is_faulty)

    predicted = convert_to_matrix(decisions.labels, class_count)
    label_precisions: dict[int, float] = {}
    if targets.ndim == 2:
        predicted = get_predicted_matrix(decisions)
        events["exact_match"] = ((predicted == truth).all(axis=1), all_frames)
        label_precisions = compute_label_precisions(card, predictions.logits, truth)

    def get_rate(key: str, subset: Flags = all_frames) -> float | None:
        if key not in events:
            return None
        event, denominator = events[key]
        return _compute_mean(event[denominator & subset])

    f1_scores = compute_label_f1_scores(truth, predicted)
    classes = {
        label: ClassMetrics(
            name=card.names[index],
            count=int(truth[:, index].sum()),
            top1=get_rate("top1", truth[:, index]),
            top3=get_rate("top3", truth[:, index]),
            anomaly_accuracy=get_rate("anomaly_accuracy", truth[:, index]),
            precision=_compute_mean(truth[predicted[:, index], index]),
            recall=_compute_mean(predicted[truth[:, index], index]),
            average_precision=label_precisions.get(index),
            f1=None if np.isnan(f1_scores[index]) else float(f1_scores[index]),
        )
        for index, label in enumerate(card.classes)
    }
    return Metrics(
        count=len(labels),
        groups=len(np.unique(groups)),
        top1=float(is_top1.mean()),
        label_found=get_rate("label_found"),
        top3=float(is_top3.mean()),
        anomaly_accuracy=get_rate("anomaly_accuracy"),
        unfamiliar_rate=float(decisions.unfamiliar.mean()),
        escape_rate=get_rate("escape_rate"),
        overkill_rate=get_rate("overkill_rate"),
        auroc=auroc,
        average_precision=average_precision,
        macro_f1=float(np.nanmean(f1_scores)),
        calibration_error=compute_calibration_error(decisions.probabilities, targets),
        parameters=card.parameters,
        normal=card.normal,
        max_escape=card.rule.max_escape,
        max_overkill=card.rule.max_overkill,
        task=card.task,
        mean_average_precision=fmean(label_precisions.values()) if label_precisions else None,
        exact_match=get_rate("exact_match"),
        intervals={
            key: compute_interval(event[mask], groups[mask])
            for key, (event, mask) in events.items()
        },
        classes=classes,
        confusion=tuple(map(tuple, matrix.tolist())),
        trained_on=card.origin,
    )


def compute_label_precisions(card: Card, logits: Floats, truth: Flags) -> dict[int, float]:
    """Return the average precision of each fault that some but not all frames have, by index."""
    odds = card.rule.compute_fault_odds(logits, card.normal_index)
    return {
        index: precision
        for index in range(len(card.classes))
        if index != card.normal_index
        and (precision := compute_ranking_metrics(odds[:, index], truth[:, index])[1]) is not None
    }


def compute_label_f1_scores(truth: Flags, predicted: Flags) -> Floats:
    """Return the F1 score of each column of two label matrices; NaN where both are empty."""
    counts = truth.sum(axis=0) + predicted.sum(axis=0)
    f1_scores: Floats = 2 * (truth & predicted).sum(axis=0) / np.where(counts, counts, np.nan)
    return f1_scores


def count_above_thresholds(scores: Floats, is_positive: Flags) -> tuple[Ints, Ints]:
    """Count the positives and the negatives at or above each distinct score, highest first."""
    order = np.argsort(-scores)
    tie_ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return np.cumsum(is_positive[order])[tie_ends], np.cumsum(~is_positive[order])[tie_ends]


def compute_ranking_metrics(
    scores: Floats, is_positive: Flags
) -> tuple[float, float] | tuple[None, None]:
    """Return AUROC and average precision of finite `scores`; None unless both classes occur."""
    if is_positive.all() or not is_positive.any():
        return None, None
    true_positives, false_positives = count_above_thresholds(scores, is_positive)
    positive_count, negative_count = true_positives[-1], false_positives[-1]
    area = np.trapezoid(np.r_[0, true_positives], np.r_[0, false_positives])
    precisions = true_positives / (true_positives + false_positives)
    precision_sum = np.diff(true_positives, prepend=0) @ precisions
    return float(area / (positive_count * negative_count)), float(precision_sum / positive_count)


def compute_confusion_matrix(labels: Ints, predicted: Ints, class_count: int) -> Ints:
    """Return counts, with a row for each true class and a column for each predicted class."""
    cells = labels.astype(np.int64) * class_count + predicted
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_calibration_error(probabilities: Floats, targets: Targets) -> float:
    """Return the expected calibration error of the top confidence, over equal-width bins."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    errors = flag_correct(probabilities, targets) - confidence
    return float(np.abs(np.bincount(bins, weights=errors)).sum() / len(errors))


def compute_interval(events: Flags, groups: Ints) -> Interval | None:
    """Return the 95% Wilson interval of the mean of `events`, at the effective sample size."""
    if not len(events):
        return None
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rate = float(events.mean())
    group_variance = ((np.bincount(group_indices, weights=events) - rate * sizes) ** 2).sum()
    # The prior is one pseudo-group whose frames all fail. With few errors the data cannot show
    # intra-group correlation, and a bootstrap of zero errors would give a zero-width interval.
    weighted_size = (sizes**2).sum() / len(events)
    binomial_variance = len(events) * rate * (1 - rate)
    design_effect = (group_variance + weighted_size**2) / (binomial_variance + weighted_size)
    sample_size = len(events) / float(np.clip(design_effect, 1, weighted_size))
    correction = Z_SCORE**2 / sample_size
    center = rate + correction / 2
    half_width = Z_SCORE * ((rate * (1 - rate) + correction / 4) / sample_size) ** 0.5
    low, high = ((center + sign * half_width) / (1 + correction) for sign in (-1, 1))
    return 0.0 if rate == 0 else low, 1.0 if rate == 1 else high


def _compute_mean(events: Flags) -> float | None:
    return float(events.mean()) if len(events) else None
