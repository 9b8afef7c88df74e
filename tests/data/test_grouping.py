"""Thumbnail matching, name links and the merging of groups."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics.cluster import pair_confusion_matrix

from evolens.data.grouping import neighbors
from evolens.data.grouping.links import label_components, link_copy_names
from evolens.data.grouping.merging import merge_groups
from evolens.data.grouping.near_duplicates import find_matches
from evolens.data.grouping.poses import reorient
from evolens.data.layouts.idx import read_idx
from evolens.data.manifest import SPLITS, Row
from evolens.data.sources import MNIST
from evolens.data.synthetic.scene import draw_frame
from evolens.data.tab_classes import TAB_CLASSES
from tests.data.shots import draw_part, draw_repeat


def find_groups(images, side=128):
    thumbnails = [
        np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))
        for image in images
    ]
    matches, _ = find_matches(thumbnails, [image.shape[1] / image.shape[0] for image in images])
    return label_components(len(images), (match[:2] for match in matches))


@pytest.mark.parametrize("flicker", [0, 1])
def test_repeat_shots_of_tabs(flicker):
    rng, labels = np.random.default_rng(0), list(TAB_CLASSES) * 3
    shots = []
    for index in range(54):
        frame = draw_frame(labels[index // 2], (index // 2,), index % 2, 256)
        shot = np.asarray(Image.fromarray(frame).reduce(2))
        # A dark background that lies between two grey levels rounds to either at random.
        shots.append(shot + (shot < 30) * rng.integers(0, flicker + 1, shot.shape, np.uint8))
    (_, false), (missed, true) = pair_confusion_matrix(np.arange(54) // 2, find_groups(shots))
    assert true / (true + false) >= 0.9
    assert true / (true + missed) >= 0.9


def test_a_textured_fixture_does_not_join_different_parts():
    shots = []
    for seed in range(20):
        scene = draw_part(999, 128)
        scene[40:88, 32:96] = draw_part(seed, 128)[:48, :64]
        shots += [scene, draw_repeat(scene)]
    assert find_groups(shots) == [index // 2 for index in range(40)]


def test_many_crops_of_one_part_are_one_group():
    rng, source = np.random.default_rng(0), draw_part(0, 160)
    margins = rng.integers(1, 14, (45, 4))
    crops = [source[top:-bottom, left:-right] for top, bottom, left, right in margins]
    others = [draw_part(seed, 160) for seed in range(1, 61)]
    order = rng.permutation(105)
    groups = np.array(find_groups([(crops + others)[index] for index in order]))
    assert len(set(groups[order < 45])) == 1
    assert len(set(groups)) == 61


def test_each_flip_and_right_angle_is_matched():
    originals = [draw_part(seed, 128) for seed in range(28)]
    copies = [draw_repeat(reorient(image, 1 + index % 7)) for index, image in enumerate(originals)]
    assert find_groups(originals + copies) == [*range(28)] * 2


@pytest.mark.parametrize(("width", "height"), [(128, 128), (176, 112)])
def test_a_rotation_by_any_angle_is_matched(width, height):
    box = (128 - width // 2, 128 - height // 2, 128 + width // 2, 128 + height // 2)
    angles = [2, -3, 5, -8, 15, 30, -60, 100, 175, -140]
    shots = [
        np.asarray(Image.fromarray(draw_part(seed, 256)).rotate(angle, Image.BICUBIC).crop(box))
        for seed, degrees in enumerate(angles)
        for angle in (0, degrees)
    ]
    groups = find_groups(shots)
    matched = [groups[index] == groups[index + 1] for index in range(0, 20, 2)]
    # A frame that is not square shows other regions of the part after a large rotation.
    assert all(matched if width == height else matched[:5])
    assert len(set(groups[::2])) == 10


def test_digits_stay_apart_but_their_dimmed_copies_do_not():
    digits = list(read_idx(MNIST).parts["test"][:400, ..., 0])
    groups = find_groups(digits + [digit // 2 + 9 for digit in digits[:20]], 32)
    assert groups[400:] == groups[:20]
    assert len(set(groups)) >= 396


def test_names_link_copies_only_to_an_existing_original():
    names = ["a", "a_aug_3", "a - Copy (2)", "a_rotor", "2024_Aug_1", "2024_Aug_2"]
    names += [f"b_jpg.rf.{digit * 32}" for digit in "01"]
    rows = [Row(f"ok/{name}.png", "ok") for name in names]
    assert label_components(8, link_copy_names(rows)) == [0, 0, 0, 1, 2, 3, 4, 4]


def test_a_chain_through_a_class_is_cut_at_its_weakest_links():
    strong = [(index, index + 1) for index in range(0, 20, 2)]
    weak = [(index, index + 1) for index in range(1, 19, 2)]
    groups = merge_groups(range(20), strong + weak, ["ok"] * 20, [frozenset(SPLITS)] * 20, 3)
    assert groups == [index // 4 for index in range(20)]


def test_rows_without_a_common_split_are_not_merged():
    allowed = [frozenset(["train"]), frozenset(SPLITS), frozenset(["test"])]
    assert merge_groups(range(3), [(1, 2), (0, 1)], [None] * 3, allowed, 3) == [0, 1, 1]


def test_neighbors_are_found_beyond_one_leaf(monkeypatch):
    monkeypatch.setattr(neighbors, "_LEAF_SIZE", 128)
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(500, 32)), 2, 0) + rng.normal(0, 0.3, (1000, 32))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    found = neighbors.find_nearest_neighbors(points, 5)
    assert np.mean(found[:, 0] == np.arange(1000) ^ 1) > 0.98
    assert all(len({index, *row}) == 6 for index, row in enumerate(found.tolist()))
