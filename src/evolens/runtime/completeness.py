"""Detecting an incomplete image file from its bytes.

A truncated file fails to decode. A file that was preallocated, or is overwritten in place, has
its final size from the start and may decode without an error, so it needs these checks.
"""

import hashlib
import io
import zlib
from dataclasses import dataclass
from enum import Enum, auto
from itertools import batched, takewhile

from PIL import Image
from PIL.TiffImagePlugin import IMAGEWIDTH, STRIPBYTECOUNTS, STRIPOFFSETS, TiffImageFile

_PNG, _JPEG, _TIFF = b"\x89P", b"\xff\xd8", (b"II", b"MM")
_TRAILERS = {_PNG: b"IEND\xaeB`\x82", _JPEG: b"\xff\xd9"}
_TAIL_BYTES = 4096
_BLOCK_COUNT = 64
_MIN_ZERO_SUFFIX_BYTES = 64
_BLACK_RUN_BYTES = 16


class Completeness(Enum):
    """What the bytes of a file show about whether its writer has finished."""

    COMPLETE = auto()
    UNCERTAIN = auto()  # a black border or a uniform background looks the same
    UNWRITTEN_SUFFIX = auto()
    STALE_SUFFIX = auto()


@dataclass(frozen=True)
class Fingerprint:
    """Digests of one version of a file, for comparison with the next version."""

    digest: str
    tail_digest: str  # of the last `_TAIL_BYTES`
    block_checksums: bytes = b""  # a CRC-32 for each block, last block first; empty in format 1


def compute_fingerprint(data: bytes) -> Fingerprint:
    """Hash the whole of `data`, its tail, and each of at most `_BLOCK_COUNT` blocks."""
    view, block_size = memoryview(data), _get_block_size(data)
    blocks = (view[max(0, end - block_size) : end] for end in range(len(data), 0, -block_size))
    return Fingerprint(
        hashlib.sha256(data).hexdigest()[:24],
        hashlib.sha256(data[-_TAIL_BYTES:]).hexdigest()[:24],
        b"".join(zlib.crc32(block).to_bytes(4) for block in blocks),
    )


def check_completeness(
    data: bytes, fingerprint: Fingerprint, previous: Fingerprint | None
) -> Completeness:
    """Classify `data`. `previous` is the version that it may be overwriting in place."""
    magic = data[:2]
    if previous is not None and previous.digest == fingerprint.digest:
        previous = None
    # A PNG's checksums make a mix of two versions fail to decode.
    if previous is not None and magic != _PNG and _has_stale_suffix(data, fingerprint, previous):
        return Completeness.STALE_SUFFIX
    content = data.rstrip(b"\0")
    ends_in_zeros = len(data) - len(content) >= _MIN_ZERO_SUFFIX_BYTES
    if ends_in_zeros and _has_unwritten_suffix(data, content):
        return Completeness.UNWRITTEN_SUFFIX
    has_valid_end = content.endswith(_TRAILERS[magic]) if magic in _TRAILERS else not ends_in_zeros
    has_same_tail = previous is not None and previous.tail_digest == fingerprint.tail_digest
    return Completeness.COMPLETE if has_valid_end and not has_same_tail else Completeness.UNCERTAIN


def _get_block_size(data: bytes) -> int:
    return max(_TAIL_BYTES // 4, len(data) // _BLOCK_COUNT + 1)


def _has_stale_suffix(data: bytes, current: Fingerprint, previous: Fingerprint) -> bool:
    """Whether both versions end in the same sensor noise, which two exposures never do."""
    pairs = zip(
        batched(current.block_checksums, 4, strict=True),
        batched(previous.block_checksums, 4, strict=True),
        strict=False,
    )
    block_size = _get_block_size(data)
    suffix_size = block_size * sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    # The tail of a TIFF may be its strip table, which is the same in every frame.
    if current.tail_digest == previous.tail_digest and data[:2] not in _TIFF:
        suffix_size = max(suffix_size, _TAIL_BYTES)
    start = max(0, len(data) - suffix_size)
    sample = data[start : start + max(block_size, _TAIL_BYTES)]
    return len(zlib.compress(sample)) > 256 + len(sample) // 16


def _has_unwritten_suffix(data: bytes, content: bytes) -> bool:
    """Whether the zeros that follow `content` in `data` are neither padding nor black pixels."""
    # The decoders of JPEG 2000, AVIF and WebP accept zeros in place of compressed data.
    if data[4:8] == b"jP  " or data[:2] == b"\xff\x4f":
        return not content.endswith(_TRAILERS[_JPEG])
    if data[4:8] == b"ftyp":
        return True
    if data[8:12] == b"WEBP":
        return 8 + int.from_bytes(data[4:8], "little") - len(content) >= _MIN_ZERO_SUFFIX_BYTES
    try:
        row_size, pixels_end = _get_row_layout(data)
    except OSError, ValueError, LookupError, TypeError, Image.DecompressionBombError:
        return False  # decoding fails on an incomplete file of another format, or a bad header
    # A black bar starts at a row boundary, and a black background also shows in earlier rows.
    zero_count = pixels_end - len(content)
    starts_mid_row = zero_count > row_size and zero_count % row_size >= _BLACK_RUN_BYTES
    return starts_mid_row and bytes(_BLACK_RUN_BYTES) not in content[-8 * row_size :]


def _get_row_layout(data: bytes) -> tuple[int, int]:
    """Return a divisor of the row stride in bytes, and the offset at which the pixels end."""
    image = Image.open(io.BytesIO(data), formats=("BMP", "TIFF", "PPM"))
    if isinstance(image, TiffImageFile):
        tags = image.tag_v2
        return tags[IMAGEWIDTH], tags[STRIPOFFSETS][-1] + tags[STRIPBYTECOUNTS][-1]
    if image.format == "BMP":
        stride = (image.width * int.from_bytes(data[28:30], "little") + 31) // 32 * 4
        return max(1, stride), image.tile[0].offset + stride * image.height
    return image.width, len(data)
