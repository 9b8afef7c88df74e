import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from evolens.data.signatures import Match, SignatureIndex, encode_signatures


def draw_noise(seed):
    return np.random.default_rng(seed).integers(20, 160, (32, 32), dtype=np.uint8)


def draw_texture(seed):
    return np.asarray(
        Image.fromarray(draw_noise(seed)).resize((200, 150), Image.Resampling.BICUBIC)
    )


def draw_design(seed):
    """A smooth part of one design, which differs in position, gain and sensor noise only."""
    rng = np.random.default_rng(seed)
    left, top = rng.integers(40, 70, 2).tolist()
    canvas = ImageDraw.Draw(image := Image.new("L", (256, 256), 18))
    canvas.rectangle((left, top, left + 150, top + 100), fill=140)
    for x, y in np.random.default_rng(0).uniform(10, 80, (8, 2)) + np.array([left, top]):
        canvas.rectangle((x, y, x + 22, y + 6), fill=60)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(1))) * rng.uniform(0.95, 1.05)
    return (pixels + rng.normal(0, 2, pixels.shape)).astype(np.uint8)


def compress_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(buffer))


ALTERATIONS = {
    "jpeg": compress_jpeg,
    "roll": lambda pixels: np.roll(pixels, (1, -1), (0, 1)),
    "pad": lambda pixels: np.pad(pixels, ((0, 0), (2, 0)))[:, :-2],
    "crop": lambda pixels: pixels[1:, :-1],
    "roll_and_jpeg": lambda pixels: compress_jpeg(np.roll(pixels, 1, 1)),
}


def create_query(pixels):
    side = 128 if len(pixels) > 64 else 32
    thumbnail = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(thumbnail), *pixels.shape


def encode_images(images, groups=None):
    thumbnails = [create_query(image)[0] for image in images]
    return encode_signatures(thumbnails, groups or range(len(images)))


@pytest.mark.parametrize("draw_image", [draw_noise, draw_texture, draw_design])
def test_altered_copies_match_and_other_parts_do_not(draw_image):
    images = [draw_image(seed) for seed in range(60)]
    index = SignatureIndex(encode_images(images[:30]))
    for name, alter in ALTERATIONS.items():
        matches = index.match_images(create_query(alter(image)) for image in images[:5])
        assert matches == [Match.COPY] * 5, name
    assert Match.COPY not in index.match_images(map(create_query, images[30:]))


def test_another_exposure_is_doubtful():
    index = SignatureIndex(encode_images([draw_texture(seed) for seed in range(10)]))
    brighter = [(draw_texture(seed) * 1.2).astype(np.uint8) for seed in (0, 10)]
    assert index.match_images(map(create_query, brighter)) == [Match.DOUBTFUL, Match.NONE]


def test_repeat_shots_of_one_group_do_not_hide_a_copy():
    shots = [draw_texture(0) + draw_texture(seed) // 64 for seed in range(1, 13)]
    index = SignatureIndex(encode_images(shots, ["part"] * 12))
    assert index.match_images([create_query(compress_jpeg(shots[0]))]) == [Match.COPY]


def test_constant_images_match_by_brightness():
    index = SignatureIndex(encode_images([np.full((32, 32), 255, np.uint8)]))
    assert index.match_images([create_query(np.zeros((32, 32), np.uint8))]) == [Match.NONE]


def test_the_stored_signature_is_small_and_stable():
    pixels = (np.arange(1024) ** 2 % 251).astype(np.uint8).reshape(32, 32)
    (signature,) = encode_images([pixels])
    assert len(base64.b64decode(signature)) == 36
    stored = "snS+QydWv78IDfjBmTYqhSgMKweRZ0YHbsA1BXiBoQlzdfgS"
    assert SignatureIndex([stored]).match_images([create_query(pixels)]) == [Match.COPY]
