"""Formats whose header and samples both come from imagecodecs."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import imagecodecs
import numpy as np

from evolens.core.errors import ImageError
from evolens.core.image_readers.encoded_image import (
    EncodedImage,
    require_single_frame,
    require_unsigned,
)
from evolens.core.samples import Samples

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it warns about metadata


def read_with_imagecodecs(data: bytes, format_name: str) -> EncodedImage:
    if format_name == "QOI" and not data.endswith(bytes(7) + b"\x01"):
        raise ValueError("the QOI end marker is missing")
    codec_name = {"JPEG2000": "jpeg2k", "JPEGXL": "jpegxl", "QOI": "qoi"}[format_name]
    info = getattr(imagecodecs, f"{codec_name}_info")(data)
    require_single_frame(info.get("frames", 1))
    decode = getattr(imagecodecs, f"{codec_name}_decode")
    return describe_array(info, decode, data, 0 if format_name == "QOI" else 12)


def describe_array(
    info: dict[str, Any], decode: Callable[[bytes], Samples], data: bytes, codec_sample_bytes: int
) -> EncodedImage:
    require_unsigned(dtype := np.dtype(info["dtype"]))
    height, width, channel_count = (*info["shape"], 1)[:3]
    if channel_count > 4:
        raise ImageError(f"the image has {channel_count} channels, expected at most 4")
    depth = info.get("bitspersample", 8)
    return EncodedImage(
        width=width,
        height=height,
        grey=channel_count < 3,
        pixel_bytes=channel_count * (dtype.itemsize + codec_sample_bytes),
        decode=partial(decode, data),
        bits=8 * dtype.itemsize,
        stated_depth=depth if depth % 8 else None,
    )
