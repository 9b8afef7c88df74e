import numpy as np
import pytest

from evolens.core.errors import EvolensError
from evolens.data.arrays import load_arrays
from evolens.data.settings import DataSettings

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 12, 16, 3), np.uint8)
LABELS = ["good", "dent"] * 30


def get_indices(frames):
    return [int(path.partition("#")[2]) for path in frames.paths]


def test_groups_and_copies_stay_in_one_split():
    pixels, parts = PIXELS.copy(), np.arange(60) // 2 % 10 * 2 + np.arange(60) % 2
    pixels[2] = pixels[0]
    data = load_arrays(pixels, LABELS, DataSettings(), groups=parts)
    assert (data.card.classes, data.card.normal) == (("dent", "good"), "good")
    split_of = {
        index: name for name, frames in data.splits.items() for index in get_indices(frames)
    }
    assert len(split_of) == 60
    assert len({(parts[index], split) for index, split in split_of.items()}) == 20
    assert split_of[0] == split_of[2]
    for frames in data.splits.values():
        assert np.array_equal(frames.pixels, pixels[get_indices(frames)])
        assert [data.card.classes[i] for i in frames.labels] == [
            LABELS[i] for i in get_indices(frames)
        ]


def test_settings_and_given_splits_apply():
    splits = ["train"] * 50 + ["test"] * 10
    data = load_arrays(PIXELS, LABELS, DataSettings(size=8, channels=1), groups=None, splits=splits)
    assert get_indices(data.splits["test"]) == list(range(50, 60))
    assert data.splits["val"].pixels.shape == (10, 8, 8, 1)


def test_a_runs_split_holds_when_the_images_come_in_another_order(tmp_path):
    first = load_arrays(PIXELS, LABELS, DataSettings(), groups=None)
    first.manifest.write(tmp_path / "manifest.csv")
    settings = DataSettings(earlier=str(tmp_path / "manifest.csv"))
    reordered = load_arrays(PIXELS[::-1], LABELS[::-1], settings, groups=None)
    for split, frames in first.splits.items():
        assert np.array_equal(reordered.splits[split].pixels[::-1], frames.pixels)


def test_other_pixels_give_another_fingerprint():
    first, second = (load_arrays(x, LABELS, DataSettings(), groups=None) for x in (PIXELS, ~PIXELS))
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pixels": PIXELS / 255}, "uint8"),
        ({"pixels": PIXELS.transpose(0, 3, 1, 2)}, "height x width"),
        ({"pixels": [PIXELS[0], PIXELS[1, :5]]}, "one size"),
        ({"labels": LABELS[1:]}, "labels has the shape"),
        ({"labels": ["", *LABELS[1:]]}, "image 0 has no label"),
        ({"groups": [1]}, "groups has the shape"),
        ({"splits": ["dev"] * 60}, "train, val or test"),
    ],
)
def test_invalid_arrays_are_named(change, cause):
    arguments = {"pixels": PIXELS, "labels": LABELS, "groups": None} | change
    with pytest.raises(EvolensError, match=cause):
        load_arrays(**arguments, settings=DataSettings())


def test_the_split_is_that_of_stored_runs():
    dataset = load_arrays(PIXELS, LABELS, DataSettings(split_seed=3), groups=np.arange(60) % 26)
    assert dataset.fingerprint == "97c2cb37619f2e1e"
