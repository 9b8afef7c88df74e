"""The results of decoding an image once: its metadata, a thumbnail and a frame."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from evolens.core.camera import Camera
from evolens.core.decoding import ImageDecoder, Pixels, Preprocessing
from evolens.core.errors import ImageError

THUMBNAIL_SIDES = (32, 64, 128)  # a small image gets the one nearest its own side
_CHROMA_TOLERANCE = 3  # grey levels between channels that lossy coding alone can cause


class ImageMetadata(NamedTuple):
    """The model-independent properties of an image. `ImageDecoder` defines most of them."""

    digest: str  # of the thumbnail: equal for copies, and for images that differ in tiny details
    width: int
    height: int
    bits: int
    peak: int | None
    colour: bool  # the thumbnail's channels differ
    grey: bool = False
    padding_bits: int = 0


def describe_camera(images: Iterable[ImageMetadata]) -> Camera | None:
    """Summarize the training and validation `images`. Returns None if there are none."""
    if not (images := list(images)):
        return None
    return Camera(
        widths=tuple(sorted({image.width for image in images})),
        heights=tuple(sorted({image.height for image in images})),
        is_colour=any(image.colour for image in images) and not any(image.grey for image in images),
        min_peak=min((image.peak for image in images if image.peak), default=None),
    )


def compute_digest(*parts: bytes) -> str:
    """Return a 64-bit hexadecimal digest of `parts`."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def decode_image(
    file: str, preprocessing: Preprocessing | None, bit_depth: int | None
) -> tuple[ImageMetadata, bytes, bytes] | ImageError:
    """Return the metadata, the square grey thumbnail and the frame of `file`, or the error.

    The frame has one channel unless the image has colour, and is empty without `preprocessing`.
    """
    try:
        decoder = ImageDecoder(file)
        longer_side = max(decoder.width, decoder.height)
        side = min(THUMBNAIL_SIDES, key=lambda side: abs(side / longer_side - 1.1))
        thumbnail = read_native_frame(decoder, Preprocessing(side, side, bit_depth=bit_depth))
        frame = read_native_frame(decoder, preprocessing).tobytes() if preprocessing else b""
    except ImageError as error:
        return type(error)(str(error))  # without the traceback, which references the whole image
    digest, colour = compute_digest(thumbnail.tobytes()), False
    if thumbnail.shape[2] == 3:
        colour = bool(np.abs(np.diff(thumbnail.astype(np.int16))).max() > _CHROMA_TOLERANCE)
        thumbnail = np.asarray(Image.fromarray(thumbnail).convert("L"))
    metadata = ImageMetadata(
        digest=digest,
        width=decoder.width,
        height=decoder.height,
        bits=decoder.bits,
        peak=decoder.peak,
        colour=colour,
        grey=decoder.grey,
        padding_bits=decoder.padding_bits,
    )
    return metadata, thumbnail.tobytes(), frame


def read_native_frame(decoder: ImageDecoder, preprocessing: Preprocessing) -> Pixels:
    """Return the frame with 3 channels if they differ, else 1. Ignores the `channels` field."""
    frame = decoder.decode_frame(replace(preprocessing, channels=1 if decoder.grey else 3))
    return frame[..., :1] if decoder.grey or (frame[..., :1] == frame[..., 1:]).all() else frame
