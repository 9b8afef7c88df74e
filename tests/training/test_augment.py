from itertools import product

import pytest
import torch
import torch.nn.functional as F

from evolens.training.augment import _warp_affine, augment_batch


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("top", [0, 1, 40])
def test_tabs_moves_the_whole_part_up_or_down_and_nothing_else(top, monkeypatch):
    monkeypatch.setattr("evolens.training.augment._MAX_NOISE", 0)
    images = torch.full((200, 1, 100, 100), 8.0)
    part = 100 + 100 * torch.rand(30, 70)
    images[:, 0, top : top + 30, :70] = part
    tops = set()
    for image in augment_batch(images, "tabs")[:, 0]:
        rows = (image[:, 0] > 50).nonzero().flatten()
        assert torch.allclose(image[rows, :70], part, atol=0.01)
        assert (image[:, 70:] == 8).all()
        tops.add(int(rows[0]))
    assert tops == (set(range(max(0, top - 4), top + 5)) if top else {0})


def test_tabs_adds_or_removes_noise_and_keeps_brightness_and_edges():
    torch.manual_seed(0)
    images = 50 + torch.randn(100, 1, 64, 64)
    images[..., 32:] += 100
    changed = augment_batch(images, "tabs")[:, 0]
    deviations = changed[..., :28].std(dim=(1, 2))
    assert deviations.min() < 0.5 and 2.8 < deviations.max() < 3.4
    assert torch.allclose(changed.mean(dim=(1, 2)), torch.tensor(100.0), atol=0.3)
    assert (changed[..., 32] - changed[..., 31]).mean(dim=1).min() > 98


def test_classic_crops_448_of_512_and_adds_grey_levels_of_noise_to_a_fifth():
    assert augment_batch(torch.zeros(1, 3, 512, 512), "classic").shape == (1, 3, 448, 448)
    changed = augment_batch(torch.full((1000, 1, 32, 32), 128.0), "classic")
    deviations = changed[:, 0, 4:-4, 4:-4].std(dim=(1, 2))
    assert (deviations > 0).float().mean() == pytest.approx(0.2, abs=0.04)
    assert 18 < deviations.max() < 23
    assert (changed[:, 0, 0] == 0).all(dim=1).any()  # the padding shows


@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
def test_defects_never_loses_a_fault_in_a_corner(corner):
    images = torch.zeros(200, 1, 64, 64)
    rows, columns = (slice(0, 3) if end == 0 else slice(-3, None) for end in corner)
    images[:, 0, rows, columns] = 200
    assert augment_batch(images, "defects").amax(dim=(1, 2, 3)).min() > 60


def test_digits_have_a_bounded_translation_and_strength_zero_disables_it():
    images = torch.zeros(200, 1, 28, 28)
    images[..., 12:16, 12:16] = 255
    mass = augment_batch(images, "digits").sum(dim=(1, 2))
    centroids = (mass * torch.arange(28)).sum(dim=1) / mass.sum(dim=1) - 13.5
    assert 1.5 < centroids.abs().max() < 2.8
    assert augment_batch(images, "digits", 0) is images


def test_objects_are_mirrored_and_moved_by_whole_pixels():
    images = torch.zeros(400, 1, 28, 28)
    part = images[..., 4:-4, 4:-4] = 1 + 254 * torch.rand(20, 20)
    seen = set()
    for image in augment_batch(images, "objects")[:, 0]:
        top, left = image.nonzero()[0].tolist()
        crop = image[top : top + 20, left : left + 20]
        assert torch.equal(crop, part) or torch.equal(crop, part.flip(1))
        seen.add((top, left, torch.equal(crop, part)))
    assert seen == set(product((3, 4, 5), (3, 4, 5), (False, True)))


def test_the_warp_equals_sampling_on_an_affine_grid():
    images, matrix = torch.rand(5, 3, 6, 9), torch.randn(6, 5)
    grid = F.affine_grid(matrix.T.reshape(5, 2, 3), list(images.shape), align_corners=False)
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(_warp_affine(images, list(matrix)), expected)
