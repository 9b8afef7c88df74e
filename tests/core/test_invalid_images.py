"""An image whose pixels would be wrong raises an error that names the cause."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from evolens.core.decoding import Preprocessing, read_frame
from evolens.core.errors import ImageError
from tests.core.encoding import draw_texture, encode, encode_tiff, widen

GREY, OTHER = draw_texture(0), draw_texture(1)
COLOUR = np.dstack([GREY, OTHER, draw_texture(2)])
PREPROCESSING = Preprocessing(48, 20, 3)


def assert_refused(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_frame(source, PREPROCESSING)


@pytest.mark.parametrize("format_name", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_second_page_or_frame_is_refused(format_name):
    data = encode(GREY, format_name, save_all=True, append_images=[Image.fromarray(OTHER)])
    assert_refused(data, "2 pages or frames")


def test_image_stacks_are_refused():
    assert_refused(encode(GREY, "PPM") + encode(OTHER, "PPM"), "2 pages or frames")
    assert_refused(imagecodecs.tiff_encode(np.stack([GREY] * 40)), "over 32 pages")
    pages = [Image.fromarray(OTHER[:20, :30])]  # smaller, but not a scaled copy
    assert_refused(encode(GREY, "TIFF", save_all=True, append_images=pages), "2 pages")


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint32, np.float32])
def test_signed_and_float_samples_are_refused(dtype):
    assert_refused(imagecodecs.tiff_encode(GREY.astype(dtype)), f"{np.dtype(dtype)} samples")


@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "WEBP", "JPEG2000", "TGA"])
@pytest.mark.parametrize("colour", [COLOUR, 0 * COLOUR], ids=["textured", "black"])
def test_content_in_alpha_is_refused(format_name, colour):
    assert_refused(encode(np.dstack([colour, GREY]), format_name), "alpha channel")


def test_drawing_on_a_transparent_canvas_is_refused():
    strokes = np.uint8(GREY > 150)
    assert_refused(np.dstack([0 * GREY, 255 * strokes]), "alpha channel")
    assert_refused(imagecodecs.png_encode(widen(np.dstack([0 * GREY, GREY]))), "alpha channel")
    image = Image.fromarray(strokes)
    image.putpalette(bytes(6))
    assert_refused(encode(image, "PNG", transparency=0), "alpha channel")


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "I;16"])
def test_png_with_a_bad_checksum_is_refused(mode):
    data = bytearray(encode(Image.fromarray(GREY).convert(mode), "PNG"))
    data[-13] ^= 1  # in the CRC of the last IDAT chunk
    assert_refused(bytes(data), "checksum|CRC")


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB"])
def test_png_with_too_few_rows_is_refused(mode):
    image = Image.fromarray(GREY).convert(mode)
    header, half = encode(image, "PNG")[:33], encode(image.crop((0, 0, 64, 32)), "PNG")
    assert_refused(header + half[33:], "truncated or damaged")


@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.8, 0.97])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_partial_jpeg_with_an_end_marker_is_refused(pixels, options, fraction):
    data = encode(pixels, "JPEG", quality=95, **options)
    assert_refused(data[: int(fraction * len(data))] + b"\xff\xd9", "truncated or damaged")


def test_preallocated_jpeg_with_an_unwritten_half_is_refused():
    data = encode(COLOUR, "JPEG", quality=95)
    half = len(data) // 2
    for end_marker in b"", b"\xff\xd9":
        assert_refused(data[:half] + bytes(half) + end_marker, "truncated or damaged")


@pytest.mark.filterwarnings("ignore:::PIL")  # pytest resets the reader's filter
@pytest.mark.parametrize(
    "format_name",
    ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "TGA", "PCX", "QOI"],
)
def test_damaged_files_raise_only_image_error(format_name):
    data = encode(COLOUR, format_name)
    for fraction in 0, 0.01, 0.5, 0.9:
        assert_refused(data[: int(fraction * len(data))], ".")
    rng = np.random.default_rng(1)
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.integers(150)] ^= 1 << rng.integers(4)
        try:
            assert read_frame(bytes(damaged), PREPROCESSING).shape == (48, 20, 3)
        except ImageError as error:
            assert str(error)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"text", "not a PNG"),
        ("missing.png", "No such file"),
        (np.zeros((4, 4)), "float64"),
        (np.zeros((0, 4), np.uint8), "height x width"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format is not supported"),
        (b"II*\0\x10\0\0\0CR\x02\0", "RAW format is not supported"),
        (encode_tiff(widen(GREY).tobytes(), GREY.shape, 16, photometric=32803), "RAW data"),
        (encode_tiff(GREY[:32].tobytes(), GREY.shape, 16), "truncated or damaged"),
        (bytes(128) + b"DICM", "DICOM format is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_input_names_the_cause(source, cause):
    assert_refused(source, cause)
