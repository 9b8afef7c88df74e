import numpy as np
import pytest

from evolens.core.errors import EvolensError
from evolens.data.layouts.reader import read_layout
from tests.data.layouts.trees import (
    draw_mask,
    draw_texture,
    save_image,
    summarize_layout,
    write_images,
)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{label}/Imgs/{index}.jpg", "{label}/Imgs/{index}.png"),
        ("{label}/{index}.bmp", "{label}/{index}.png"),
        ("{label}/{index}.png", "{label}/{index}_mask.png"),
        ("{label}/{index}.png", "{label}/{index}_GT.png"),
        ("{label}/{index}.jpg", "{label}/{index}_label.bmp"),
        ("{label}/img_{index}.png", "{label}/mask_{index}.png"),
        ("{label}/images/{index}.png", "{label}/masks/{index}.png"),
        ("{label}/{index}.png", "ground_truth/{label}/other{index}_mask.png"),
        ("images/{label}/{index}.jpg", "masks/{label}/{index}.png"),
        ("{label}/{index}.png", "{label}_mask/{index}.png"),
        ("{label}/{index}.png", "SegmentationClass/{label}{index}/{index}.png"),
    ],
)
def test_masks_are_neither_samples_nor_classes(tmp_path, image_pattern, mask_pattern):
    mask_paths = []
    for label in ("good", "scratch"):
        for index in range(3):
            key = {"label": label, "index": index}
            save_image(tmp_path / image_pattern.format(**key), draw_texture(key))
            mask_paths.append(mask_pattern.format(**key))
            save_image(tmp_path / mask_paths[-1], draw_mask(key) * (label != "good"))
    counts = {"/good": 3, "/scratch": 3}
    assert summarize_layout(tmp_path) == (counts, {"masks": sorted(mask_paths)})


@pytest.mark.parametrize(
    ("label", "name", "draw", "draw_other"),
    [
        ("mask", "{}.png", draw_texture, draw_texture),
        ("masks", "{}.png", draw_texture, draw_texture),
        ("ground_truth", "{}.png", draw_texture, draw_texture),
        ("solder_mask", "{}.png", draw_mask, draw_mask),
        ("missing_label", "a{}.png", draw_mask, draw_texture),
        ("labels", "a{}.png", draw_mask, draw_mask),
        ("blank", "{}.png", lambda _: np.zeros((32, 32), np.uint8), draw_texture),
        ("torn", "{}_label.png", draw_mask, draw_texture),
    ],
)
def test_real_classes_are_not_taken_for_masks(tmp_path, label, name, draw, draw_other):
    write_images(tmp_path, [label], 3, name, draw)
    write_images(tmp_path, ["other"], 3, draw=draw_other)
    assert summarize_layout(tmp_path) == ({f"/{label}": 3, "/other": 3}, {})


@pytest.mark.parametrize("name", ["{}.png", "{}_label.jpg"])
def test_photos_with_the_name_of_a_mask_are_kept(tmp_path, name):
    write_images(tmp_path, ["good", "scratch"], 3, "{}.jpg")
    write_images(tmp_path, ["good"], 3, name)
    assert summarize_layout(tmp_path) == ({"/good": 6, "/scratch": 3}, {})


@pytest.mark.parametrize(
    ("directories", "splits"),
    [(["train", "test"], ["train", "test"]), (["kos01", "kos02"], [""])],
)
def test_masks_give_the_labels_where_nothing_else_does(tmp_path, directories, splits):
    write_images(tmp_path, directories, 4)
    for directory in directories:
        for index in range(4):
            save_image(tmp_path / directory / f"{index}_GT.png", draw_mask(index) * (index == 3))
    manifest, findings = read_layout(tmp_path)
    assert {(row.path[-5], row.label) for row in manifest.rows} == {
        *((index, "good") for index in "012"),
        ("3", "faulty"),
    }
    assert {row.split for row in manifest.rows} == set(splits)
    assert [finding.kind for finding in findings] == ["masks", "mask_labels"]


def test_a_segmentation_set_without_classes_is_refused(tmp_path):
    write_images(tmp_path, ["images"], 3)
    write_images(tmp_path, ["masks"], 3, draw=draw_mask)
    with pytest.raises(EvolensError, match="no labelled images"):
        read_layout(tmp_path)
