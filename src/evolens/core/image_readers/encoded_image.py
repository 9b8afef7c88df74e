"""What a format's reader returns, and the checks that all readers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evolens.core.errors import ImageError
from evolens.core.samples import Samples


@dataclass(frozen=True)
class EncodedImage:
    """An image's header, and the function that decodes it."""

    width: int  # before `orientation` is applied
    height: int
    grey: bool
    pixel_bytes: int  # peak allocation of `decode`, per pixel
    decode: Callable[[], Samples]  # shape (height, width[, channels]); channel 2 or 4 is alpha
    bits: int = 8  # of the decoded dtype
    stated_depth: int | None = None  # the bits in use, where the file states them
    orientation: int = 1  # as in EXIF
    buffer_bytes: int = 0  # what `decode` allocates besides `pixel_bytes`, in total
    is_bgr: bool = False
    has_padding_channel: bool = False  # the 4th channel is unused, not alpha
    is_inverted: bool = False  # 0 is white
    decode_reduced: Callable[[int], Samples] | None = None  # faster; shrinks by up to this factor


def require_single_frame(frame_count: int) -> None:
    if frame_count > 1:
        raise ImageError(
            f"the file holds {frame_count} pages or frames, expected 1: save each as its own file"
        )


def require_unsigned(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "ub" or dtype.itemsize > 2:
        raise ImageError(
            f"{dtype} samples have no fixed black and white level: "
            "convert the image to unsigned 8 or 16 bits"
        )
