"""What the camera delivered in training, and the check of later images against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from evolens.core.decoding import Preprocessing
from evolens.core.errors import ImageError

TWELVE_BIT_LIMIT = 2**12
_MAX_FIXED_SIZES = 4  # an axis with more distinct lengths is variable, as in a line scan


class CameraMismatchError(ImageError):
    """An image differs from the training images in a way that preprocessing cannot undo."""


class SourceImage(Protocol):
    """The properties of a decoded image; `ImageDecoder` defines them."""

    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def grey(self) -> bool: ...
    @property
    def peak(self) -> int | None: ...
    @property
    def padding_bits(self) -> int: ...


@dataclass(frozen=True)
class Camera:
    """The formats of a model's training and validation images. The fields are JSON keys."""

    widths: tuple[int, ...]  # distinct, in ascending order
    heights: tuple[int, ...]
    is_colour: bool  # no image was stored as monochrome, and at least one has colour
    min_peak: int | None  # the lowest nonzero peak of the 16-bit images; None without any

    def check(self, image: SourceImage, preprocessing: Preprocessing) -> None:
        """Raise `CameraMismatchError` if `preprocessing` would give a wrong frame for `image`."""
        self.check_size(image, preprocessing)
        if image.grey and self.is_colour and preprocessing.channels == 3:
            raise CameraMismatchError(
                "the image is monochrome, but the model was trained on colour images: "
                "set the camera to colour, or train with channels 1"
            )
        if image.peak and self._seems_shallower(image.peak, image.padding_bits, preprocessing):
            raise CameraMismatchError(self._describe_depth_mismatch(image.peak, preprocessing))

    def check_size(self, image: SourceImage, preprocessing: Preprocessing) -> None:
        """Check what the header alone shows: that the `roi` covers the same region.

        A frame of another size may have another resolution or another field of view. The file
        does not record which, so the `roi` cannot be mapped onto it.
        """
        if preprocessing.roi is None or (
            _is_known_length(image.width, self.widths)
            and _is_known_length(image.height, self.heights)
        ):
            return
        raise CameraMismatchError(
            f"the image is {image.width} x {image.height} pixels, but the model's roi "
            f"{list(preprocessing.roi)} was set on frames of {_format_lengths(self.widths)} x "
            f"{_format_lengths(self.heights)}: restore that frame size, or train on the new one"
        )

    def _seems_shallower(self, peak: int, padding_bits: int, preprocessing: Preprocessing) -> bool:
        """Return whether a 16-bit image may be LSB-aligned data of a lower depth than expected."""
        if peak >= 2 ** ((preprocessing.bit_depth or 16) - 2):
            return False
        is_widened = padding_bits == 8 and (peak >= TWELVE_BIT_LIMIT or peak % 257 == 0)
        if is_widened and preprocessing.bit_depth in (None, 16):  # exactly an 8-bit image
            return False
        if self.min_peak is None:
            return preprocessing.bit_depth is None
        return peak < self.min_peak / 2  # two bits fewer divide the values by 4

    def _describe_depth_mismatch(self, peak: int, preprocessing: Preprocessing) -> str:
        expected = (
            "images that use their files' full range"
            if self.min_peak is None
            else f"{preprocessing.bit_depth or 16}-bit data with peaks of {self.min_peak} or more"
        )
        return (
            f"the 16-bit image peaks at {peak}, as data of {peak.bit_length()} bits does, and "
            f"would be read too dark by a model that was trained on {expected}: restore the "
            "camera's pixel format and exposure, or train on such images with their bit_depth"
        )


def _is_known_length(length: int, lengths: Sequence[int]) -> bool:
    if len(lengths) <= _MAX_FIXED_SIZES:
        return length in lengths
    margin = (lengths[-1] - lengths[0]) / 2
    return lengths[0] - margin <= length <= lengths[-1] + margin


def _format_lengths(lengths: Sequence[int]) -> str:
    if len(lengths) <= _MAX_FIXED_SIZES:
        return " or ".join(map(str, lengths))
    return f"{lengths[0]} to {lengths[-1]}"
