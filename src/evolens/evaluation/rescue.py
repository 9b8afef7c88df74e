"""The rescue rule: as published for the dirty prism, and fitted for every class."""

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Floats, Ints, Rescue, apply_rescues
from evolens.evaluation.metrics import compute_confusion_matrix

DIRTY_PRISM = {"zangwu", "棱镜脏污", "dirty prism"}
# A coarse grid, since validation has few faults. Ties go to the first, most conservative value.
NORMAL_BELOW = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
FAULT_ABOVE = np.array([0.45, 0.4, 0.35, 0.3, 0.24, 0.2, 0.15, 0.1, 0.05])


def get_classic_rescues(card: Card) -> tuple[Rescue, ...]:
    """Return the published thresholds, if the data has a normal and a dirty-prism class."""
    return tuple(
        Rescue(index, normal_below=0.7, fault_above=0.24)
        for index, label in enumerate(card.classes)
        if label.casefold().replace("_", " ") in DIRTY_PRISM and card.normal not in (None, label)
    )


def score_rescues(labels: Ints, predicted: Ints, class_count: int) -> float:
    """Return top-1 accuracy plus macro-F1, which weighs both rare faults and false rejects."""
    matrix = compute_confusion_matrix(labels, predicted, class_count)
    is_present, counts = matrix.any(axis=1), matrix.sum(axis=0) + matrix.sum(axis=1)
    f1_scores = 2 * matrix.diagonal()[is_present] / counts[is_present]
    return float(matrix.trace() / len(labels) + f1_scores.mean())


def fit_rescues(
    probabilities: Floats, labels: Ints, groups: Ints, normal_index: int
) -> tuple[Rescue, ...]:
    """Grid-search each fault's thresholds greedily, keeping those that raise `score_rescues`."""
    class_count = probabilities.shape[1]
    rescues: list[Rescue] = []
    predicted: Ints = probabilities.argmax(axis=1)
    for fault in np.setdiff1d(labels[predicted == normal_index], normal_index).tolist():
        best_rescue, best_score = None, score_rescues(labels, predicted, class_count)
        candidates = np.flatnonzero(
            (predicted == normal_index) & (probabilities[:, fault] > FAULT_ABOVE.min())
        )
        for fault_above in FAULT_ABOVE.tolist():
            for normal_below in NORMAL_BELOW.tolist():
                rescue = Rescue(fault, normal_below, fault_above)
                verdicts = apply_rescues(probabilities[candidates], normal_index, [rescue])
                corrected = candidates[(verdicts == fault) & (labels[candidates] == fault)]
                # Require corrected predictions in at least 2 groups.
                if len(np.unique(groups[corrected])) < 2:
                    continue
                updated = predicted.copy()
                updated[candidates] = verdicts
                if (score := score_rescues(labels, updated, class_count)) > best_score:
                    best_rescue, best_score = rescue, score
        if best_rescue is not None:
            rescues.append(best_rescue)
            predicted = apply_rescues(probabilities, normal_index, rescues)
    return tuple(rescues)
