"""PNG. A large image is inflated by libdeflate, 2 to 3 times as fast as by libpng or Pillow."""

from collections.abc import Buffer, Iterator
from dataclasses import replace

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from evolens.core.image_readers.encoded_image import EncodedImage, require_single_frame
from evolens.core.image_readers.pillow_formats import describe_image, load_samples, open_image
from evolens.core.samples import Samples

_CHANNEL_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type; 3 is a palette
# libdeflate cannot stream, so it needs a copy of the compressed data. A small image gains nothing.
_ONE_SHOT_BYTES = range(2**16, 2**26)
_STRIP_BYTES = 2**18  # fits in the L2 cache
_STRIP_COPIES = 4
_FILTER_NONE, _FILTER_SUB = 0, 1


def read_png(data: bytes, format_name: str) -> EncodedImage:
    image = open_image(data, format_name)
    require_single_frame(getattr(image, "n_frames", 1))
    bits, channel_count, is_interlaced = data[24], _CHANNEL_COUNTS.get(data[25], 0), data[28]

    def decode_with_pillow() -> Samples:
        _split_image_data(data)  # Pillow skips the checksums, and its `verify` is much slower
        return load_samples(open_image(data, format_name))

    def decode_with_libpng() -> Samples:  # a colour key adds an alpha channel without content
        return np.atleast_3d(imagecodecs.png_decode(data))[..., :channel_count]

    # libpng keeps all 16 bits of colour, and packs RGB tighter.
    if bits <= 8 and image.mode not in ("RGB", "RGBA"):
        header = describe_image(image, decode_with_pillow)
    else:
        pixel_bytes = (channel_count + ("transparency" in image.info)) * bits // 8
        header = describe_image(image, decode_with_libpng)
        header = replace(header, bits=bits, pixel_bytes=pixel_bytes)
    row_bytes = image.width * channel_count * bits // 8
    if bits < 8 or is_interlaced or image.height * row_bytes not in _ONE_SHOT_BYTES:
        return header

    def decode() -> Samples:
        try:
            return _decode_one_shot(data, (header.height, header.width, channel_count), bits)
        except ValueError, RuntimeError:
            pass  # the streaming decoders tolerate excess data, and name the cause of an error
        return header.decode()

    buffer_bytes = len(data) + image.height + _STRIP_COPIES * max(_STRIP_BYTES, 2 * row_bytes)
    return replace(header, decode=decode, buffer_bytes=buffer_bytes)


def _decode_one_shot(data: bytes, shape: tuple[int, int, int], bits: int) -> Samples:
    """Decode a non-interlaced PNG of `shape`, `(height, width, channels)`, and 8 or 16 `bits`."""
    height, width, channel_count = shape
    pixel_bytes = channel_count * bits // 8
    buffer = np.empty(height * (1 + width * pixel_bytes), np.uint8)
    if len(imagecodecs.deflate_decode(b"".join(_split_image_data(data)), out=buffer)) < len(buffer):
        raise ValueError("the pixel data ends before the last row")
    # The samples overwrite the scanlines, which are a byte longer each and so stay ahead.
    samples = buffer[:-height].view(f"u{bits // 8}").reshape(shape)
    top = 0
    for strip in _unfilter_strips(buffer.reshape(height, -1), pixel_bytes, data[16:29]):
        samples[top : top + len(strip)] = strip.view(f">u{bits // 8}").reshape(-1, *shape[1:])
        top += len(strip)
    return samples


def _unfilter_strips(
    scanlines: NDArray[np.uint8], pixel_bytes: int, header: bytes
) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes of consecutive rows. `header` is the content of the IHDR chunk.

    Each row of `scanlines` starts with its filter type.
    """
    row_count = max(1, _STRIP_BYTES // scanlines.shape[1])
    # Row 0 holds the previous strip's last row, unfiltered, to which most filters refer.
    workspace = np.zeros((1 + row_count, scanlines.shape[1]), np.uint8)
    for top in range(0, len(scanlines), row_count):
        source = scanlines[top : top + row_count]
        strip = workspace[: 1 + len(source)]
        strip[1:] = source
        if pixel_bytes < 3:  # libpng vectorizes the Sub filter only for wider pixels
            _undo_sub_filter(strip, pixel_bytes)
        rows = _unfilter_with_libpng(strip, header) if strip[:, 0].any() else strip[:, 1:]
        workspace[0, 1:] = rows[-1]
        yield rows[1:]


def _undo_sub_filter(scanlines: NDArray[np.uint8], pixel_bytes: int) -> None:
    """Unfilter, in place, the rows that have the Sub filter, which refers to no other row."""
    if (is_sub := scanlines[:, 0] == _FILTER_SUB).any():
        rows = scanlines[is_sub, 1:]
        deltas = rows.reshape(len(rows), -1, pixel_bytes)
        imagecodecs.delta_decode(deltas, axis=1, out=deltas)
        scanlines[is_sub, 0], scanlines[is_sub, 1:] = _FILTER_NONE, deltas.reshape(rows.shape)


def _unfilter_with_libpng(scanlines: NDArray[np.uint8], header: bytes) -> NDArray[np.uint8]:
    """Wrap `scanlines` as an uncompressed PNG, since libpng does not export its filters."""
    chunks: list[tuple[bytes, bytes | bytearray | memoryview]] = [
        (b"IHDR", header[:4] + len(scanlines).to_bytes(4) + header[8:]),
        (b"IDAT", imagecodecs.zlibng_encode(scanlines, level=0)),
        (b"IEND", b""),
    ]
    parts: list[Buffer] = [b"\x89PNG\r\n\x1a\n"]
    for chunk_type, content in chunks:
        checksum = imagecodecs.deflate_crc32(content, imagecodecs.deflate_crc32(chunk_type))
        parts += [len(content).to_bytes(4), chunk_type, content, checksum.to_bytes(4)]
    rows: Samples = imagecodecs.png_decode(b"".join(parts)).reshape(len(scanlines), -1)
    return rows.astype(rows.dtype.newbyteorder(">"), copy=False).view(np.uint8)


def _split_image_data(data: bytes) -> list[memoryview]:
    """Return the content of the IDAT chunks, after checking the CRC of every chunk."""
    view, offset, contents = memoryview(data), 8, []
    while (chunk_type := data[offset + 4 : offset + 8]) != b"IEND":
        end = offset + 8 + int.from_bytes(view[offset : offset + 4])
        if end + 4 > len(data):
            raise ValueError(f"the PNG chunk at byte {offset} is incomplete")
        if imagecodecs.deflate_crc32(view[offset + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise ValueError(f"the PNG chunk at byte {offset} has a bad checksum")
        if chunk_type == b"IDAT":
            contents.append(view[offset + 8 : end])
        offset = end + 4
    return contents
