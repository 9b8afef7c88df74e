"""The report's gallery of misclassified frames."""

from dataclasses import dataclass

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Decisions, Ints, Predictions
from evolens.core.targets import convert_to_matrix, resolve_labels
from evolens.data.frames import Frames
from evolens.runtime.heatmap import render_thumbnail

MAX_ERROR_COUNT = 12
THUMBNAIL_SIDE = 512  # pixels, for the enlarged view
ERROR_TYPES = ("Escape", "Overkill", "Mix-up")


@dataclass(frozen=True)
class GalleryItem:
    """One misclassified frame. The images are data URIs."""

    index: int
    error_type: str
    labels: list[int]  # every true class
    verdict: int
    confidence: float | None  # of the verdict; None for an unfamiliar frame
    is_overruled: bool  # the decision rule chose another class than the most probable
    image: str
    heatmap: str | None


def select_worst_errors(
    decisions: Decisions, labels: Ints, groups: Ints, normal_index: int | None, max_count: int
) -> Ints:
    """Return the indices of up to `max_count` errors, by descending confidence in the verdict.

    Selection is round-robin over the error types, and takes one frame of each group before a
    second of any. Unfamiliar frames have no confidence, and rank last.
    """
    indices = np.flatnonzero(decisions.labels != labels)
    confidences = decisions.probabilities[indices, decisions.labels[indices]]
    indices = indices[np.lexsort((-confidences, decisions.unfamiliar[indices]))]
    is_repeat = np.ones(len(indices), dtype=bool)
    is_repeat[np.unique(groups[indices], return_index=True)[1]] = False
    error_types = _classify_errors(labels[indices], decisions.labels[indices], normal_index)
    queues = error_types + len(ERROR_TYPES) * is_repeat
    ranks = np.zeros(len(indices), dtype=int)
    for queue in np.unique(queues):
        ranks[queues == queue] = np.arange((queues == queue).sum())
    selected: Ints = np.lexsort((error_types, ranks, is_repeat))[:max_count]
    return indices[np.sort(selected)]


def build_gallery(
    card: Card, predictions: Predictions, decisions: Decisions, frames: Frames
) -> list[GalleryItem]:
    """Render the worst errors among `frames`."""
    normal_index = card.normal_index
    labels = resolve_labels(frames.targets, decisions)
    truth = convert_to_matrix(frames.targets, len(card.classes))
    error_types = _classify_errors(labels, decisions.labels, normal_index)

    def build_item(index: int) -> GalleryItem:
        label, verdict = int(labels[index]), int(decisions.labels[index])
        probabilities, pixels = decisions.probabilities[index], frames.pixels[index]
        is_unfamiliar, heatmap = decisions.unfamiliar[index], None
        if predictions.maps is not None and not is_unfamiliar:
            # The normal class has no location, so an escape shows the map of its true class.
            activation_map = predictions.maps[index, label if verdict == normal_index else verdict]
            heatmap = render_thumbnail(pixels, activation_map, THUMBNAIL_SIDE)
        return GalleryItem(
            index=index,
            error_type=ERROR_TYPES[error_types[index]],
            labels=np.flatnonzero(truth[index]).tolist(),
            verdict=verdict,
            confidence=None if is_unfamiliar else float(probabilities[verdict]),
            is_overruled=bool(probabilities[verdict] < probabilities.max()),
            image=render_thumbnail(pixels, None, THUMBNAIL_SIDE),
            heatmap=heatmap,
        )

    indices = select_worst_errors(decisions, labels, frames.groups, normal_index, MAX_ERROR_COUNT)
    return [build_item(index) for index in indices.tolist()]


def _classify_errors(labels: Ints, predicted: Ints, normal_index: int | None) -> Ints:
    """Return indices into ERROR_TYPES."""
    return np.select([predicted == normal_index, labels == normal_index], [0, 1], 2)
