"""Matching copies, crops and repeat shots of one part, from thumbnails alone.

Two parts under a fixed camera share their outline, their lighting and the fixture behind them.
Only shots of one part also share fine texture in the regions where other frames differ.
"""

import math
from collections.abc import Sequence
from itertools import compress
from statistics import median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy._lib._disjoint_set import DisjointSet
from threadpoolctl import threadpool_limits

from evolens.core.console import track_progress
from evolens.core.decision import Floats, Ints
from evolens.core.decoding import Pixels
from evolens.data.grouping.alignment import Aligner, Textures, TextureStore
from evolens.data.grouping.candidates import find_candidates
from evolens.data.grouping.poses import Pose, apply_pose

MIN_IMAGE_COUNT = 5  # fewer images cannot show what different parts have in common
_MIN_CORRELATION = {32: 0.93, 64: 0.75, 128: 0.52}  # of the detail, by thumbnail side
_MARGIN = 0.45  # the approximate excess required over the correlation with other parts
_CHANCE_ENERGY = 500  # sparse detail, such as a digit's, must reach tanh(this / its energy)
_SHARED_CORRELATION = 0.5  # a block that other parts match this well is ignored
_MIN_OWN_FRACTION = 0.04  # of the energy; with less left, the negatives may be repeats too
_COPY_ERROR_RATIO = 0.04  # a copy's squared error, relative to that of a look-alike
_BLOCK_SIDE = 8
_SMALL_SET_SIZE = 250
_BATCH_SIZE = 2  # candidates compared at a time; the search ends at a batch without a match


class Match(NamedTuple):
    """Thumbnail `second`, in `pose`, probably shows the part in thumbnail `first`."""

    first: int
    second: int
    score: float  # the correlation of their detail
    pose: Pose


def find_matches(
    thumbnails: Sequence[Pixels], aspect_ratios: Sequence[float]
) -> tuple[list[Match], Floats]:
    """Return matches that connect the shots of each part, and a vector for each thumbnail.

    The dot product of two vectors ranks look-alikes.

    Args:
        thumbnails: Square grey images of 32, 64 or 128 pixels a side.
        aspect_ratios: The width over the height of each thumbnail's source.
    """
    if len(thumbnails) < MIN_IMAGE_COUNT:
        return [], np.zeros((len(thumbnails), 1), np.float32)
    side = median_high(map(len, thumbnails))
    resized = np.stack([_resize(thumbnail, side) for thumbnail in thumbnails])
    # BLAS threads gain nothing on matrices this small, and stall on a busy machine.
    with threadpool_limits(1, "blas"):
        return _search(resized, aspect_ratios)


def _search(thumbnails: Pixels, aspect_ratios: Sequence[float]) -> tuple[list[Match], Floats]:
    count = len(thumbnails)
    matcher = _DuplicateMatcher(thumbnails, aspect_ratios)
    candidates = find_candidates(thumbnails, matcher.textures, aspect_ratios)
    rank_count = candidates.upright.shape[1]
    # Negatives are frames of other parts: look-alikes of a low rank, or else arbitrary ones.
    low_ranks = np.linspace(0.6 * rank_count, rank_count - 1, 3).astype(int)
    arbitrary = (np.arange(count)[:, None] + [count // 4, count // 2, -count // 4]) % count
    negative_indices = np.stack([candidates.upright[:, low_ranks], arbitrary], 1)

    components, upright = DisjointSet(range(count)), Pose()
    matches: list[Match] = []
    compared: set[tuple[int, int, int, bool]] = set()
    for index in track_progress(range(count), "Looking for repeat shots", count):
        query = _Query(matcher, index, negative_indices[index])
        ranked = candidates.get_plausible(index)
        for start in range(0, len(ranked), _BATCH_SIZE):
            batch = [(other, upright) for other in ranked[start : start + _BATCH_SIZE]]
            batch += candidates.posed[index] if start == 0 else ()
            unlinked = [item for item in batch if not components.connected(index, item[0])]
            # Redundant links to the best candidates keep shots together if a component is cut.
            pending = [
                (other, pose)
                for other, pose in (unlinked if start else dict.fromkeys([batch[0], *unlinked]))
                if (other, index, pose.orientation, bool(pose.degrees)) not in compared
            ]
            compared.update((index, o, pose.orientation, bool(pose.degrees)) for o, pose in pending)
            found = query.match(pending) if pending else []
            matches += found
            for match in found:
                components.merge(index, match.second)
            if not found and len(unlinked) == len(batch):
                break
    return matches, candidates.compute_appearances()


def _resize(thumbnail: Pixels, side: int) -> Pixels:
    if len(thumbnail) == side:
        return thumbnail
    return np.asarray(Image.fromarray(thumbnail).resize((side, side), Image.Resampling.BILINEAR))


class _DuplicateMatcher:
    """The thumbnails and their textures, with the operations that all queries use."""

    def __init__(self, thumbnails: Pixels, aspect_ratios: Sequence[float]) -> None:
        self.thumbnails, self.aspect_ratios = thumbnails, aspect_ratios
        self.side = thumbnails.shape[1]
        self.aligner = Aligner(self.side, is_small_set=len(thumbnails) <= _SMALL_SET_SIZE)
        self.textures = TextureStore(thumbnails, self.aligner)
        self._blocks = np.repeat(np.eye(self.side // _BLOCK_SIDE, dtype=np.float32), _BLOCK_SIDE, 1)

    def sum_blocks(self, values: Floats) -> Floats:
        """Sum (..., side, side) `values` over square blocks, into (..., block_count)."""
        return (self._blocks @ values @ self._blocks.T).reshape(*values.shape[:-2], -1)

    def compute_threshold(self, energy: float) -> float:
        """Return the correlation required of detail with a total of `energy`."""
        return max(_MIN_CORRELATION[self.side], math.tanh(_CHANCE_ENERGY / (energy + 1e-6)))


class _Query:
    """Compares one thumbnail with candidates, relative to `negative_indices` of shape (2, 3)."""

    def __init__(self, matcher: _DuplicateMatcher, index: int, negative_indices: Ints) -> None:
        self._matcher, self._index, self._negative_indices = matcher, index, negative_indices
        self._texture = matcher.textures[index : index + 1]
        self._energy = matcher.sum_blocks(np.square(self._texture.detail[0].T))
        self._own_blocks: tuple[Floats, float] | None = None

    def match(self, candidates: list[tuple[int, Pose]]) -> list[Match]:
        """Return the matches among `candidates`, which are thumbnail indices with a pose."""
        matcher = self._matcher
        images = np.stack(
            [
                apply_pose(matcher.thumbnails[other], pose, matcher.aspect_ratios[other])
                for other, pose in candidates
            ]
        )
        textures = matcher.textures[[other for other, _ in candidates]]
        if posed := [position for position, (_, pose) in enumerate(candidates) if any(pose)]:
            posed_textures = matcher.aligner.compute_textures(images[posed])
            textures.detail[posed], textures.edges[posed] = posed_textures
        products, energies = self._overlay(textures)
        scores = self._correlate(products, energies, np.ones_like(self._energy))
        is_match = scores > matcher.compute_threshold(float(self._energy.sum()))
        if is_match.any():
            self._own_blocks = self._own_blocks or self._find_own_blocks()
            weights, threshold = self._own_blocks
            is_match &= self._correlate(products, energies, weights) > threshold
        if not is_match.all():
            is_match |= self._flag_copies(images)
        pairs = zip(candidates, scores.tolist(), strict=True)
        matches = (Match(self._index, other, score, pose) for (other, pose), score in pairs)
        return list(compress(matches, is_match))

    def _flag_copies(self, images: Pixels) -> NDArray[np.bool_]:
        """Flag the `images` that equal the query up to exposure, however little detail it has."""
        thumbnail = self._matcher.thumbnails[self._index]
        errors = _compute_errors(thumbnail, images)
        if errors.min() >= 0.01:
            return errors < 0.01
        negatives = self._matcher.thumbnails[self._negative_indices[0]]
        typical_error = float(np.sort(_compute_errors(thumbnail, negatives))[1])
        return errors < min(0.01, _COPY_ERROR_RATIO * typical_error)

    def _find_own_blocks(self) -> tuple[Floats, float]:
        """Return a mask of the blocks that negatives do not match, and the threshold on them."""
        energy = self._energy
        for indices in self._negative_indices:
            products, energies = self._overlay(self._matcher.textures[indices])
            shared = np.sort(products / np.sqrt(energy * energies + 1e-6), 0)[1]  # the median
            mask = (shared < _SHARED_CORRELATION).astype(np.float32)
            if energy @ mask > _MIN_OWN_FRACTION * energy.sum():
                baseline = float(np.sort(self._correlate(products, energies, mask))[1])
                threshold = self._matcher.compute_threshold(float(energy @ mask))
                return mask, max(threshold, _MARGIN + 0.8 * baseline)
        return np.zeros_like(energy), math.inf

    def _overlay(self, others: Textures) -> tuple[Floats, Floats]:
        """Return by block the products with the aligned detail of `others`, and its energy."""
        aligned = self._matcher.aligner.align(self._texture, others)
        products = self._matcher.sum_blocks(aligned * self._texture.detail[0].T)
        return products, self._matcher.sum_blocks(np.square(aligned))

    def _correlate(self, products: Floats, energies: Floats, weights: Floats) -> Floats:
        norms = np.sqrt((self._energy @ weights) * (energies @ weights) + 1e-6)
        return np.asarray(products @ weights / norms)


def _compute_errors(image: Pixels, others: Pixels) -> Floats:
    """Return the fraction of the variance of `image` that a linear fit of each other leaves."""
    vectors = np.concatenate([image[None], others]).reshape(1 + len(others), -1).astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    energies = np.einsum("ij,ij->i", vectors, vectors)
    explained = np.maximum(0, vectors[1:] @ vectors[0]) ** 2
    return np.asarray(1 - explained / (energies[1:] * energies[0] + 1e-6))
