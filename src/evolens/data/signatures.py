"""Similarity hashes that identify re-encoded and shifted copies of training images.

A signature is 36 bytes: the signs of 256 random projections (SimHash) of a thumbnail's
contrast-normalized texture, and the thumbnail's mean and standard deviation. The image cannot be
reconstructed from it. Signatures are stored in model files, so `_create_projections`,
`_project` and `create_blur_matrix` are part of the file format.
"""

import base64
import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from itertools import batched

import numpy as np

from evolens.core.decision import Floats
from evolens.core.decoding import Pixels
from evolens.data.grouping.alignment import create_blur_matrix

_BIT_COUNT = 256
_EXPOSURE_SCALE = 256  # fixed-point steps per grey level
_RECORD = np.dtype([("bits", "u1", _BIT_COUNT // 8), ("exposure", "<u2", 2)])
_CONTRAST_FLOOR = 0.2  # grey levels; weaker texture is quantization noise and is not amplified

# The offsets of an axis's first and last edge, in source pixels: shifts, then one-pixel crops.
_WARPS = np.array([(0, 0), (1, 1), (-1, -1), (2, 2), (-2, -2), (1, 0), (0, -1)])
_COARSE_WARP_COUNT = 3  # per axis, compared with every signature
_SHORTLIST_SIZE = 32  # signatures compared under every warp
_BATCH_SIZE = 32  # thumbnails per matrix product

# A distance counts relative to that of the n-th nearest image of other groups (a ratio test), so
# that the threshold tightens where different parts look alike.
_REFERENCE_RANK = 8
_UNRELATED_DISTANCE = 0.9  # the reference if there are too few other groups
_DISTANCE_OFFSET = 0.05  # the hash's resolution, which keeps the ratio of tiny distances near 1
_AMBIGUOUS_DISTANCE = 0.3
_STRONG_RATIO, _DOUBTFUL_RATIO, _WEAK_RATIO = 0.35, 0.6, 0.8
_EXPOSURE_TOLERANCE = 1.0  # grey levels; JPEG's DC quantization and colour rounding


class Match(IntEnum):
    """The evidence that an image is a training image."""

    NONE = 0
    DOUBTFUL = 1
    COPY = 2


def encode_signatures(thumbnails: Iterable[Pixels], groups: Iterable[Hashable]) -> tuple[str, ...]:
    """Return the signatures of square grey `thumbnails`, as one base64 string for each group."""
    records: dict[Hashable, set[bytes]] = defaultdict(set)
    for thumbnail, group in zip(thumbnails, groups, strict=True):
        projections, exposures = _project(thumbnail, *_create_projections(len(thumbnail))[:, None])
        exposure = np.rint(exposures[0, 0] * _EXPOSURE_SCALE)
        record = np.array((np.packbits(projections[0, 0] > 0), exposure), _RECORD)
        records[group].add(record.tobytes())
    encoded = (base64.b64encode(b"".join(sorted(group))).decode() for group in records.values())
    return tuple(sorted(encoded))


class SignatureIndex:
    """Matches images against the output of `encode_signatures`, which must not be empty."""

    def __init__(self, signatures: Sequence[str]) -> None:
        groups = [np.frombuffer(base64.b64decode(group), _RECORD) for group in signatures]
        records = np.concatenate(groups)
        self._groups = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        self._signs = np.unpackbits(records["bits"], axis=1).astype(np.float32) * 2 - 1
        self._exposures = records["exposure"] / _EXPOSURE_SCALE

    def match_images(self, images: Iterable[tuple[Pixels, int, int]]) -> list[Match]:
        """Match each of `images`: its thumbnail, and the source's height and width in pixels."""
        matches = []
        for batch in batched(images, _BATCH_SIZE, strict=False):
            queries = [_project_warped(*image) for image in batch]
            coarse = np.stack([q[:_COARSE_WARP_COUNT, :_COARSE_WARP_COUNT] for q, _ in queries])
            products = coarse.reshape(-1, _BIT_COUNT) @ self._signs.T
            agreements = products.reshape(len(batch), -1, len(self._signs)).max(axis=1)
            for (_, height, width), query, row in zip(batch, queries, agreements, strict=True):
                matches.append(self._classify(*query, row, height * width))
        return matches

    def _classify(
        self, projections: Floats, exposures: Floats, agreements: Floats, pixel_count: int
    ) -> Match:
        """Re-rank the signatures with the highest coarse `agreements`, and apply the thresholds."""
        size = min(_SHORTLIST_SIZE, len(agreements))
        shortlist = np.argpartition(agreements, -size)[-size:]
        products = projections.reshape(-1, _BIT_COUNT) @ self._signs[shortlist].T
        distances = np.sqrt(1 - products.max(axis=0).clip(0, 1) ** 2)
        best_exposures = exposures.reshape(-1, 2)[products.argmax(axis=0)]
        mean_errors, contrast_errors = np.abs(best_exposures - self._exposures[shortlist]).T

        groups = self._groups[shortlist]
        others = np.where(groups[:, None] == groups, _UNRELATED_DISTANCE, distances)
        references = np.sort(others, axis=1)[:, min(_REFERENCE_RANK, size) - 1]
        ratios = (distances + _DISTANCE_OFFSET) / (references + _DISTANCE_OFFSET)
        # Compression error averages out over more pixels, while two exposures still differ.
        contrast_tolerance = 0.1 + 25 / pixel_count**0.5
        is_similar_exposure = (mean_errors <= _EXPOSURE_TOLERANCE) & (
            contrast_errors <= _EXPOSURE_TOLERANCE + contrast_tolerance
        )
        is_same_exposure = is_similar_exposure & (contrast_errors <= contrast_tolerance)
        # A stronger texture match permits a larger contrast error.
        is_close_exposure = is_similar_exposure & (contrast_errors <= 2 * contrast_tolerance)
        limits = np.select([is_same_exposure, is_close_exposure], [_WEAK_RATIO, _STRONG_RATIO])
        if (ratios < limits).any():
            return Match.COPY
        is_doubtful = ratios < np.where(is_similar_exposure, _WEAK_RATIO, _DOUBTFUL_RATIO)
        # Where many groups are this close, the ratio test cannot tell a copy from another part.
        is_doubtful |= is_same_exposure & (distances < _AMBIGUOUS_DISTANCE)
        return Match.DOUBTFUL if is_doubtful.any() else Match.NONE


def _blur(image: Floats, sigma: float) -> Floats:
    matrix = create_blur_matrix(len(image), sigma)
    return matrix @ image @ matrix.T


@cache
def _create_projections(side: int) -> Floats:
    """Return the row and the column factors of rank-1 projections, shape (2, bits + 1, side).

    All are tapered to zero at the border, where a shift adds new pixels. The last is the
    normalized window itself.
    """
    # Unlike NumPy's generators, SHAKE is guaranteed to give the same stream in every release.
    stream = hashlib.shake_128(b"evolens").digest(2 * _BIT_COUNT * side // 8)
    signs = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(2, _BIT_COUNT, side) * 2.0 - 1
    window = ((np.minimum(np.arange(side), np.arange(side)[::-1]) - 2) / 4).clip(0, 1)
    weights = np.concatenate([signs, np.full((2, 1, side), 1 / window.sum())], axis=1)
    return np.asarray(weights * window, np.float32)


@lru_cache(maxsize=32)
def _warp_projections(side: int, axis: int, pixel_size: float) -> Floats:
    """Compose one axis's factors with each of _WARPS, shape (warps, bits + 1, side).

    `pixel_size` is the length of a source pixel in thumbnail pixels.
    """
    indices, first, last = np.arange(side), _WARPS[:, :1], _WARPS[:, 1:]
    offsets = (first + (last - first) * (indices + 0.5) / side) * pixel_size
    deltas = (indices - offsets).clip(0, side - 1)[..., None] - indices
    lanczos = np.sinc(deltas) * np.sinc(deltas / 3) * (np.abs(deltas) < 3)
    lanczos /= lanczos.sum(axis=-1, keepdims=True)
    return np.asarray(_create_projections(side)[axis] @ lanczos.astype(np.float32))


def _project_warped(thumbnail: Pixels, height: int, width: int) -> tuple[Floats, Floats]:
    side = len(thumbnail)
    # Rounded to steps of 9%, so that images of similar sizes share their cached factors.
    pixel_sizes = [2 ** (round(8 * math.log2(side / length)) / 8) for length in (height, width)]
    rows, columns = (_warp_projections(side, axis, size) for axis, size in enumerate(pixel_sizes))
    return _project(thumbnail, rows, columns)


def _project(thumbnail: Pixels, rows: Floats, columns: Floats) -> tuple[Floats, Floats]:
    """Return L1-normalized projections and (mean, std), each by row warp and column warp."""
    offset = np.float32(thumbnail.mean())  # avoids cancellation in the variance
    centered = thumbnail - offset
    smoothed = _blur(centered, 1.0)
    # Band-pass and normalize locally, so that the outline of a design does not dominate.
    band = smoothed - _blur(centered, 2.5)
    texture = band / np.sqrt(_blur(band**2, 3.0) + _CONTRAST_FLOOR**2)
    by_bit = (rows[:, :-1] @ texture).transpose(1, 0, 2) @ columns[:, :-1].transpose(1, 2, 0)
    projections = by_bit.transpose(1, 2, 0)
    mean, square = (rows[:, -1] @ values @ columns[:, -1].T for values in (smoothed, smoothed**2))
    exposures = np.stack([(offset + mean).clip(0, 255), (square - mean**2).clip(0) ** 0.5], axis=-1)
    return projections / (np.abs(projections).sum(axis=-1, keepdims=True) + 1e-9), exposures
