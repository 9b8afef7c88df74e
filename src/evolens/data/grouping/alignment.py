"""Fine texture of square grey images, and their registration under a shift or a crop."""

from functools import cache
from typing import NamedTuple

import numpy as np

from evolens.core.decision import Floats, Ints
from evolens.core.decoding import Pixels

CHUNK_SIZE = 4  # images per batch, so that a batch stays in a core's cache
_MAX_SHIFT = 0.125  # maximum displacement of each edge, as a fraction of the side
_STRIP_COUNT = 8
_SMALL_SIDE = 32  # up to this side, one matrix product is faster than one per strip
_BAND_COUNT = 16
_BLACK_OFFSET = 40  # added before the logarithm, so that dark noise is not amplified
_MIN_CONTRAST, _MIN_EDGE_CONTRAST = 0.001, 0.004  # lower contrast is not normalized
_NOISE_LEVELS = (1.1, 0.55)  # grey levels: in a dark background, and from rounding elsewhere


@cache
def create_blur_matrix(side: int, sigma: float) -> Floats:
    """Return M such that `M @ image @ M.T` is a Gaussian blur: the fastest form at these sizes."""
    positions = np.arange(side)
    weights = np.exp(-0.5 * ((positions[:, None] - positions) / sigma) ** 2)
    weights[weights < 1e-4] = 0  # subnormal numbers are slow
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def compute_log_intensity(images: Pixels) -> Floats:
    """Return the intensity on a scale where a change of exposure only adds a constant."""
    return np.asarray(np.log(images + np.float32(_BLACK_OFFSET)))


class Textures(NamedTuple):
    """The contrast-normalized features that are aligned and compared."""

    detail: Floats  # (image_count, side, side): band-pass along both axes, so no straight edges
    edges: Floats  # (image_count, side, band_count): vertical edges of each column, by row band


class TextureStore:
    """The textures of many images, quantized to int8."""

    _SCALE = np.float32(1 / 24)

    def __init__(self, images: Pixels, aligner: Aligner) -> None:
        self._detail = np.empty(images.shape, np.int8)
        self._edges = np.empty((*images.shape[:2], _BAND_COUNT), np.int8)
        for start in range(0, len(images), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            textures = aligner.compute_textures(images[chunk])
            for stored, values in zip((self._detail, self._edges), textures, strict=True):
                stored[chunk] = np.rint(values / self._SCALE).clip(-127, 127)

    def __getitem__(self, index: Ints | list[int] | slice) -> Textures:
        return Textures(self._detail[index] * self._SCALE, self._edges[index] * self._SCALE)


class Aligner:
    """Fits a shift and a scale along each axis in turn, which covers any axis-aligned crop."""

    def __init__(self, side: int, is_small_set: bool = False) -> None:
        self._side, self._max_shift = side, round(side * _MAX_SHIFT)
        shifts = np.arange(-self._max_shift, self._max_shift + 1.0)
        first, last = (ends.reshape(-1, 1) for ends in np.meshgrid(shifts, shifts))
        # Each candidate warp shifts the first and the last row, and interpolates between them.
        warps = first + (last - first) * np.linspace(0, 1, side)
        sources = np.clip(np.arange(side) + warps, 0, side - 1.001)
        self._source_rows = sources.astype(np.intp)
        self._source_fractions = (sources % 1).astype(np.float32)
        # The fraction of each strip of rows that a warp moves by each integer shift.
        samples = warps.reshape(len(warps), _STRIP_COUNT, 4, -1, 1).mean(3, dtype=np.float32)
        weights = np.maximum(0, 1 - np.abs(samples - shifts.astype(np.float32))).mean(2)
        self._shift_weights = weights.reshape(len(warps), -1)
        if side > _SMALL_SIDE and not is_small_set:
            from scipy.sparse import csr_array  # a small set would not repay this import

            self._shift_weights = csr_array(self._shift_weights)
        self._band_pass = create_blur_matrix(side, 0.8) - create_blur_matrix(side, 2)
        levels, gain = np.arange(256), np.square(self._band_pass[side // 2]).sum()
        noise = np.interp(levels, (0, 48), _NOISE_LEVELS) * gain / (levels + _BLACK_OFFSET)
        self._noise_power = np.square(noise, dtype=np.float32)  # after the band-pass, by level
        self._local_mean = create_blur_matrix(side, 2.5)
        band_rows = slice(side // 32, None, side // _BAND_COUNT)
        self._band_mean = create_blur_matrix(side, side / 24)[band_rows].copy()

    def compute_textures(self, images: Pixels) -> Textures:
        """Normalize local contrast, so that an outline common to all parts does not dominate."""
        vertical_edges = compute_log_intensity(images) @ self._band_pass.T
        detail = self._band_pass @ vertical_edges
        power = self._local_mean @ np.square(detail) @ self._local_mean.T
        wiener_gain = np.maximum(0, 1 - self._noise_power.take(images) / (power + 1e-12))
        detail *= wiener_gain / np.sqrt(power + _MIN_CONTRAST**2)
        edges = self._band_mean @ vertical_edges
        edges /= np.sqrt(np.square(edges) @ self._local_mean.T + _MIN_EDGE_CONTRAST**2)
        # A rail that crosses the whole frame need not move with the part.
        edges -= 0.7 * edges.mean(1, keepdims=True)
        return Textures(detail, _transpose(edges))

    def align(self, target: Textures, others: Textures) -> Floats:
        """Return the detail of `others`, each warped onto the one image in `target`, transposed."""
        detail = target.detail[0]
        # Until the rows are registered, columns can only be compared by band.
        rough = self._warp(_transpose(others.detail), self._fit_warp(target.edges[0], others.edges))
        columns = _transpose(self._warp(others.detail, self._fit_warp(detail, _transpose(rough))))
        return self._warp(columns, self._fit_warp(detail.T, columns))

    def _fit_warp(self, image: Floats, others: Floats) -> Ints:
        """Return the warp under which the rows of each of `others` best match those of `image`."""
        side, max_shift = self._side, self._max_shift
        products = np.zeros((len(others), side, side + 2 * max_shift), np.float32)
        height = side // _STRIP_COUNT
        step = side if side <= _SMALL_SIDE else height
        for top in range(0, side, step):  # only rows within max_shift are compared
            low, high = max(0, top - max_shift), min(side, top + step + max_shift)
            block = products[:, top : top + step, low + max_shift : high + max_shift]
            block[:] = image[top : top + step] @ others[:, low:high].transpose(0, 2, 1)
        image_stride, row_stride, column_stride = products.strides
        diagonal_stride = row_stride + column_stride
        diagonals: Floats = np.ndarray(
            (len(others), _STRIP_COUNT, height, 2 * max_shift + 1),
            products.dtype,
            products,
            strides=(image_stride, diagonal_stride * height, diagonal_stride, column_stride),
        )
        strip_scores = diagonals.sum(2).reshape(len(others), -1)
        return np.array([(self._shift_weights @ scores).argmax() for scores in strip_scores])

    def _warp(self, images: Floats, warps: Ints) -> Floats:
        rows = self._source_rows[warps] + self._side * np.arange(len(images))[:, None]
        all_rows = images.reshape(-1, self._side)
        warped, step = all_rows.take(rows, 0), all_rows.take(rows + 1, 0)
        step -= warped
        step *= self._source_fractions[warps][..., None]
        warped += step
        return np.asarray(warped)


def _transpose(images: Floats) -> Floats:
    return np.ascontiguousarray(images.transpose(0, 2, 1))
