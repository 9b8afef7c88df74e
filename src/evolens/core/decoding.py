"""The image decoder that training and inference share: a file or an array to a uint8 frame."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from evolens.core.errors import ImageError, ImageTooLargeError
from evolens.core.image_formats import SIGNATURE_LENGTH, require_readable_format
from evolens.core.image_readers import read_header
from evolens.core.image_readers.encoded_image import EncodedImage
from evolens.core.samples import (
    STRIP_PIXELS,
    Samples,
    check_alpha,
    count_padding_bits,
    iterate_strips,
    measure_peak,
)

Pixels = NDArray[np.uint8]
Source = str | os.PathLike[str] | bytes | NDArray[Any]
Box = tuple[int, int, int, int]

MAX_PIXELS = 500_000_000  # a 16k line-scan camera at 30,000 lines stays below it
_MAX_FILE_BYTES = 8 * MAX_PIXELS + 2**28  # uncompressed 16-bit RGBA, and metadata
_SIZE_ERROR = f"the image has more than the limit of {MAX_PIXELS:,} pixels"
# Box averaging is fast but coarse, so it stops at this side; a bilinear filter does the rest.
_COARSE_SIDE = 512

# Pillow's default limit is below line-scan sizes.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)

# The row and column step for each EXIF orientation, applied after any transposition.
_ORIENTATION_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_CODEC_ERRORS = (
    *(OSError, ValueError, RuntimeError, SyntaxError, EOFError, struct.error),
    *(TypeError, LookupError, ArithmeticError),  # from invalid TIFF tags
)


class BitDepthError(ImageError):
    """An image holds values beyond the configured bit depth."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input. Its `repr` is part of stored fingerprints."""

    height: int
    width: int
    channels: int = 1
    roi: Box | None = None  # left, top, right, bottom, in pixels of the upright image
    bit_depth: int | None = None  # bits in use in 16-bit files; None is all 16
    letterbox: bool = False  # keep the aspect ratio and pad with black, instead of stretching


class ImageDecoder:
    """One image, decoded at most once for any number of frames.

    Attributes:
        width: In pixels, after the EXIF orientation is applied; so is `height`.
        bits: The storage size of a sample, 8 or 16.
        grey: Whether the image is stored as monochrome.
        peak: The largest value apart from hot pixels. It is set by the first `decode_frame`, and
            only for a 16-bit image whose file does not state a bit depth.
        padding_bits: The number of low bits that hold no data. It is set along with `peak`.
    """

    def __init__(self, source: Source) -> None:
        """Parse the header of `source`. Raises `ImageError`."""
        with _translate_errors():
            if isinstance(source, np.ndarray):
                header = _describe_array(source)
            else:
                header = read_header(source if isinstance(source, bytes) else _read_file(source))
        if header.width * header.height > MAX_PIXELS:
            raise ImageTooLargeError(_SIZE_ERROR)
        if min(header.width, header.height) < 1:
            raise ImageError(f"the image has {header.width} x {header.height} pixels")
        self.width, self.height = header.width, header.height
        if header.orientation in _TRANSPOSED_ORIENTATIONS:
            self.width, self.height = self.height, self.width
        self.bits, self.grey = header.bits, header.grey
        self.peak: int | None = None
        self.padding_bits = 0
        self._header, self._is_inverted = header, header.is_inverted
        self._samples: Samples | None = None
        self._coarse_images: dict[object, Image.Image] = {}

    def estimate_peak_bytes(self, preprocessing: Preprocessing) -> int:
        """Return an upper bound on the bytes that `decode_frame` allocates, from the header."""
        header, pixel_count = self._header, self.width * self.height
        strip_pixels = max(min(pixel_count, STRIP_PIXELS), self.width, self.height)
        if header.decode_reduced and preprocessing.roi is None:
            side = max(_COARSE_SIDE, preprocessing.width, preprocessing.height)
            factor = min(self.width, self.height) // side
            pixel_count //= next(scale for scale in (8, 4, 2, 1) if scale <= max(1, factor)) ** 2
        return pixel_count * header.pixel_bytes + header.buffer_bytes + 32 * strip_pixels

    def decode_frame(self, preprocessing: Preprocessing) -> Pixels:
        """Return the preprocessed image, shape `(height, width, channels)`."""
        roi = preprocessing.roi
        left, top, right, bottom = source_box = roi or (0, 0, self.width, self.height)
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            raise ImageError(
                f"the region of interest {roi} does not fit in {self.width} x {self.height} pixels"
            )
        content_box = compute_content_box(preprocessing, source_box)
        size = content_box[2] - content_box[0], content_box[3] - content_box[1]
        factors = (
            max(1, (right - left) // max(_COARSE_SIDE, size[0])),
            max(1, (bottom - top) // max(_COARSE_SIDE, size[1])),
        )
        key = (roi, factors, preprocessing.bit_depth)
        if key not in self._coarse_images:
            with _translate_errors():
                self._coarse_images[key] = self._reduce(*key)
        image = self._coarse_images[key].resize(size, Image.Resampling.BILINEAR)
        image = image.convert("L" if preprocessing.channels == 1 else "RGB")
        if preprocessing.letterbox:
            left, top = -content_box[0], -content_box[1]
            image = image.crop((left, top, left + preprocessing.width, top + preprocessing.height))
        return np.asarray(image).reshape(image.height, image.width, preprocessing.channels)

    def _get_samples(self) -> Samples:
        """Return the validated samples in storage order, shape `(height, width, channels)`."""
        if self._samples is not None:
            return self._samples
        header = self._header
        samples = np.atleast_3d(header.decode())
        colour = samples[..., : 3 if samples.shape[2] > 2 else 1]
        if samples.shape[:2] != (header.height, header.width) or (
            header.grey and colour.shape[2] > 1
        ):
            raise ImageError(f"the decoded shape {samples.shape} does not match the file's header")
        if samples.shape[2] in (2, 4) and not header.has_padding_channel:
            check_alpha(colour, samples[..., -1])
        if header.bits == 16 and header.stated_depth is None:
            # LSB-aligned WhiteIsZero data is inverted either in its own depth or in all 16 bits.
            if self._is_inverted and colour[::16, ::16].mean() >= 2**15:
                np.invert(colour, out=colour)
                self._is_inverted = False
            self.peak, self.padding_bits = measure_peak(colour), count_padding_bits(colour)
        # Rows are averaged faster with the unused channel in place, since they are contiguous.
        self._samples = samples if header.bits == 8 else colour
        return self._samples

    def _reduce(
        self, roi: Box | None, factors: tuple[int, int], bit_depth: int | None
    ) -> Image.Image:
        """Return the upright 8-bit `roi`, box-averaged by the horizontal and vertical `factors`."""
        header = self._header
        if header.decode_reduced and roi is None:
            samples = np.atleast_3d(header.decode_reduced(min(factors)))
            scale = round(max(self.width, self.height) / max(samples.shape[:2]))
            factors = (factors[0] // scale, factors[1] // scale)
        else:
            samples = self._get_samples()
        depth = header.stated_depth or (8 if self.bits == 8 else bit_depth or 16)
        if self.peak and self.peak >> depth:
            raise BitDepthError(
                f"it holds values up to {self.peak}, too large for {depth} bits "
                f"(at most {2**depth - 1})"
            )
        if header.orientation in _TRANSPOSED_ORIENTATIONS:
            samples = samples.swapaxes(0, 1)
        row_step, column_step = _ORIENTATION_STEPS.get(header.orientation, (1, 1))
        samples = samples[::row_step, ::column_step]
        if roi:
            samples = samples[roi[1] : roi[3], roi[0] : roi[2]]
        strips = []
        for strip in iterate_strips(samples, factors[1]):
            pixels = _scale_to_uint8(strip, depth)
            rows = _average_rows(~pixels if self._is_inverted else pixels, factors[1])
            image = _create_image(rows, header.is_bgr)
            strips.append(image.reduce((factors[0], 1)) if factors[0] > 1 else image)
        return _stack_vertically(strips)


def read_frame(source: Source, preprocessing: Preprocessing) -> Pixels:
    """Decode a path, a file's bytes or an array (grey or RGB, uint8 or uint16) as one frame."""
    return ImageDecoder(source).decode_frame(preprocessing)


def compute_content_box(preprocessing: Preprocessing, source_box: Box) -> Box:
    """Return where `source_box` lies in the frame, in its pixels. The rest is letterbox padding."""
    width, height = preprocessing.width, preprocessing.height
    if preprocessing.letterbox:
        extents = source_box[2] - source_box[0], source_box[3] - source_box[1]
        scale = min(width / extents[0], height / extents[1])
        width, height = (max(1, round(scale * extent)) for extent in extents)
    left, top = (preprocessing.width - width + 1) // 2, (preprocessing.height - height + 1) // 2
    return left, top, left + width, top + height


def _read_file(path: str | os.PathLike[str]) -> bytes:
    """Read an image file. Any other file is refused after its first bytes."""
    with Path(path).open("rb", buffering=0) as file:
        require_readable_format(file.read(SIGNATURE_LENGTH))
        if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
            raise ImageTooLargeError(_SIZE_ERROR)
        file.seek(0)
        return file.readall()


def _describe_array(array: NDArray[Any]) -> EncodedImage:
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise ImageError(f"an array must be uint8 or uint16, got {array.dtype}")
    if not array.size or array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ImageError(f"an array must be height x width [x channels], got {array.shape}")
    height, width, channel_count = np.atleast_3d(array).shape
    return EncodedImage(width, height, channel_count < 3, 0, lambda: array, 8 * array.itemsize)


def _scale_to_uint8(samples: Samples, depth: int) -> Pixels:
    """Keep the 8 most significant of `depth` bits. Hot pixels beyond `depth` saturate."""
    if depth < 8:
        scaled = np.rint(samples * np.float32(255 / (2**depth - 1)))
        return np.asarray(scaled.clip(0, 255), np.uint8)
    if samples.itemsize == 1:
        return samples
    shifted = samples >> (depth - 8)
    if shifted.max() > 255:
        shifted[shifted > 255] = 255
    return np.asarray(shifted, np.uint8)


def _average_rows(pixels: Pixels, factor: int) -> Pixels:
    """Average each `factor` rows. NumPy does this pass over all pixels twice as fast as Pillow."""
    if factor == 1:
        return pixels
    block_count, remainder = divmod(len(pixels), factor)
    blocks = pixels[: block_count * factor].reshape(block_count, factor, *pixels.shape[1:])
    sums: Samples = blocks.sum(1, np.uint16 if factor < 256 else np.uint32)
    sums += factor // 2
    sums //= factor
    means = np.empty((block_count + bool(remainder), *pixels.shape[1:]), np.uint8)
    means[:block_count] = sums
    if remainder:
        means[block_count] = np.rint(pixels[-remainder:].mean(0))
    return means


def _create_image(pixels: Pixels, is_bgr: bool) -> Image.Image:
    """Convert `pixels` to an L or RGB image, dropping a 2nd or 4th channel."""
    height, width, channel_count = pixels.shape
    if channel_count < 3:
        return Image.fromarray(pixels[..., 0])
    raw_mode = ("BGRX" if is_bgr else "RGBX")[:channel_count]
    return Image.frombytes("RGB", (width, height), pixels.tobytes(), "raw", raw_mode)


def _stack_vertically(strips: list[Image.Image]) -> Image.Image:
    if len(strips) == 1:
        return strips[0]
    image = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        image.paste(strip, (0, index * strips[0].height))
    return image


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the codecs' exceptions to `ImageError`."""
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError(
            "the image's header is truncated or damaged, or its pixel format is not supported"
        ) from None
    except Image.DecompressionBombError:
        raise ImageTooLargeError(_SIZE_ERROR) from None
    except MemoryError:
        raise ImageTooLargeError("there is not enough memory to decode the image") from None
    except _CODEC_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"the image is truncated or damaged ({error})"
        raise ImageError(cause) from error
