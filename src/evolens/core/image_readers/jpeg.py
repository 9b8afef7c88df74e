"""JPEG, with checks that every scan is complete.

Where a marker follows an incomplete scan, libjpeg fills the remaining blocks with grey and only
warns, and neither Pillow nor imagecodecs reports the warning.
"""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import imagecodecs

from evolens.core.image_readers.encoded_image import EncodedImage
from evolens.core.image_readers.imagecodecs_formats import describe_array
from evolens.core.image_readers.pillow_formats import describe_image, load_samples, open_image
from evolens.core.samples import Samples

_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd8\xff]")  # excludes stuffing and restart markers
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_SEGMENTS = 10_000
# Enough one-bits to fill libjpeg's 64-bit read-ahead buffer. They are no valid Huffman code.
_JPEG_PADDING = b"\xff\x00" * 8
_JPEG_FILLER = bytes(range(1, 255)) * 16 + b"\xff\xd9"  # arbitrary scan data, then the end marker


@dataclass(frozen=True)
class JpegStructure:
    """The coding process and extent of the first image in a JPEG file."""

    precision: int  # bits per sample
    is_lossless: bool
    is_arithmetic: bool
    is_single_scan: bool  # otherwise libjpeg buffers every coefficient until the end marker
    end_offset: int  # of the end marker, or the file's length without one


def parse_jpeg(data: bytes) -> JpegStructure:
    """Parse the segments of `data`. Raises `ValueError` if a scan is missing."""
    offset, end_offset, scan_count = 2, len(data), 0
    process = precision = 0
    pending: set[tuple[int, int]] = set()  # (component, coefficient) not yet at full precision
    for _ in range(_MAX_SEGMENTS):
        if (match := _MARKER.search(data, offset)) is None:
            break
        marker, start = match[0][1], match.end()
        if marker == _END_OF_IMAGE:
            end_offset = match.start()
            break
        offset = start + int.from_bytes(data[start : start + 2])
        payload = data[start + 2 : offset]
        if marker in _START_OF_FRAME:
            process, precision = marker & 0xF, payload[0]
            pending = {(component, index) for component in payload[6::3][:4] for index in range(64)}
        elif marker == _START_OF_SCAN:
            scan_count += 1
            first, last, approximation = payload[-3:] if process & 3 == 2 else (0, 63, 0)
            if approximation & 0xF == 0:
                components = payload[1:-3:2]
                pending = {
                    (component, index)
                    for component, index in pending
                    if component not in components or not first <= index <= last
                }
    if pending or not scan_count:
        raise ValueError(f"the JPEG data ends after {scan_count} scans, before the image does")
    return JpegStructure(
        precision=precision,
        is_lossless=process & 3 == 3,
        is_arithmetic=process > 8,
        is_single_scan=scan_count == 1 and process & 3 != 2,
        end_offset=end_offset,
    )


def read_jpeg(data: bytes, format_name: str) -> EncodedImage:
    """Read the first image. The others of an MPO file are previews, depth or gain maps."""
    structure = parse_jpeg(data)
    if structure.precision != 8 or structure.is_lossless:
        header = describe_array(imagecodecs.jpeg_info(data), imagecodecs.jpeg8_decode, data, 4)
        decode = partial(_decode_twice, imagecodecs.jpeg8_decode, data, structure)
        return replace(header, decode=decode)

    def decode_reduced(factor: int) -> Samples:
        def decode(stream: bytes) -> Samples:
            image = open_image(stream, format_name)
            image.draft(None, (image.width // factor, image.height // factor))
            return load_samples(image)

        if structure.is_single_scan and not structure.is_arithmetic:
            return _decode_without_end_marker(decode, data, structure.end_offset)
        return _decode_twice(decode, data, structure)

    image = open_image(data, format_name)
    header = describe_image(image, partial(decode_reduced, 1))
    coefficient_bytes = 2 * len(image.getbands()) * image.width * image.height
    buffer_bytes = 2 * len(data) + (0 if structure.is_single_scan else coefficient_bytes)
    return replace(header, buffer_bytes=buffer_bytes, decode_reduced=decode_reduced)


def _decode_without_end_marker(
    decode: Callable[[bytes], Samples], data: bytes, end_offset: int
) -> Samples:
    """Decode a single scan. With no marker after it, an incomplete one raises `OSError`."""

    def decode_prefix(length: int) -> Samples:
        return decode(b"".join([memoryview(data)[:length], _JPEG_PADDING]))

    # Trailing zeros are valid as a flat region, where all are decoded, or as padding, where none
    # is. Otherwise they are the unwritten part of a preallocated file.
    if data.endswith(bytes(256), 0, end_offset):
        with suppress(OSError):
            decode_prefix(end_offset - 128)
            end_offset = len(data[:end_offset].rstrip(b"\0")) + 8
    return decode_prefix(end_offset)


def _decode_twice(
    decode: Callable[[bytes], Samples], data: bytes, structure: JpegStructure
) -> Samples:
    """Decode a JPEG whose last scan is complete: only then does appended data change nothing."""
    if structure.is_arithmetic:  # its encoder may omit trailing bytes
        return decode(data)
    checksum = zlib.crc32(decode(data[: structure.end_offset] + _JPEG_FILLER).data)
    samples = decode(data)
    if zlib.crc32(samples.data) != checksum:
        raise ValueError("the last JPEG scan is incomplete")
    return samples
