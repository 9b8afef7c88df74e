"""Flips and rotations of square thumbnails, and estimating a rotation from their spectra."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from evolens.core.decision import Floats, Ints
from evolens.core.decoding import Pixels

_RADIUS_COUNT, _ANGLE_COUNT = 16, 96  # of a polar spectrum, which covers 180 degrees
_HARMONIC_COUNT = 24
_MIN_DEGREES = 1.2  # alignment tolerates a smaller rotation
_MIN_PEAK, _MIN_PEAK_GAIN = 0.2, 0.05  # correlation at the angle, and its gain over that at 0


class Pose(NamedTuple):
    """How to turn one image so that it matches another, up to a shift and a crop."""

    orientation: int = 0  # see `reorient`
    degrees: float = 0.0


def reorient[Images: (Pixels, Floats)](images: Images, orientation: int) -> Images:
    """Apply one of the 8 symmetries of a square. The bits flip x, flip y and transpose."""
    images = images.swapaxes(-1, -2) if orientation & 4 else images
    return images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def apply_pose(image: Pixels, pose: Pose, aspect_ratio: float) -> Pixels:
    """Turn a square `image` whose source had `aspect_ratio`, its width over its height."""
    if pose.degrees:
        cos, sin = math.cos(math.radians(pose.degrees)), math.sin(math.radians(pose.degrees))
        matrix = np.array([[cos, -sin / aspect_ratio], [sin * aspect_ratio, cos]])
        side, padding = len(image), len(image) // 4
        offset = padding + side / 2 * (1 - matrix.sum(1))
        coefficients = np.column_stack([matrix, offset]).ravel().tolist()
        rotated = Image.fromarray(np.pad(image, padding, "edge")).transform(
            (side, side), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
        )
        image = np.asarray(rotated)
    return reorient(image, pose.orientation)


@lru_cache(maxsize=256)
def _create_polar_grid(side: int, log_aspect: float) -> tuple[Ints, Floats]:
    """Return flat indices into an `rfft2` and bilinear weights, both (4, radii, angles)."""
    radii = np.linspace(side / 20, side / 4, _RADIUS_COUNT)[:, None]
    angles = np.linspace(-np.pi / 2, np.pi / 2, _ANGLE_COUNT, endpoint=False)
    stretch = math.exp(log_aspect / 2)
    x, y = radii * np.cos(angles) * stretch, radii * np.sin(angles) / stretch
    corners = [(np.floor(x) + dx, np.floor(y) + dy) for dx in (0, 1) for dy in (0, 1)]
    indices = [row % side * (side // 2 + 1) + column for column, row in corners]
    weights = [(1 - abs(x - column)) * (1 - abs(y - row)) for column, row in corners]
    return np.array(indices, np.int64), np.array(weights, np.float32)


def compute_polar_spectrum(magnitudes: Floats, aspect_ratio: float) -> Floats:
    """Resample the `rfft2` magnitudes of a thumbnail by radius and angle, and whiten them.

    A shift of the image leaves the result unchanged, and a rotation rolls its angle axis.
    Returns the real and imaginary parts of its angular harmonics as one unit vector.
    """
    log_aspect = round(min(1.2, max(-1.2, math.log(aspect_ratio))) * 20) / 20
    indices, weights = _create_polar_grid(len(magnitudes), log_aspect)
    polar = np.sqrt((magnitudes.take(indices) * weights).sum(0))
    polar /= polar.mean(1, keepdims=True) + 1e-6
    # The lowest harmonics describe the material's anisotropy, which all parts have in common.
    harmonics = np.fft.rfft(polar)[:, 5 : 5 + _HARMONIC_COUNT]
    vector = np.ascontiguousarray(harmonics, np.complex64).view(np.float32)
    return np.asarray(vector / (np.linalg.norm(vector) + 1e-9))


def get_rotation_invariants(polar_spectra: Floats) -> Floats:
    """Return features of each of `polar_spectra` that no rotation or flip changes."""
    return np.asarray(np.sqrt(np.abs(polar_spectra.view(np.complex64))))


def estimate_rotations(polar_spectrum: Floats, others: Floats) -> Floats:
    """Return the degrees, in -90..90, that turn each of `others` to match; 0 where none does."""
    products = (others.view(np.complex64) * polar_spectrum.view(np.complex64).conj()).sum(1)
    correlations = np.fft.irfft(np.pad(products, ((0, 0), (5, 0))), 720) * 360
    degrees = (correlations.argmax(1) / 4 + 90) % 180 - 90
    is_rotated = correlations.max(1) > np.maximum(_MIN_PEAK, correlations[:, 0] + _MIN_PEAK_GAIN)
    return np.asarray(degrees * (is_rotated & (np.abs(degrees) >= _MIN_DEGREES)), np.float32)
