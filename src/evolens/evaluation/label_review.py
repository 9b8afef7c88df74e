"""Finds likely label errors. They are only listed, since ambiguous frames are valid samples."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Decisions
from evolens.core.files import escape_csv_cell
from evolens.core.targets import Targets, convert_to_matrix, resolve_labels

WRONG_LABEL_CONFIDENCE = 0.75  # minimum probability of another class
DOUBLE_LABEL_CONFIDENCE = 0.25  # minimum probability of both the label and another fault


@dataclass(frozen=True)
class LabelIssue:
    """One frame whose label disagrees with the model's probabilities."""

    path: str
    finding: str
    label: int
    label_confidence: float
    suggested: int
    suggested_confidence: float


def find_label_issues(
    card: Card, decisions: Decisions, targets: Targets, paths: Sequence[str]
) -> list[LabelIssue]:
    """Return likely wrong and likely double labels, by descending `suggested_confidence`.

    An anomaly model's confidences are not probabilities, so it has none.
    """
    if card.task == "anomaly":
        return []
    truth, probabilities = convert_to_matrix(targets, len(card.classes)), decisions.probabilities
    labels, indices = resolve_labels(targets, decisions), np.arange(len(targets))
    # The model finds a labelled fault, and another one besides.
    has_second = (decisions.present & truth).any(axis=1) & (decisions.present & ~truth).any(axis=1)
    if card.task == "multilabel":
        least_likely = np.where(truth, probabilities, np.inf).argmin(axis=1)
        labels = np.where(has_second, labels, least_likely)
    elif card.normal_index is not None:
        # In a softmax two faults suppress each other, so compare each with the normal class.
        totals = probabilities + probabilities[:, [card.normal_index]]
        pairwise = np.where(decisions.present, probabilities / totals.clip(min=1e-300), 0)
        probabilities = np.where(has_second[:, None], pairwise, probabilities)
    label_confidences, others = probabilities[indices, labels], np.where(truth, 0, probabilities)
    suggestions, confidences = others.argmax(axis=1), others.max(axis=1)
    if card.task == "multilabel":
        is_double = has_second & (confidences >= WRONG_LABEL_CONFIDENCE)
        is_wrong = ~has_second & (label_confidences <= 1 - WRONG_LABEL_CONFIDENCE)
        # A frame that keeps another of its labels needs no new one.
        is_surplus = is_wrong & (decisions.present & truth).any(axis=1)
        suggestions = np.where(is_surplus, decisions.labels, suggestions)
        confidences = probabilities[indices, suggestions]
    else:
        is_wrong = ~has_second & (confidences >= WRONG_LABEL_CONFIDENCE)
        is_double = np.minimum(label_confidences, confidences) >= DOUBLE_LABEL_CONFIDENCE
        # The normal class excludes every fault.
        is_double &= (labels != card.normal_index) & (suggestions != card.normal_index)
        is_double |= has_second
    # Confidences are unreliable on out-of-distribution frames.
    flagged = indices[(is_wrong | is_double) & ~decisions.unfamiliar]
    return [
        LabelIssue(
            paths[index],
            "likely wrong" if is_wrong[index] else "likely double",
            int(labels[index]),
            float(label_confidences[index]),
            int(suggestions[index]),
            float(confidences[index]),
        )
        for index in flagged[np.argsort(-confidences[flagged], kind="stable")].tolist()
    ]


def find_unusual_images(decisions: Decisions, paths: Sequence[str]) -> list[LabelIssue]:
    """Return the good images that an anomaly model rejects, the most unusual first."""
    normal, anomaly = decisions.probabilities.T
    return [
        LabelIssue(paths[index], "unusual", 0, float(normal[index]), 1, float(anomaly[index]))
        for index in np.argsort(normal, kind="stable").tolist()
        if decisions.labels[index]
    ]


def encode_review(card: Card, issues: Sequence[LabelIssue]) -> bytes:
    """Return review.csv for Excel: UTF-8 with a byte-order mark, and with formulas escaped."""
    writer = csv.writer(buffer := io.StringIO(newline=""), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(field.name for field in fields(LabelIssue))
    writer.writerows(
        [
            escape_csv_cell(issue.path),
            issue.finding,
            escape_csv_cell(card.classes[issue.label]),
            round(issue.label_confidence, 3),
            escape_csv_cell(card.classes[issue.suggested]),
            round(issue.suggested_confidence, 3),
        ]
        for issue in issues
    )
    return buffer.getvalue().encode("utf-8-sig")
