"""Ground truth: one class index for each image, or a label matrix where images have several."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolens.core.decision import Decisions, Flags, Floats, Ints

# Class indices of shape (image_count,), or booleans of shape (image_count, class_count). In a
# matrix, the normal class's column is true exactly where no other is.
Targets = NDArray[Any]


def convert_to_matrix(targets: Targets, class_count: int) -> Flags:
    """Return `targets` as booleans of shape `(image_count, class_count)`."""
    return targets if targets.ndim == 2 else targets[:, None] == np.arange(class_count)


def flag_class(targets: Targets, class_index: int | None) -> Flags:
    """Return True for each image that has the class `class_index`; all False if that is None."""
    if class_index is None:
        return np.zeros(len(targets), dtype=bool)
    return targets[:, class_index] if targets.ndim == 2 else targets == class_index


def flag_correct(scores: Floats, targets: Targets) -> Flags:
    """Return True for each image whose highest score is that of one of its true classes."""
    truth = convert_to_matrix(targets, scores.shape[1])
    is_correct: Flags = truth[np.arange(len(truth)), scores.argmax(axis=1)]
    return is_correct


def resolve_labels(targets: Targets, decisions: Decisions) -> Ints:
    """Return one true class for each image: the verdict if it is one, else the likeliest."""
    if targets.ndim == 1:
        return targets
    is_verdict = convert_to_matrix(decisions.labels, targets.shape[1])
    labels: Ints = np.where(targets, decisions.probabilities + 2 * is_verdict, -1).argmax(axis=1)
    return labels


def get_predicted_matrix(decisions: Decisions) -> Flags:
    """Return the verdicts as a label matrix: the faults present, or else the normal class."""
    return decisions.present | convert_to_matrix(decisions.labels, decisions.present.shape[1])
