"""TIFF: page selection, packed samples and WhiteIsZero."""

import io
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from evolens.core.errors import ImageError
from evolens.core.image_readers.encoded_image import (
    EncodedImage,
    require_single_frame,
    require_unsigned,
)
from evolens.core.image_readers.pillow_formats import describe_image, load_samples, open_image
from evolens.core.samples import Samples

_MAX_TIFF_PAGES = 32  # a resolution pyramid has fewer levels


def read_tiff(data: bytes, format_name: str) -> EncodedImage:
    page_index, info = _select_tiff_page(data)
    require_unsigned(info["dtype"])
    require_single_frame(info["imagedepth"])
    photometric, depth = info["photometric"], info["bitspersample"]
    if photometric in (32803, 34892):
        raise ImageError("camera RAW data is not supported: convert the file to PNG or TIFF")
    tile_pixels = math.prod(info["tile"] or [0])  # a tile may be larger than the image
    is_plain = depth == 8 and photometric in (1, 2) and info["compression"] not in (6, 7)
    if not (is_plain or (depth > 8 and photometric in (0, 1, 2))):
        image = open_image(data, format_name, page_index)
        header = describe_image(
            image, lambda: load_samples(open_image(data, format_name, page_index))
        )
        return replace(header, buffer_bytes=8 * tile_pixels)
    is_planar = info["planarconfig"] == 2 and len(info["shape"]) == 3
    colour_count = 3 if photometric == 2 else 1
    channel_count = math.prod(info["shape"]) // (info["imagewidth"] * info["imagelength"])
    if channel_count > colour_count + 1:
        raise ImageError(
            f"the image has {channel_count} channels, expected grey or RGB with optional alpha"
        )

    def decode() -> Samples:
        samples: Samples = imagecodecs.tiff_decode(data, page_index)
        return np.moveaxis(samples, 0, 2) if is_planar else samples

    pixel_bytes = channel_count * info["dtype"].itemsize
    return EncodedImage(
        width=info["imagewidth"],
        height=info["imagelength"],
        grey=photometric != 2,
        pixel_bytes=pixel_bytes,
        buffer_bytes=pixel_bytes * tile_pixels + len(data),
        decode=decode,
        bits=8 * info["dtype"].itemsize,
        stated_depth=depth if depth % 8 else None,
        orientation=int(info["orientation"] or 1),
        is_inverted=photometric == 0 and _has_photometric_tag(data),
    )


def _has_photometric_tag(data: bytes) -> bool:
    """Return whether the tag is present. Without it, libtiff reports WhiteIsZero."""
    tags = Image.Exif()
    tags.load_from_fp(io.BytesIO(data))
    return ExifTags.Base.PhotometricInterpretation in tags


def _select_tiff_page(data: bytes) -> tuple[int, dict[str, Any]]:
    """Return the index and tags of the only page that is not a thumbnail."""
    pages = [imagecodecs.tiff_info(data)]
    with suppress(IndexError):  # raised after the last page
        while len(pages) <= _MAX_TIFF_PAGES:
            pages.append(imagecodecs.tiff_info(data, len(pages)))
        raise ImageError(
            f"the file holds over {_MAX_TIFF_PAGES} pages, expected 1: save each as its own file"
        )
    width, height = max((page["imagewidth"], page["imagelength"]) for page in pages)

    def is_thumbnail(page: dict[str, Any]) -> bool:
        scale = page["imagewidth"] / width
        is_scaled_copy = scale <= 0.51 and abs(page["imagelength"] - scale * height) <= 1.5
        return bool(page["subfiletype"] & 1) or is_scaled_copy

    indices = [index for index, page in enumerate(pages) if not is_thumbnail(page)]
    require_single_frame(len(indices))
    if indices:
        return indices[0], pages[indices[0]]
    if pages[0]["subifds"] or len(pages) > 1:
        raise ImageError(
            "the TIFF's pages are previews, as in a camera RAW file: convert the file to PNG"
        )
    return 0, pages[0]
