"""Several faults in one frame: the rule of a multi-label model, and second-fault thresholds."""

from dataclasses import replace

import numpy as np

from evolens.core.decision import FaultCorrelation, Flags, Floats, Ints, Rule, compute_sigmoid
from evolens.evaluation.metrics import compute_label_f1_scores

MAX_LOG_TEMPERATURE = 3.0
_MIN_THRESHOLD = 0.25  # probability
_MIN_NEGATIVE_COUNT = 5  # validation frames with another fault
# A second fault's threshold, from the median of its negatives: this fraction of the distance to
# the median of its positives, and at least this many robust standard deviations.
_SECOND_FAULT_FRACTION, _SECOND_FAULT_SIGMAS = 1 / 3, 2.0
_SIGMAS_PER_MEDIAN_DEVIATION = 1.4826  # of a normal distribution


def fit_multilabel_rule(
    logits: Floats, label_matrix: Flags, groups: Ints, normal_index: int | None
) -> Rule:
    """Fit one temperature, and a bias and a threshold for each fault."""
    rule = _fit_binary_scaling(logits, label_matrix, len(np.unique(groups)), normal_index)
    present = rule.compute_fault_odds(logits, normal_index) > 0
    # On calibrated probabilities, F1 is maximal at a threshold of half that F1. Unlike a search
    # over thresholds, this has a low variance with few positives.
    f1_scores = np.where(
        label_matrix.any(axis=0), compute_label_f1_scores(label_matrix, present), 1
    )
    thresholds = (f1_scores / 2).clip(min=_MIN_THRESHOLD)
    return replace(rule, present_above=tuple(np.log(thresholds / (1 - thresholds)).tolist()))


def fit_second_faults(rule: Rule, logits: Floats, labels: Ints, normal_index: int) -> Rule:
    """Let the `rule` of a model with one label a frame list second faults, given enough faults.

    A fault's negatives are the frames labelled with another fault. Some of those do show it, so
    only medians are used.
    """
    odds, is_faulty = rule.compute_fault_odds(logits, normal_index), labels != normal_index
    labelled_odds = odds[np.arange(len(labels)), labels]
    thresholds = np.full(logits.shape[1], np.log(_MIN_THRESHOLD / (1 - _MIN_THRESHOLD)))
    for fault in set(range(logits.shape[1])) - {normal_index}:
        negatives = odds[is_faulty & (labels != fault), fault]
        if len(negatives) < _MIN_NEGATIVE_COUNT:
            return rule
        positives = labelled_odds[labels == fault if fault in labels else is_faulty]
        center = np.median(negatives)
        margin = _SECOND_FAULT_FRACTION * (np.median(positives) - center)
        thresholds[fault] = max(thresholds[fault], center + margin, _compute_upper_limit(negatives))
    correlations = tuple(
        _fit_correlation(frames, label, other)
        for label in np.unique(labels[is_faulty]).tolist()
        if len(frames := odds[labels == label]) >= _MIN_NEGATIVE_COUNT
        for other in np.flatnonzero((frames > thresholds).any(axis=0)).tolist()
        if other not in (label, normal_index)
    )
    return replace(rule, present_above=tuple(thresholds.tolist()), correlations=correlations)


def _fit_correlation(odds: Floats, label: int, other: int) -> FaultCorrelation:
    """Bound the column `other` of `odds` by a line in `label`, with a median of slopes (Theil)."""
    x, y = odds[np.argsort(odds[:, label])][:, [label, other]].T
    half = len(x) // 2
    slope = np.median((y[-half:] - y[:half]) / (x[-half:] - x[:half] + 1e-9)).clip(0, 1)
    return FaultCorrelation(label, other, float(slope), _compute_upper_limit(y - slope * x))


def _compute_upper_limit(values: Floats) -> float:
    center = np.median(values)
    sigma = _SIGMAS_PER_MEDIAN_DEVIATION * np.median(np.abs(values - center))
    return float(center + _SECOND_FAULT_SIGMAS * sigma)


def _fit_binary_scaling(
    logits: Floats, label_matrix: Flags, group_count: int, normal_index: int | None
) -> Rule:
    """Minimize the binary log loss under unit normal priors on the log-temperature and biases."""
    from scipy.optimize import minimize  # slow to import

    is_fault = np.arange(logits.shape[1]) != normal_index
    odds = Rule().compute_fault_odds(logits, normal_index)[:, is_fault]
    truth = label_matrix[:, is_fault]
    # Platt's targets: n correct predictions support a confidence of (n + 1) / (n + 2).
    smoothing = np.maximum(0, 1 / (group_count + 2) - ((odds > 0) != truth).mean(axis=0))
    targets = np.where(truth, 1 - smoothing, smoothing)

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        scaled = odds * np.exp(-parameters[0])
        calibrated = scaled + parameters[1:]
        residuals = (compute_sigmoid(calibrated) - targets) / len(odds)
        gradient = np.r_[-(residuals * scaled).sum(), residuals.sum(axis=0)]
        loss = (np.logaddexp(0, calibrated) - targets * calibrated).sum() / len(odds)
        prior = parameters @ parameters / (2 * group_count)
        return float(loss + prior), gradient + parameters / group_count

    bounds = [(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)] + [(None, None)] * odds.shape[1]
    initial = np.zeros(len(bounds))
    optimum = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    bias = np.zeros(len(is_fault))
    bias[is_fault] = optimum[1:]
    return Rule(temperature=float(np.exp(optimum[0])), bias=tuple(bias.tolist()))
