"""For each thumbnail, a shortlist of those that might show the same part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.fft import rfft2
from numpy.typing import NDArray

from evolens.core.decision import Floats, Ints
from evolens.core.decoding import Pixels
from evolens.data.grouping.alignment import (
    CHUNK_SIZE,
    TextureStore,
    compute_log_intensity,
    create_blur_matrix,
)
from evolens.data.grouping.neighbors import find_nearest_neighbors
from evolens.data.grouping.poses import (
    Pose,
    apply_pose,
    compute_polar_spectrum,
    estimate_rotations,
    get_rotation_invariants,
    reorient,
)

_UPRIGHT_COUNT = 40
_POSED_COUNT = 3
_DIMENSION_COUNT = 64
_SKETCH_SIDE = 16
_MIN_ROTATION_SIDE = 64  # the spectrum of a smaller thumbnail does not resolve an angle
_FLIP_SHORTLIST_COUNT = 20
# A fit is the dot product of two descriptors. The excess is over that of the median candidate.
_MIN_FLIP_FIT, _HIGH_FIT, _MIN_FIT_EXCESS = 0.3, 0.45, 0.1
_MIN_ROTATION_CORRELATION = 0.5  # of two sketches


@dataclass(frozen=True)
class Candidates:
    """The most similar thumbnails of each thumbnail."""

    upright: Ints  # (image_count, rank_count), most similar first
    posed: list[list[tuple[int, Pose]]]  # those that are similar once flipped or rotated
    descriptors: Floats  # (image_count, dimension_count): the unit vectors that rank `upright`
    sketches: Floats  # (image_count, side, side), of unit norm and not whitened

    def compute_appearances(self) -> Floats:
        """Return vectors whose dot product also counts what whitening removes: a common look."""
        coarse = self.sketches[:, ::2, ::2].reshape(len(self.sketches), -1)
        return np.hstack([self.descriptors, _normalize(coarse)])

    def get_plausible(self, index: int) -> list[int]:
        """Return the best upright candidate of image `index`, and those that stand out."""
        ranked = self.upright[index]
        fits = self.descriptors[ranked] @ self.descriptors[index]
        middle = len(ranked) // 2
        is_plausible = fits[:middle] > min(_HIGH_FIT, fits[middle] + _MIN_FIT_EXCESS)
        return list(ranked[: max(1, is_plausible.sum())].tolist())


def find_candidates(
    thumbnails: Pixels, textures: TextureStore, aspect_ratios: Sequence[float]
) -> Candidates:
    """Rank by the spectrum of the texture, which is shift-invariant, and by a coarse sketch."""
    count, side = thumbnails.shape[:2]
    window = np.sqrt(np.outer(np.hanning(side), np.hanning(side))).astype(np.float32)
    band = side // 4
    spectra: Floats = np.empty((count, 2, band // 2, band // 2), np.float32)
    polar_spectra: list[Floats] = []
    for start in range(0, count, CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        magnitudes = np.abs(rfft2(textures[chunk].detail * window))
        if side >= _MIN_ROTATION_SIDE:
            polar_spectra += map(
                compute_polar_spectrum, magnitudes, aspect_ratios[chunk], strict=True
            )
        # A flip swaps the two halves, and a transposition transposes each.
        low = magnitudes[..., 1 : band + 1]
        halves = np.sqrt(np.stack([low[:, 1 : band + 1], low[:, : -band - 1 : -1]], 1))
        rows = halves[:, :, ::2] + halves[:, :, 1::2]
        spectra[chunk] = rows[..., ::2] + rows[..., 1::2]

    sketcher = _Sketcher(side)
    sketches = sketcher.compute_sketches(thumbnails)
    whiten_spectra, whiten_sketches = _fit_whitening(spectra), _fit_whitening(sketches)

    def embed(orientation: int) -> Floats:
        """Return the unit descriptor that each image would have in `orientation`."""
        is_mirrored = orientation & 3 in (1, 2)
        reoriented = reorient(spectra[:, :: -1 if is_mirrored else 1], orientation & 4)
        parts = whiten_spectra(reoriented), whiten_sketches(reorient(sketches, orientation))
        return _normalize(np.hstack(parts))

    descriptors = embed(0)
    upright = find_nearest_neighbors(descriptors, _UPRIGHT_COUNT)
    posed = _find_flipped(embed, spectra, sketches, upright)
    if polar_spectra:
        polar = np.stack(polar_spectra)
        invariants = _standardize(get_rotation_invariants(polar))
        similar = find_nearest_neighbors(_normalize(invariants - invariants.mean(0)), _POSED_COUNT)
        for index, others in enumerate(np.hstack([upright[:, :_POSED_COUNT], similar])):
            angles = estimate_rotations(polar[index], polar[others]).tolist()
            for other, degrees in dict(zip(others.tolist(), angles, strict=True)).items():
                if degrees:
                    rotated = apply_pose(thumbnails[other], Pose(0, degrees), aspect_ratios[other])
                    # A spectrum cannot tell an angle from its opposite, which flips x and y.
                    sketch = sketcher.compute_sketches(rotated[None])[0]
                    fits = {
                        turn: np.vdot(sketches[index], reorient(sketch, turn)) for turn in (0, 3)
                    }
                    if fits[turn := max(fits, key=fits.__getitem__)] > _MIN_ROTATION_CORRELATION:
                        posed[index].append((other, Pose(turn, degrees)))
    return Candidates(upright, posed, descriptors, sketches)


class _Sketcher:
    """Reduces thumbnails to band-passed sketches of unit norm."""

    def __init__(self, side: int) -> None:
        step = side // _SKETCH_SIDE
        self._fine = create_blur_matrix(side, side / 18)[step // 2 :: step]
        self._coarse = create_blur_matrix(side, side / 6)[step // 2 :: step]

    def compute_sketches(self, thumbnails: Pixels) -> Floats:
        sketches = np.empty((len(thumbnails), _SKETCH_SIDE, _SKETCH_SIDE), np.float32)
        for start in range(0, len(thumbnails), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            intensity = compute_log_intensity(thumbnails[chunk])
            sketches[chunk] = self._fine @ intensity @ self._fine.T
            sketches[chunk] -= self._coarse @ intensity @ self._coarse.T
        return _normalize(sketches.reshape(len(sketches), -1)).reshape(sketches.shape)


def _find_flipped(
    embed: Callable[[int], Floats], spectra: Floats, sketches: Floats, upright: Ints
) -> list[list[tuple[int, Pose]]]:
    """Return the candidates that rival the `upright` ones in another symmetry of the square."""
    phases = np.outer(np.arange(8), np.arange(_SKETCH_SIDE) + 0.5) * np.pi / _SKETCH_SIDE
    dct = 2 * np.cos(phases, dtype=np.float32)  # the lowest frequencies of a DCT-II
    invariants = [spectra.sum(1), np.sqrt(np.abs(dct @ sketches @ dct.T))]
    invariants = [features + reorient(features, 4) for features in invariants]
    points = _normalize(np.hstack([_fit_whitening(features)(features) for features in invariants]))
    similar = find_nearest_neighbors(points, _FLIP_SHORTLIST_COUNT)
    descriptors = embed(0)
    fits = np.empty((8, *similar.shape), np.float32)
    for orientation in range(8):
        reoriented = embed(orientation)
        for rank, others in enumerate(similar.T):
            fits[orientation, :, rank] = np.vecdot(descriptors, reoriented[others])
    best_fits = fits.max(0)
    rivals = descriptors[upright[:, _POSED_COUNT - 1]]
    rival_fits = np.vecdot(descriptors, rivals) + _MIN_FIT_EXCESS / 2
    orientations = fits.argmax(0) * (best_fits > np.maximum(_MIN_FLIP_FIT, rival_fits)[:, None])
    best_ranks = np.argsort(-best_fits * (orientations > 0), 1)[:, :_POSED_COUNT]
    best = (np.take_along_axis(array, best_ranks, 1).tolist() for array in (similar, orientations))
    return [
        [(other, Pose(turn)) for other, turn in zip(others, turns, strict=True) if turn]
        for others, turns in zip(*best, strict=True)
    ]


def _normalize(vectors: Floats) -> Floats:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def _standardize(features: Floats) -> Floats:
    """Flatten the features of each image to a vector of zero mean and unit norm."""
    vectors: Floats = features.reshape(len(features), -1)
    return _normalize(vectors - vectors.mean(1, keepdims=True))


def _fit_whitening(features: Floats) -> Callable[[Floats], Floats]:
    """Return a projection onto the whitened principal components of `features`, of unit norm."""
    vectors = _standardize(features)
    mean = vectors.mean(0)
    vectors -= mean
    variances: NDArray[np.floating]
    axes: NDArray[np.floating]
    if len(vectors) < vectors.shape[1] // 2:  # a thin SVD is faster for a small set
        _, singular_values, rows = np.linalg.svd(vectors, full_matrices=False)
        variances, axes = singular_values[::-1] ** 2, rows[::-1].T
    else:
        variances, axes = np.linalg.eigh(vectors.T @ vectors)
    # With as many axes as images, all images would be equidistant.
    kept = slice(-min(_DIMENSION_COUNT, max(2, len(vectors) // 3)), None)
    projection = axes[:, kept] / np.sqrt(np.maximum(variances[kept], 1e-9))
    return lambda others: _normalize((_standardize(others) - mean) @ projection)
