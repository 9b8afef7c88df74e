"""A model gives no verdict on a frame that its training camera could not have delivered."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from evolens import Inspector
from evolens.core.camera import CameraMismatchError
from evolens.core.card import CARD_KEY, Card
from evolens.core.decoding import BitDepthError, Preprocessing
from evolens.data.metadata import decode_image, describe_camera
from tests.core.encoding import draw_texture, encode_packed_tiff, shift_left, widen

FRAME = draw_texture(0, side=100)
ROI = (10, 10, 60, 60)


@pytest.fixture
def create_card(grey_card):
    def create(training_images, **options):
        preprocessing = Preprocessing(16, 16, **options)
        metadata = [
            decode_image(image, None, preprocessing.bit_depth)[0] for image in training_images
        ]
        card = replace(grey_card, preprocessing=preprocessing, camera=describe_camera(metadata))
        assert Card.from_json(card.to_json()) == card
        return card

    return create


def test_roi_requires_a_training_frame_size(create_card):
    card = create_card([FRAME], roi=ROI)
    assert card.read_frame(draw_texture(1, side=100)).shape == (16, 16, 1)
    for side in 40, 90, 110:
        with pytest.raises(CameraMismatchError, match=f"{side} x {side} pixels.* 100 x 100"):
            card.read_frame(draw_texture(1, side))


def test_roi_allows_the_variable_height_of_a_line_scan(create_card):
    card = create_card([FRAME[:height] for height in range(70, 95, 4)], roi=ROI)
    assert np.array_equal(card.read_frame(FRAME), card.read_frame(FRAME[:71]))
    with pytest.raises(CameraMismatchError, match="100 x 70 to 94"):
        card.read_frame(FRAME[:80, :99])


def test_frames_of_any_size_are_resized_without_a_roi(create_card):
    assert create_card([FRAME]).read_frame(FRAME[:30]).shape == (16, 16, 1)


def test_eight_bit_model_reads_deeper_frames_of_known_alignment(create_card):
    card = create_card([FRAME])
    for pixels in FRAME, FRAME // 16, 0 * FRAME:
        for source in widen(pixels), encode_packed_tiff(pixels, 12):
            assert np.array_equal(card.read_frame(source), card.read_frame(pixels))
    assert np.array_equal(card.read_frame(shift_left(FRAME, 8) + 48), card.read_frame(FRAME))


@pytest.mark.parametrize("depth", [10, 12, 14])
@pytest.mark.parametrize("training_frame", [FRAME, widen(FRAME)], ids=["8-bit", "16-bit"])
def test_lsb_aligned_frame_is_refused_by_a_full_range_model(create_card, training_frame, depth):
    samples = shift_left(FRAME, depth - 8)
    samples[5, 5] = 65535
    with pytest.raises(CameraMismatchError, match=f"as data of {depth} bits"):
        create_card([training_frame]).read_frame(samples)


def test_twelve_bit_model_refuses_other_depths_in_16_bit_files(create_card):
    card = create_card([shift_left(FRAME, 4)], bit_depth=12)
    assert np.array_equal(card.read_frame(shift_left(FRAME, 4)), card.read_frame(FRAME))
    with pytest.raises(CameraMismatchError, match="trained on 12-bit data"):
        card.read_frame(shift_left(FRAME, 2))
    with pytest.raises(BitDepthError):
        card.read_frame(shift_left(FRAME, 8))


def test_dark_frames_are_accepted_if_training_had_them(create_card):
    card = create_card([shift_left(FRAME, 4), shift_left(FRAME, 2)], bit_depth=12)
    assert card.read_frame(shift_left(FRAME, 2)).max() < 50


def test_monochrome_frame_is_refused_only_if_the_model_uses_colour(create_card):
    colour = np.dstack([FRAME, FRAME // 2, FRAME])
    with pytest.raises(CameraMismatchError, match="monochrome"):
        create_card([colour], channels=3).read_frame(FRAME)
    assert create_card([colour], channels=1).read_frame(FRAME).shape == (16, 16, 1)
    assert create_card([colour, FRAME], channels=3).read_frame(FRAME).shape == (16, 16, 3)


def test_format_1_card_has_no_camera_checks(create_card, write_model, tmp_path):
    card, samples = create_card([FRAME]), shift_left(FRAME, 4)
    with pytest.raises(CameraMismatchError):
        Inspector(write_model(tmp_path / "new.onnx", card))(samples)
    fields = json.loads(card.to_json())
    assert fields["format"] > 1  # so that a format-1 reader asks for an upgrade
    del fields["camera"], fields["signatures"]
    metadata = {CARD_KEY: json.dumps(fields | {"format": 1})}
    assert Inspector(write_model(tmp_path / "old.onnx", metadata=metadata))(samples).label == "dark"


def test_trained_model_refuses_a_twelve_bit_frame(evolens, finished_run, parts, tmp_path):
    original = next(parts.glob("good/*"))
    pixels = np.asarray(Image.open(original).convert("L"))
    Image.fromarray(shift_left(pixels, 4)).save(tmp_path / "deep.png")
    output = evolens("predict", finished_run, original, "deep.png", "--json", code=1).out
    first, second = map(json.loads, output.splitlines())
    assert "label" in first
    assert "would be read too dark" in second["error"]
