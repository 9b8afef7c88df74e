"""Bounded-memory statistics and checks on samples of shape `(height, width, channels)`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolens.core.errors import ImageError

Samples = NDArray[Any]  # uint8 or uint16

STRIP_PIXELS = 2**20
_SATURATED = 0xFFFF
_ALPHA_TOLERANCE = 1 / 32  # of the full range; resampling and lossy coding perturb constant alpha


def iterate_strips(
    samples: Samples, row_multiple: int = 1, pixel_count: int = STRIP_PIXELS
) -> Iterator[Samples]:
    """Yield views of about `pixel_count` pixels, with a multiple of `row_multiple` rows each."""
    row_count = row_multiple * max(1, pixel_count // (row_multiple * samples.shape[1]))
    return (samples[top : top + row_count] for top in range(0, len(samples), row_count))


def measure_peak(samples: Samples) -> int:
    """Return the largest of the 16-bit `samples` apart from hot pixels.

    The largest 0.01% count as hot (in a small image 16 samples, but at most 1%). So do samples
    stuck at 65535, such as a defective column, if they are at most 1%.
    """
    rank = 1 + min(samples.size // 100, max(16, samples.size // 10_000))
    largest = np.zeros(rank, np.uint16)  # the `rank` largest values so far, the minimum first
    saturated_count = 0
    for strip in iterate_strips(samples, pixel_count=2**16):  # selection copies a strip 4 times
        candidates = strip[strip > largest[0]]
        unsaturated = candidates[candidates < _SATURATED]
        saturated_count += candidates.size - unsaturated.size
        if saturated_count > samples.size // 100:
            return _SATURATED
        largest = np.partition(np.concatenate([largest, unsaturated]), -rank)[-rank:]
    return int(largest[0])


def count_padding_bits(samples: Samples) -> int:
    """Return how many low bits of 16-bit samples are padding: 4 for MSB-aligned 12-bit data.

    The maximum is 8, which also stands for 8-bit data that was multiplied by 257.
    """
    values = samples[:: 1 + len(samples) // 64, :: 1 + samples.shape[1] // 64].ravel()
    values = values[(values > 0) & (values < _SATURATED)]
    outlier_limit = len(values) // 100
    if np.count_nonzero(values % 257) <= outlier_limit:
        return 8
    return sum(int(np.count_nonzero(values % (2 << bit))) <= outlier_limit for bit in range(8))


def check_alpha(colour: Samples, alpha: Samples) -> None:
    """Raise `ImageError` unless `colour` shows the whole image without `alpha`.

    That holds for constant alpha, which cameras leave at 0 or at the maximum, and for a cutout:
    opaque content whose transparent background has one colour, which differs from the content's.
    """
    tolerance = int(np.iinfo(alpha.dtype).max * _ALPHA_TOLERANCE)
    ranges = [(strip.min(), strip.max()) for strip in map(np.array, iterate_strips(alpha))]
    low, high = int(np.min(ranges)), int(np.max(ranges))
    if high - low > tolerance and not _is_cutout(colour, alpha, high - tolerance):
        raise ImageError(
            f"the alpha channel holds image content (values {low} to {high}): "
            "flatten the image onto a background"
        )


def _is_cutout(colour: Samples, alpha: Samples, opaque_level: int) -> bool:
    background = None
    transparent_count = opaque_count = 0
    strips = list(zip(iterate_strips(colour), iterate_strips(alpha), strict=True))
    for colour_strip, alpha_strip in strips:
        if len(hidden := colour_strip[alpha_strip == 0]):
            background = hidden[0] if background is None else background
            if (hidden != background).any():
                return False
            transparent_count += len(hidden)
    if background is None:
        return False
    distinct_count = 0
    for colour_strip, alpha_strip in strips:
        opaque = colour_strip[alpha_strip >= opaque_level]
        opaque_count += len(opaque)
        distinct_count += int((opaque != background).any(axis=1).sum())
    translucent_count = alpha.size - transparent_count - opaque_count
    return 2 * distinct_count > opaque_count > translucent_count
