from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from evolens.core.card import Card
from evolens.core.decoding import Preprocessing, read_frame
from evolens.data.frames import Frames
from evolens.data.perturbations import (
    CAMERA_CHANGES,
    SURFACE_CHANGES,
    embed_perturbed_copies,
    get_harmless_changes,
    perturb_frames,
)
from evolens.evaluation.novelty import fit_novelty

CARD = Card(("good", "bad"), ("good", "bad"), "good", Preprocessing(32, 32))


def create_frames(pixels, paths=None):
    indices = np.arange(len(pixels))
    return Frames(pixels, 0 * indices, indices, paths or [f"train#{index}" for index in indices])


def write_frames(path, source, preprocessing):
    Image.fromarray(source).save(path)
    return create_frames(read_frame(path, preprocessing)[None], [str(path)])


def test_blur_and_light_are_harmless_only_if_the_card_says_so():
    assert get_harmless_changes(CARD) == ("jpeg", "webp", "resolution", "noise")
    card = replace(CARD, harmless_changes=SURFACE_CHANGES)
    assert get_harmless_changes(card) == (*CAMERA_CHANGES, "blur", "darker", "brighter")
    card = replace(card, preprocessing=Preprocessing(32, 32, roi=(0, 0, 50, 50)))
    assert "resolution" not in get_harmless_changes(card)


@pytest.mark.parametrize("channels", [1, 3])
def test_each_change_is_small_and_deterministic(channels):
    pixels = np.random.default_rng(0).integers(90, 130, (1, 24, 40, channels), np.uint8)
    arguments = [0], [[(name, 1) for name in SURFACE_CHANGES]], Preprocessing(24, 40, channels)
    copies = perturb_frames(create_frames(pixels), *arguments)
    errors = np.abs(copies.astype(int) - pixels).mean(axis=(1, 2, 3))
    assert 1 < errors.min() <= errors.max() < 12
    assert copies[-2:].mean(axis=(1, 2, 3)) / pixels.mean() == pytest.approx([0.9, 1.1], abs=0.01)
    assert (perturb_frames(create_frames(pixels), *arguments) == copies).all()


@pytest.mark.parametrize("scale", [4, 64])
def test_noise_is_added_to_the_source_and_not_to_the_padding(tmp_path, scale):
    preprocessing = Preprocessing(32, 32, letterbox=True)
    source = np.full((16 * scale, 32 * scale), 100, np.uint8)
    frames = write_frames(tmp_path / "a.png", source, preprocessing)
    (copy,) = perturb_frames(frames, [0], [[("noise", 10)]], preprocessing)
    assert not copy[:8].any()
    assert 0.5 * 50 / scale < copy[8:24].std() < 50 / scale  # resizing averages it


def test_the_roi_and_the_bit_depth_apply_once(tmp_path):
    preprocessing = Preprocessing(8, 8, roi=(40, 0, 80, 40), bit_depth=12)
    source = np.repeat(np.array([[0] * 40 + [1600] * 40], np.uint16), 40, axis=0)
    frames = write_frames(tmp_path / "a.png", source, preprocessing)
    assert (perturb_frames(frames, [0], [[("darker", 1)]], preprocessing) == 90).all()


def test_a_file_that_does_not_give_the_frame_is_ignored(tmp_path):
    frames = write_frames(tmp_path / "a.png", np.zeros((32, 32), np.uint8), CARD.preprocessing)
    frames = replace(frames, pixels=frames.pixels + 100)
    assert (perturb_frames(frames, [0], [[("darker", 1)]], CARD.preprocessing) == 90).all()


def test_the_detector_tolerates_harmless_changes_and_flags_another_product():
    rng = np.random.default_rng(0)

    def draw_frames(count, frequency):
        stripes = np.sin(frequency * np.arange(32) + rng.uniform(0, 7, (count, 1, 1)))
        pixels = rng.normal(120, 1, (count, 1, 1)) + rng.normal(40 * stripes, 2, (count, 32, 32))
        return create_frames(pixels[..., None].astype(np.uint8))

    def embed(pixels):  # the energy in 96 frequency bands
        spectra = np.abs(np.fft.rfft2(pixels[..., 0]))[:, :, :16]
        bands = spectra.reshape(-1, 16, 2, 16).mean(axis=2)[:, :6]
        return np.log1p(bands).reshape(len(pixels), -1)

    card = replace(CARD, harmless_changes=SURFACE_CHANGES)
    train, test = draw_frames(60, np.pi / 8), draw_frames(40, np.pi / 8)
    embedding = embed(train.pixels)
    perturbed = embed_perturbed_copies(card, train, np.arange(60), embed)
    plain, tolerant = (fit_novelty(embedding, embedding[:0], item) for item in (None, perturbed))
    plain_rates = []
    for name in SURFACE_CHANGES:
        copies = embed(perturb_frames(test, range(40), [[(name, 1)]] * 40, card.preprocessing))
        assert (tolerant.compute_distances(copies) > tolerant.limit).mean() <= 0.05, name
        plain_rates.append((plain.compute_distances(copies) > plain.limit).mean())
    assert max(plain_rates) > 0.9
    foreign = embed(draw_frames(20, np.pi / 3).pixels)
    assert (tolerant.compute_distances(foreign) > tolerant.limit).all()
