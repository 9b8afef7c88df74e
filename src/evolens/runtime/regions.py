"""Localization: from class activation maps to bounding boxes in the source image's pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from evolens.core.decision import Flags, Floats
from evolens.core.decoding import Box, Preprocessing, compute_content_box

REGION_THRESHOLD = 0.5  # of the map's peak
_MAX_REGIONS_PER_LABEL = 8

FloatBox = tuple[float, float, float, float]


@dataclass(frozen=True)
class Region:
    """A connected area of evidence for one label."""

    label: str
    box: Box  # left, top, right, bottom in the upright source image; right and bottom exclusive
    strength: float  # its peak over the highest peak of this label, 0.5 to 1


@dataclass(frozen=True)
class FrameGeometry:
    """The correspondence between a preprocessed frame and its source image."""

    source_box: Box  # the roi, or the whole upright image
    content_box: FloatBox  # where it lies in the frame, as fractions; the rest is letterbox padding

    @staticmethod
    def from_source_size(preprocessing: Preprocessing, width: int, height: int) -> FrameGeometry:
        """Locate the frame of an upright source image of `width` x `height` pixels."""
        source_box = preprocessing.roi or (0, 0, width, height)
        left, top, right, bottom = compute_content_box(preprocessing, source_box)
        width, height = preprocessing.width, preprocessing.height
        return FrameGeometry(
            source_box, (left / width, top / height, right / width, bottom / height)
        )

    def scale_content_box(self, map_shape: tuple[int, ...]) -> FloatBox:
        """Return `content_box` in the cells of a map of shape `(rows, columns)`."""
        (rows, columns), (left, top, right, bottom) = map_shape, self.content_box
        return left * columns, top * rows, right * columns, bottom * rows

    def convert_to_source(self, cell_box: Box, map_shape: tuple[int, ...]) -> Box:
        """Convert a box in map cells to source pixels, clipped to `source_box`."""
        content = np.reshape(self.scale_content_box(map_shape), (2, 2))
        source = np.reshape(self.source_box, (2, 2))
        fractions = (np.reshape(cell_box, (2, 2)) - content[0]) / (content[1] - content[0])
        return _round_outward(*(source[0] + fractions.clip(0, 1) * (source[1] - source[0])).flat)


def compute_evidence(maps: Floats, geometry: FrameGeometry | None = None) -> Floats:
    """Scale each of `maps`, shape `(class_count, rows, columns)`, to 0 (no evidence) to 1 (peak).

    Cells that lie wholly in the letterbox padding of `geometry` get 0.
    """
    _, rows, columns = maps.shape
    content_box = geometry.scale_content_box((rows, columns)) if geometry else (0, 0, columns, rows)
    left, top, right, bottom = _round_outward(*content_box)
    content = np.nan_to_num(maps[:, top:bottom, left:right], posinf=0, neginf=0)
    if content.min() < 0:  # a signed map has an arbitrary offset
        content = (content - np.median(content, axis=(1, 2), keepdims=True)).clip(min=0)
    peaks = content.max(axis=(1, 2), keepdims=True)
    evidence = np.zeros(maps.shape, np.float32)
    evidence[:, top:bottom, left:right] = content / np.where(peaks > 0, peaks, 1)
    return evidence


def find_regions(evidence: Floats, label: str, geometry: FrameGeometry) -> list[Region]:
    """Return the regions of one map from `compute_evidence`, strongest first."""
    components = [
        (float(evidence[*cells.T].max()), cells)
        for cells in _find_connected_components(evidence >= REGION_THRESHOLD)
    ]
    components.sort(key=lambda component: -component[0])
    regions = []
    for peak, cells in components[:_MAX_REGIONS_PER_LABEL]:
        (top, left), (bottom, right) = cells.min(axis=0), cells.max(axis=0) + 1
        box = geometry.convert_to_source((left, top, right, bottom), evidence.shape)
        regions.append(Region(label, box, round(peak, 3)))
    return regions


def _find_connected_components(mask: Flags) -> Iterator[np.ndarray]:
    """Yield the (row, column) indices of each 8-connected component, shape `(cell_count, 2)`.

    Importing `scipy.ndimage` for this would double the startup time of `inspect`.
    """
    unvisited = set(map(tuple, np.argwhere(mask).tolist()))
    while unvisited:
        cells = [unvisited.pop()]
        for row, column in cells:  # grows during the iteration
            neighbors = unvisited.intersection(
                product((row - 1, row, row + 1), (column - 1, column, column + 1))
            )
            unvisited -= neighbors
            cells += neighbors
        yield np.array(cells)


def _round_outward(left: float, top: float, right: float, bottom: float) -> Box:
    tolerance = 1e-6  # an integer edge must not move by a rounding error
    return (
        math.floor(left + tolerance),
        math.floor(top + tolerance),
        math.ceil(right - tolerance),
        math.ceil(bottom - tolerance),
    )
