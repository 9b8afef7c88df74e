"""Valid images give the right frame, whatever their format."""

import hashlib
import io
import struct
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from evolens.core.decoding import BitDepthError, ImageDecoder, Preprocessing, read_frame
from evolens.core.errors import ImageError, ImageTooLargeError
from tests.core.encoding import (
    draw_texture,
    encode,
    encode_packed_tiff,
    encode_png_chunk,
    encode_pnm,
    encode_tiff,
    shift_left,
    widen,
)

# Tall enough for rows to be averaged with a remainder, and of a width that pads a BMP's rows.
COLOUR = np.random.default_rng(0).integers(0, 256, (1031, 37, 3), np.uint8)
GREY = COLOUR[..., 0].copy()
SMALL = Preprocessing(48, 20, 3)


def add_alpha(pixels, value=0):
    return np.dstack([pixels, np.full(pixels.shape[:2], value, pixels.dtype)])


def create_palette_image(pixels):
    image = Image.fromarray(255 - pixels)
    image.putpalette([255 - level for level in range(256) for _ in "rgb"])
    return image


def encode_deep_tiff(samples, **options):
    photometric = "rgb" if samples.ndim == 3 else None
    return imagecodecs.tiff_encode(samples, photometric=photometric, **options)


def encode_with_thumbnail(pixels, step):
    image = Image.fromarray(pixels)
    first, second = [image, image.resize((9, 251))][::step]
    return encode(first, "TIFF", save_all=True, append_images=[second])


def encode_with_invalid_exif(pixels):
    data = encode(pixels, "PNG")
    return data[:33] + encode_png_chunk(b"eXIf", b"\0\x08\0\x01 no TIFF header") + data[33:]


ENCODERS = {
    **{
        name.lower(): lambda pixels, name=name: encode(pixels, name)
        for name in ("PNG", "BMP", "DIB", "TIFF", "PPM", "TGA", "PCX", "JPEG2000")
    },
    "lzw tiff": lambda pixels: encode(pixels, "TIFF", compression="tiff_lzw"),
    "webp": lambda pixels: encode(pixels, "WEBP", lossless=True),
    "jpeg xl": lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1),
    "qoi": lambda pixels: encode(Image.fromarray(pixels).convert("RGB"), "QOI"),
    "png, alpha 0": lambda pixels: encode(add_alpha(pixels), "PNG"),
    "png, opaque": lambda pixels: encode(add_alpha(pixels, 255), "PNG"),
    "png, invalid exif": encode_with_invalid_exif,
    "tiff, alpha 0": lambda pixels: encode(add_alpha(pixels), "TIFF"),
    "tiff, thumbnail last": lambda pixels: encode_with_thumbnail(pixels, 1),
    "tiff, thumbnail first": lambda pixels: encode_with_thumbnail(pixels, -1),
    "32-bit bmp": lambda pixels: encode(Image.fromarray(pixels).convert("RGBA"), "BMP"),
    "cmyk tiff": lambda p: encode(Image.fromarray(p).convert("RGB").convert("CMYK"), "TIFF"),
    "16-bit png": lambda pixels: imagecodecs.png_encode(widen(pixels)),
    "16-bit png, alpha 0": lambda pixels: imagecodecs.png_encode(add_alpha(widen(pixels))),
    "16-bit tiff": lambda pixels: encode_deep_tiff(widen(pixels)),
    "tiled tiff": lambda pixels: encode_deep_tiff(widen(pixels), tile=(32, 32)),
    "12-bit tiff": lambda pixels: encode_deep_tiff(shift_left(pixels, 4), bitspersample=12),
    "16-bit pnm": lambda pixels: encode_pnm(widen(pixels), 65535),
    "12-bit pnm": lambda pixels: encode_pnm(shift_left(pixels, 4), 4095),
    "12-bit jpeg 2000": lambda p: imagecodecs.jpeg2k_encode(shift_left(p, 4), bitspersample=12),
    "16-bit array": widen,
    "array, alpha 0": add_alpha,
}
GREY_ENCODERS = {
    "gif": lambda pixels: encode(pixels, "GIF"),
    "palette png": lambda p: encode(create_palette_image(p), "PNG", transparency=bytes(range(256))),
    "palette bmp": lambda pixels: encode(create_palette_image(pixels), "BMP"),
    "rgb png": lambda pixels: encode(np.dstack([pixels] * 3), "PNG"),
    "colour-keyed png": lambda pixels: encode(pixels, "PNG", transparency=7),
    "colour-keyed rgb png": lambda p: encode(np.dstack([p] * 3), "PNG", transparency=(7, 7, 7)),
    "ascii pgm": lambda p: b"P2 37 1031 65535 " + " ".join(map(str, widen(p).flat)).encode(),
    "lossless jpeg": lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True),
    "big-endian tiff": lambda pixels: encode(widen(pixels).astype(">u2"), "TIFF"),
    "planar tiff": lambda p: encode_deep_tiff(np.stack([widen(p)] * 3), planarconfig="separate"),
    "WhiteIsZero 8": lambda p: encode_tiff((~p).tobytes(), p.shape, 8, photometric=0),
    "WhiteIsZero 16": lambda p: encode_tiff(widen(~p).tobytes(), p.shape, 16, photometric=0),
    "no photometric tag": lambda p: encode_tiff(widen(p).tobytes(), p.shape, 16, photometric=None),
    **{
        f"packed {depth} {order}": lambda p, options=(depth, order): encode_packed_tiff(p, *options)
        for depth in (10, 12, 14)
        for order in "<>"
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "is_colour"),
    [(name, True) for name in ENCODERS] + [(name, False) for name in ENCODERS | GREY_ENCODERS],
)
def test_lossless_encodings_give_identical_frames(name, is_colour):
    pixels = COLOUR if is_colour else GREY
    decoder = ImageDecoder((ENCODERS | GREY_ENCODERS)[name](pixels))
    for preprocessing in SMALL, Preprocessing(48, 20, 1), Preprocessing(9, 9, 3, (3, 5, 30, 1030)):
        assert np.array_equal(
            decoder.decode_frame(preprocessing), read_frame(pixels, preprocessing)
        )


def test_frames_match_those_of_format_1():
    """Stored digests and fingerprints depend on every byte of a frame."""
    pixels = np.fromfunction(lambda y, x, c: (x * x + 7 * y * c + x * y) % 251, (1603, 1101, 3))
    frame = read_frame(pixels.astype(np.uint8), Preprocessing(128, 128, 3))
    assert hashlib.sha256(frame.tobytes()).hexdigest()[:16] == "f454cd0d94895a0f"


@pytest.mark.parametrize(
    ("format_name", "options"),
    [
        ("BMP", {}),
        ("JPEG", {"quality": 95}),
        ("JPEG", {"quality": 95, "progressive": True}),
        ("JPEG", {"quality": 95, "optimize": True, "restart_marker_blocks": 7}),
        ("MPO", {"quality": 95, "save_all": True, "append_images": [Image.new("RGB", (64, 48))]}),
        ("TIFF", {"quality": 95, "compression": "jpeg"}),
        ("AVIF", {"quality": 95, "speed": 10}),
    ],
)
def test_frame_approximates_a_bilinear_resize(format_name, options):
    scene = Image.fromarray(COLOUR[:12, :12]).resize((1103, 1031), Image.Resampling.BICUBIC)
    expected = np.asarray(scene.resize((96, 64), Image.Resampling.BILINEAR), float)
    frame = read_frame(encode(scene, format_name, **options), Preprocessing(64, 96, 3))
    assert np.abs(frame - expected).mean() < (1 if format_name == "BMP" else 2)


def test_twelve_bit_jpeg_is_scaled_by_its_depth():
    data = imagecodecs.jpeg8_encode(np.full((32, 32), 2408, np.uint16), 100, bitspersample=12)
    assert np.all(read_frame(data, SMALL) == 150)


def test_cmyk_jpeg_is_not_inverted():
    scene = Image.new("RGB", (32, 32), (200, 90, 20))
    frame = read_frame(encode(scene.convert("CMYK"), "JPEG"), SMALL)
    assert np.abs(frame - np.array([200, 90, 20])).max() <= 3


def test_jpeg_with_trailing_zeros_or_data_is_read():
    data = encode(GREY, "JPEG")
    for variant in data + b"\xff\xda trailer", data[:-2] + bytes(999) + data[-2:]:
        assert np.array_equal(read_frame(variant, SMALL), read_frame(data, SMALL))
    flat = encode(np.full((512, 512), 128, np.uint8), "JPEG", optimize=True)
    assert flat[:-2].endswith(bytes(256))
    assert np.all(read_frame(flat, SMALL) == 128)


def test_cutout_on_a_uniform_background_is_read():
    pixels = add_alpha(COLOUR, 255)
    pixels[:300], pixels[300, :, 3] = 0, 128
    expected = read_frame(pixels[..., :3], SMALL)
    assert np.array_equal(read_frame(encode(pixels, "PNG"), SMALL), expected)


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format_name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode(COLOUR[:20], format_name, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    decoder = ImageDecoder(data)
    assert (decoder.height, decoder.width) == upright.shape[:2]
    assert np.array_equal(decoder.decode_frame(Preprocessing(*upright.shape)), upright)
    assert np.array_equal(
        decoder.decode_frame(Preprocessing(5, 9, 3, (1, 2, 10, 7))), upright[2:7, 1:10]
    )


@pytest.mark.parametrize(
    ("bit_depth", "value", "expected"), [(None, 4000, 15), (12, 4000, 250), (10, 40, 10)]
)
def test_sixteen_bit_samples_are_scaled_by_depth_not_by_range(bit_depth, value, expected):
    decoder = ImageDecoder(imagecodecs.png_encode(np.full((8, 8), value, np.uint16)))
    assert np.all(decoder.decode_frame(Preprocessing(4, 4, bit_depth=bit_depth)) == expected)
    assert (decoder.bits, decoder.peak) == (16, value)


@pytest.mark.parametrize("white_level", [4095, 65535])
def test_lsb_aligned_white_is_zero_is_inverted(white_level):
    data = encode_tiff((white_level - shift_left(GREY, 4)).tobytes(), GREY.shape, 16, photometric=0)
    assert np.array_equal(read_frame(data, Preprocessing(1031, 37, bit_depth=12))[..., 0], GREY)


@pytest.mark.parametrize(
    ("region", "value"), [(np.s_[5, 5], 65535), (np.s_[5, :12], 9000), (np.s_[:, 7], 65535)]
)
def test_hot_pixels_saturate_and_leave_the_peak_unchanged(region, value):
    expected = draw_texture(0, side=128)
    samples = shift_left(expected, 2)
    samples[region], expected[region] = value, 255
    decoder = ImageDecoder(samples)
    assert np.array_equal(
        decoder.decode_frame(Preprocessing(128, 128, bit_depth=10))[..., 0], expected
    )
    assert decoder.peak == 199 << 2


def test_settings_that_do_not_fit_the_image_raise():
    with pytest.raises(BitDepthError, match="too large for 10 bits"):
        read_frame(widen(GREY), Preprocessing(4, 4, bit_depth=10))
    with pytest.raises(ImageError, match="region of interest"):
        read_frame(GREY, Preprocessing(4, 4, roi=(0, 0, 38, 10)))


def estimate_peak_bytes(data):
    return ImageDecoder(data).estimate_peak_bytes(SMALL)


@pytest.mark.filterwarnings("error")
def test_size_limit_and_memory_estimate_need_only_the_header():
    def encode_header(width, height):
        data = encode(GREY, "PNG")
        payload = struct.pack(">II", width, height) + data[24:29]
        return data[:8] + encode_png_chunk(b"IHDR", payload) + data[33:]

    assert 16384 * 30000 < estimate_peak_bytes(encode_header(16384, 30000)) < 540e6
    assert estimate_peak_bytes(encode_header(96, 96)) < 1e6
    with pytest.raises(ImageTooLargeError):
        ImageDecoder(encode_header(100_000, 100_000))


def test_sixteen_bit_image_is_decoded_without_a_second_copy():
    samples = np.full((3000, 2000, 4), 30000, np.uint16)
    data = imagecodecs.png_encode(samples, level=1)
    tracemalloc.start()
    try:
        read_frame(data, SMALL)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert samples.nbytes < peak_bytes < min(1.5 * samples.nbytes, estimate_peak_bytes(data))
