import struct
import zlib

import numpy as np
import pytest

from evolens.core.decoding import Preprocessing, read_frame
from evolens.core.errors import ImageError
from evolens.core.image_readers import png, read_header
from tests.core.encoding import encode_png_chunk

HEIGHT, WIDTH = 300, 250


def filter_scanlines(samples, filter_types):
    """Return the filtered rows of `samples`, shape `(height, width, channels)`, as bytes."""
    pixels = samples.astype(samples.dtype.newbyteorder(">")).view(np.uint8).astype(int)
    padded = np.pad(pixels, ((1, 0), (1, 0), (0, 0)))
    left, up, corner = neighbors = padded[1:, :-1], padded[:-1, 1:], padded[:-1, :-1]
    paeth = np.choose(np.abs(left + up - corner - np.array(neighbors)).argmin(axis=0), neighbors)
    predicted = np.choose(filter_types[:, None, None], [0, left, up, (left + up) // 2, paeth])
    rows = (pixels - predicted).reshape(len(pixels), -1)
    return np.column_stack([filter_types, rows]).astype(np.uint8).tobytes()


def encode_png(samples, scanlines, extra_chunk=b""):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[samples.shape[2]]
    header = struct.pack(">IIBB3x", WIDTH, HEIGHT, 8 * samples.itemsize, colour_type)
    stream = zlib.compress(scanlines, 1)
    chunks = [(b"IDAT", stream[:1000]), (b"IDAT", stream[1000:]), (b"IEND", b"")]
    body = b"".join(encode_png_chunk(*chunk) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + encode_png_chunk(b"IHDR", header) + extra_chunk + body


def draw_noise(channel_count=1, dtype=np.uint8):
    shape = HEIGHT, WIDTH, channel_count
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("filter_types", [[0], [1], [2], [3], [4], [0, 1, 2, 3, 4]])
def test_one_shot_decoding_is_lossless(dtype, channel_count, filter_types, monkeypatch):
    monkeypatch.setattr(png, "_STRIP_BYTES", 2**14)
    samples = draw_noise(channel_count, dtype)
    row_filters = np.random.default_rng(1).choice(filter_types, HEIGHT)
    data = encode_png(samples, filter_scanlines(samples, row_filters))
    actual = png._decode_one_shot(data, samples.shape, 8 * samples.itemsize)
    assert actual.dtype == dtype
    assert np.array_equal(actual, samples)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("excess", [b"", bytes(100)])
def test_ancillary_chunks_and_excess_data_change_no_sample(channel_count, excess):
    samples = draw_noise(channel_count)
    chunks = encode_png_chunk(b"gAMA", struct.pack(">I", 100_000))
    chunks += encode_png_chunk(b"tRNS", bytes(2 * channel_count))
    data = encode_png(samples, filter_scanlines(samples, np.full(HEIGHT, 4)) + excess, chunks)
    assert np.array_equal(np.atleast_3d(read_header(data).decode()), samples)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_a_damaged_large_png_is_an_error(channel_count):
    samples = draw_noise(channel_count)
    scanlines = filter_scanlines(samples, np.full(HEIGHT, 1))
    valid = encode_png(samples, scanlines)
    for data in (
        valid[:-5000],
        valid[:5000] + bytes([valid[5000] ^ 1]) + valid[5001:],
        encode_png(samples, scanlines[: len(scanlines) // 2]),
        encode_png(samples, b"\x05" + scanlines[1:]),  # no such filter type
    ):
        with pytest.raises(ImageError, match="truncated or damaged"):
            read_frame(data, Preprocessing(32, 32))
