"""Formats whose header Pillow parses: BMP, PNM, and those that need no special handling."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from evolens.core.image_readers.encoded_image import EncodedImage, require_single_frame
from evolens.core.samples import STRIP_PIXELS, Samples, iterate_strips

# Pillow warns about EXIF blocks and image sizes. `ImageDecoder` applies its own size limit.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")

_ORIENTATION_TAG = 274
_SENTINEL = bytes((89 + 151 * index) % 251 for index in range(128))
_BMP_PIXEL_BYTES = {"L": 1, "BGR": 3, "BGRX": 4, "BGRA": 4}
# Bytes per pixel that a codec allocates besides Pillow's image and the returned array.
_CODEC_PIXEL_BYTES = {"WEBP": 10, "AVIF": 16, "GIF": 2, "TIFF": 8, "PPM": 12, "BMP": 3, "SUN": 3}


def read_with_pillow(data: bytes, format_name: str) -> EncodedImage:
    image = open_image(data, format_name)
    require_single_frame(getattr(image, "n_frames", 1))
    return describe_image(image, lambda: load_samples(open_image(data, format_name)))


def read_avif(data: bytes, format_name: str) -> EncodedImage:
    from PIL import AvifImagePlugin  # imported late to keep startup fast

    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # callers limit the threads; its default is all cores
    return read_with_pillow(data, format_name)


def read_bmp(data: bytes, format_name: str) -> EncodedImage:
    image = open_image(data, format_name)
    header = describe_image(image, lambda: load_samples(open_image(data, format_name)))
    codec, _, offset, arguments = image.tile[0]
    if codec != "raw" or not isinstance(arguments, tuple) or arguments[0] not in _BMP_PIXEL_BYTES:
        return header
    raw_mode, stride, row_step = arguments
    (width, height), pixel_size = image.size, _BMP_PIXEL_BYTES[raw_mode]

    def get_view() -> Samples:
        rows = np.frombuffer(data, np.uint8, height * stride, offset).reshape(height, stride)
        return np.reshape(rows[::row_step, : width * pixel_size], (height, width, pixel_size))

    return replace(
        header,
        pixel_bytes=0,
        decode=get_view,
        is_bgr=raw_mode != "L",
        has_padding_channel=raw_mode == "BGRX",
    )


def read_pnm(data: bytes, format_name: str) -> EncodedImage:
    image = open_image(data, format_name)
    header = describe_image(image, lambda: load_samples(open_image(data, format_name)))
    codec, _, offset, arguments = image.tile[0]
    if image.mode == "1":
        return header
    full_range = 65535 if image.mode == "I" else 255
    max_value = arguments[1] if isinstance(arguments, tuple) else full_range
    depth = max_value.bit_length()
    if codec == "ppm_plain" or max_value != 2**depth - 1:  # Pillow scales to the full range
        stated_depth = None if max_value == 65535 else 16
        return replace(header, bits=16, stated_depth=stated_depth) if image.mode == "I" else header
    shape = image.height, image.width, len(image.getbands())
    dtype = np.dtype(">u2" if depth > 8 else "u1")
    byte_count = image.height * image.width * shape[2] * dtype.itemsize
    if data.startswith(data[:2], offset + byte_count):
        require_single_frame(max(2, len(data) // (offset + byte_count)))
    return replace(
        header,
        pixel_bytes=0,
        decode=lambda: np.ndarray(shape, dtype, data, offset),
        bits=8 * dtype.itemsize,
        stated_depth=depth if depth % 8 else None,
    )


def open_image(data: bytes, format_name: str, page_index: int = 0) -> ImageFile:
    image = Image.open(io.BytesIO(data), formats=[format_name])
    if page_index:
        image.seek(page_index)
    return image


def describe_image(image: ImageFile, decode: Callable[[], Samples]) -> EncodedImage:
    orientation = 1
    if image.format != "TIFF":  # Pillow orients a TIFF itself
        with suppress(Exception):  # invalid EXIF data, in any way, leaves the pixels valid
            # The base method, because PNG's decodes the image to look for trailing EXIF data.
            orientation = int(Image.Image.getexif(image).get(_ORIENTATION_TAG, 1))
    grey = image.mode not in ("P", "PA") and Image.getmodebase(image.mode) == "L"
    pixel_bytes = {"L": 1, "1": 2, "P": 5, "RGB": 7}.get(image.mode, 8)
    pixel_bytes += _CODEC_PIXEL_BYTES.get(image.format or "", 0)
    return EncodedImage(*image.size, grey, pixel_bytes, decode, orientation=orientation)


def load_samples(image: ImageFile) -> Samples:
    """Decode `image` to an array, a large one in strips: `np.asarray` holds three copies."""
    if image.mode == "L" and image.format in ("PNG", "JPEG", "MPO"):
        grey = np.zeros((image.height, image.width), np.uint8)
        _load(image, Image.fromarray(grey))
        return grey
    if image.format == "PNG":
        _load(image, Image.new(image.mode, image.size))
    image.load()
    mode = {"1": "L", "La": "LA", "PA": "RGBA", "I": "I;16"}.get(image.mode, image.mode)
    if mode == "P" and _has_ambiguous_palette(image):
        mode = "RGBA"
    elif mode not in ("L", "LA", "RGBA", "I;16"):
        mode = "RGB"
        image.info.pop("transparency", None)
    if image.mode == mode and image.width * image.height <= STRIP_PIXELS:
        return np.asarray(image)
    shape = image.height, image.width, Image.getmodebands(mode)
    samples = np.empty(shape, np.uint16 if mode == "I;16" else np.uint8)
    top = 0
    for strip in iterate_strips(samples):
        region = image.crop((0, top, image.width, top + len(strip)))
        strip[:] = np.asarray(region.convert(mode)).reshape(strip.shape)
        top += len(strip)
    return samples


def _load(image: ImageFile, buffer: Image.Image) -> None:
    """Decode `image` into `buffer`, which has its mode and size.

    Pillow accepts a PNG whose compressed stream ends early. A sentinel in the last row shows it.
    """
    box = (0, image.height - 1, min(image.width, 64), image.height)
    sentinel = Image.frombytes(image.mode, (box[2], 1), _SENTINEL)
    image.im = buffer.im
    image.im.paste(sentinel.im, box)
    image.load()
    if len(expected := sentinel.tobytes()) >= 8 and image.crop(box).tobytes() == expected:
        raise ValueError("the pixel data ends before the last row")


def _has_ambiguous_palette(image: Image.Image) -> bool:
    """Return whether two palette entries in use differ in alpha only."""
    if not image.has_transparency_data:
        return False
    swatch = image.crop((0, 0, 256, 1))
    swatch.frombytes(bytes(range(256)))
    entries = np.asarray(swatch.convert("RGBA"))[0, np.flatnonzero(image.histogram())]
    return len(np.unique(entries[:, :3], axis=0)) < len(np.unique(entries, axis=0))
