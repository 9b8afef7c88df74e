"""Confirming a thumbnail match at a higher resolution, against frames of other parts."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.fft import irfft2, rfft2

from evolens.core.decision import Floats
from evolens.core.decoding import Pixels
from evolens.data.grouping.alignment import Aligner, Textures
from evolens.data.grouping.near_duplicates import Match
from evolens.data.grouping.poses import Pose, apply_pose

_CACHED_IMAGE_COUNT = 128
_MIN_THUMBNAIL_SCORE = 0.6  # a weaker match is not worth decoding
# Of the detail that look-alike parts leave unexplained, the fraction that a match must explain.
_MIN_RESIDUAL_CORRELATION = 0.45
_UNRELATED_CORRELATION = 0.3  # a block below this does not match
_MAX_UNRELATED_FRACTION = 0.06  # of the interior detail: shots of one part agree everywhere
# Sparse detail, such as a bare outline, must reach tanh(this * side / its energy).
_CHANCE_ENERGY = 16


class Verifier:
    """Compares images block by block, on the residual that look-alike parts do not explain.

    Args:
        read_image: Decodes an image index to a grey square of `side` pixels.
        find_negatives: Returns for an image index its closest look-alikes that show other parts.
        side: A multiple of 32.
        aspect_ratios: The width over the height of each image's source.
    """

    def __init__(
        self,
        read_image: Callable[[int], Pixels],
        find_negatives: Callable[[int], Sequence[int]],
        side: int,
        aspect_ratios: Sequence[float],
    ) -> None:
        self._read_image = lru_cache(_CACHED_IMAGE_COUNT)(read_image)
        self._get_texture = lru_cache(_CACHED_IMAGE_COUNT)(self._compute_texture)
        self._get_baseline = lru_cache(None)(self._compute_baseline)
        self._find_negatives, self._aspect_ratios = find_negatives, aspect_ratios
        self._side, self._aligner = side, Aligner(side)
        self._block_side, self._max_shift = max(16, side // 8), side // 64
        # A crop or a shift can take the content of the outer blocks out of view.
        count = side // self._block_side
        border = int(count >= 8)
        self._is_interior = np.pad(np.ones((count - 2 * border,) * 2), border).ravel()

    def verify_match(self, match: Match) -> bool:
        """Return whether both images of `match` show the same part."""
        if match.score < _MIN_THUMBNAIL_SCORE:
            return False
        correlations, energies = self._correlate_blocks(match.first, match.second, match.pose)
        threshold = math.tanh(_CHANCE_ENERGY * self._side / energies.sum())
        threshold = max(threshold, _MIN_RESIDUAL_CORRELATION)
        weights = energies / energies.sum()
        interior = weights * self._is_interior
        unrelated = interior @ (correlations < _UNRELATED_CORRELATION) / interior.sum()
        if weights @ correlations < threshold or unrelated > _MAX_UNRELATED_FRACTION:
            return False
        baseline = self._get_baseline(match.first)
        explained, unexplained = weights @ (correlations - baseline), weights @ (1 - baseline)
        return bool(explained > threshold * unexplained)

    def _compute_baseline(self, index: int) -> Floats:
        """Return each block's median correlation with the negatives of image `index`."""
        results: list[Floats] = []
        for negative in self._find_negatives(index):
            correlations, energies = self._correlate_blocks(index, negative, Pose())
            results.append(correlations)
            if energies @ correlations < 0.5 * _UNRELATED_CORRELATION * energies.sum():
                break  # the remaining look-alikes are less similar still
        return np.asarray(np.median(results, 0).clip(0, 1))

    def _compute_texture(self, index: int, pose: Pose) -> Textures:
        image = apply_pose(self._read_image(index), pose, self._aspect_ratios[index])
        return self._aligner.compute_textures(image[None])

    def _correlate_blocks(self, index: int, other: int, pose: Pose) -> tuple[Floats, Floats]:
        """Return each block's correlation at its best local shift, and its energy."""
        target = self._get_texture(index, Pose())
        aligned = self._aligner.align(target, self._get_texture(other, pose))[0]
        side = self._block_side
        count = len(aligned) // side
        blocks = np.stack([target.detail[0].T, aligned]).reshape(2, count, side, count, side)
        blocks = blocks.swapaxes(2, 3).reshape(2, -1, side, side)
        spectra, energies = rfft2(blocks), np.sqrt(np.square(blocks).sum((2, 3)).prod(0) + 1e-6)
        products = irfft2(spectra[0] * spectra[1].conj())
        shifts = np.arange(-self._max_shift, self._max_shift + 1)
        return products[:, shifts][:, :, shifts].max((1, 2)) / energies, energies
