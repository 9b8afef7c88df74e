"""No part is in two splits, and no image leaves training without evidence."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from evolens.data.manifest import SPLITS
from evolens.data.pipeline import audit_images, count_images, load_dataset, load_stored_dataset
from evolens.data.scanning import open_images
from evolens.data.settings import DataSettings
from tests.data.shots import draw_part, draw_repeat, write_image, write_parts

LABELS = ("good", "bad")


def run_audit(root, **options):
    settings = DataSettings(root=str(root), **options)
    with open_images(root, settings, needs_frame=lambda _: False) as images:
        return audit_images(images, settings)


def get_items(audit, kind):
    return [item for finding in audit.findings if finding.kind == kind for item in finding.items]


def find_leaked_parts(audit):
    """Files are named `<part>_<shot>.png`, which grouping does not read."""
    splits = defaultdict(set)
    for row in audit.manifest.rows:
        splits[Path(row.path).stem.partition("_")[0]].add(row.split)
    return [name for name, part_splits in splits.items() if len(part_splits) > 1]


def assert_all_classes_in_all_splits(audit):
    class_counts = count_images(audit.manifest.rows)
    assert all(count for counts in class_counts.values() for count in counts.values())


def add_noise(pixels, rng):
    noisy = pixels * rng.uniform(0.95, 1.05) + rng.normal(0, 2, pixels.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def write_repeat_shots(root, part_count, shot_count, max_degrees, side):
    rng = np.random.default_rng(0)
    for index in range(part_count):
        texture = Image.fromarray(rng.integers(110, 170, (side // 3,) * 2, np.uint8))
        plate = texture.resize((side, side), Image.Resampling.BICUBIC)
        for shot in range(shot_count):
            angle = rng.uniform(-max_degrees, max_degrees)
            pixels = np.asarray(plate.rotate(angle, Image.Resampling.BILINEAR, fillcolor=140))
            pixels = np.roll(pixels, rng.integers(-2, 3, 2), (0, 1))
            write_image(root / LABELS[index % 2] / f"{index}_{shot}.png", add_noise(pixels, rng))


def write_identical_designs(root, labels):
    """Write different smooth parts of 4 designs under a fixed camera; a third are in test/."""
    for index, label in enumerate(labels):
        rng, design_rng = np.random.default_rng(100 + index), np.random.default_rng(index % 4)
        plate = Image.new("L", (200, 134), 140)
        canvas = ImageDraw.Draw(plate)
        for x, y in design_rng.uniform((7, 7), (180, 120), (14, 2)):
            canvas.rectangle((x, y, x + 15, y + 4), fill=60)
        if label != "good":
            canvas.line(rng.uniform(15, 120, 4).tolist(), fill=110, width=2)
        frame = Image.new("L", (340, 340), 18)
        frame.paste(plate, tuple(rng.integers((50, 90), (85, 120)).tolist()))
        pixels = add_noise(np.asarray(frame.filter(ImageFilter.GaussianBlur(1))), rng)
        write_image(root / ("train" if index % 3 else "test") / label / f"{index}.png", pixels)


def write_oversampled(root, part_count, copy_count, side=64):
    """Add cropped, flipped and noisy copies of each part, and then split by image."""
    rng = np.random.default_rng(0)
    for index in range(part_count):
        for shot in range(1 + copy_count):
            top, bottom, left, right = rng.integers(1, side // 16, 4)
            pixels = draw_part(index, side)[top:-bottom, left:-right][:, :: rng.choice((1, -1))]
            split = "test" if rng.random() < 0.25 else "train"
            write_image(
                root / split / LABELS[index % 2] / f"{index}_{shot}.png", add_noise(pixels, rng)
            )


@pytest.mark.parametrize(
    ("part_count", "shot_count", "max_degrees", "side"),
    [(8, 70, 0, 64), (24, 6, 5, 128)],
    ids=["many_shots", "rotated_shots"],
)
def test_no_part_is_in_two_carved_splits(tmp_path, part_count, shot_count, max_degrees, side):
    write_repeat_shots(tmp_path, part_count, shot_count, max_degrees, side)
    for seed in range(5):
        audit = run_audit(tmp_path, split_seed=seed)
        assert len({row.group for row in audit.manifest.rows}) == part_count
        assert len(audit.manifest.rows) == part_count * shot_count
        assert find_leaked_parts(audit) == get_items(audit, "doubtful") == []
        assert_all_classes_in_all_splits(audit)


@pytest.mark.parametrize("faulty_count", [36, 5])
def test_parts_of_an_identical_design_all_train(tmp_path, faulty_count):
    write_identical_designs(tmp_path, ["bad"] * faulty_count + ["good"] * (72 - faulty_count))
    for seed in range(3):
        audit = run_audit(tmp_path, split_seed=seed)
        assert len(audit.manifest.rows) == 72
        assert not any(finding.fatal for finding in audit.findings)


def test_a_camera_fault_common_to_a_class_is_not_a_part(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(60):
        scene = draw_part(990 + index % 2, 128)  # the fixture, and the dirt of each class
        scene[48:80, 32:96] = 110 + (draw_part(index, 128)[:32, :64].astype(int) - 110) // 8
        split = "train" if index % 3 else "test"
        write_image(tmp_path / split / LABELS[index % 2] / f"{index}.png", add_noise(scene, rng))
    audit = run_audit(tmp_path)
    assert len(audit.manifest.rows) == 60
    assert_all_classes_in_all_splits(audit)


def test_a_set_that_was_oversampled_and_then_split_loses_its_twins(tmp_path):
    write_oversampled(tmp_path, part_count=24, copy_count=3, side=128)
    audit = run_audit(tmp_path)
    assert find_leaked_parts(audit) == []
    (finding,) = (finding for finding in audit.findings if finding.kind == "twins")
    assert "evolens prepare" in finding.advice
    assert not finding.fatal
    test_count = sum(row.split == "test" for row in audit.manifest.rows)
    assert test_count == len(list(tmp_path.glob("test/*/*")))


@pytest.mark.parametrize("seed", range(8))
def test_removing_images_never_gets_a_set_refused_for_leaks(tmp_path, seed):
    rng = random.Random(seed)
    write_oversampled(tmp_path, part_count=10, copy_count=3)
    for file in rng.sample(sorted(tmp_path.glob("train/*/*")), 4):  # and some exact copies
        copy = tmp_path / "test" / file.parent.name / f"{file.stem}x.png"
        copy.write_bytes(file.read_bytes())
    while True:
        assert not any(finding.fatal for finding in run_audit(tmp_path).findings)
        # Two training images of each class remain: fewer are too few with or without leaks.
        training = [sorted(tmp_path.glob(f"train/{label}/*")) for label in LABELS]
        removable = [file for files in training for file in rng.sample(files, len(files) - 2)]
        removable += sorted(tmp_path.glob("test/*/*"))[1:]
        if not removable:
            break
        for file in rng.sample(removable, 1 + len(removable) // 3):
            file.unlink()


def test_a_test_split_that_copies_the_training_split_is_carved_again(tmp_path):
    write_parts(tmp_path, {"train/good": 2, "train/bad": 2})
    write_parts(tmp_path, {"test/good": 2, "test/bad": 2})
    audit = run_audit(tmp_path)
    assert find_leaked_parts(audit) == []
    assert all(row.path.startswith("train/") for row in audit.manifest.rows)
    assert len(get_items(audit, "twins")) == 4


def test_a_validation_split_that_copies_the_test_split_is_carved_again(tmp_path):
    write_parts(tmp_path, {"test/good": 2, "test/bad": 2, "train/good": 5, "train/bad": 5})
    audit = run_audit(write_parts(tmp_path, {"val/good": 2, "val/bad": 2}))
    assert find_leaked_parts(audit) == []
    assert_all_classes_in_all_splits(audit)


def test_explicit_groups_and_pixel_links_do_not_chain_through_a_class(tmp_path):
    lines = ["path,label,group"]
    for lot in range(10):
        write_image(tmp_path / f"{lot}_0.png", draw_part(lot))
        write_image(tmp_path / f"{lot}_1.png", draw_repeat(draw_part(lot)))
        write_image(tmp_path / f"{100 + lot}.png", draw_part(100 + lot))
        lines += [f"{lot}_0.png,good,lot{lot}", f"{lot}_1.png,good,lot{(lot + 1) % 10}"]
        lines += [f"{100 + lot}.png,bad,"]
    (manifest := tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    for seed in range(3):
        audit = run_audit(manifest, split_seed=seed)
        assert_all_classes_in_all_splits(audit)
        rows = {row.path: row for row in audit.manifest.rows}
        for lot in range(10):
            assert rows[f"{lot}_1.png"].split == rows[f"{(lot + 1) % 10}_0.png"].split
            shots = sorted((rows[f"{lot}_{shot}.png"] for shot in (0, 1)), key=get_split_rank)
            assert bool(shots[1].doubtful) == (shots[0].split != shots[1].split)


def get_split_rank(row):
    return SPLITS.index(row.split)


def test_classes_of_identical_parts_reach_every_split_as_doubtful(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        noisy = draw_part(index % 2) + rng.integers(0, 3, (64, 64), np.uint8)
        write_image(tmp_path / LABELS[index % 2] / f"{index}.png", noisy)
    audit = run_audit(tmp_path)
    assert_all_classes_in_all_splits(audit)
    assert get_items(audit, "alike") == ["bad", "good"]
    assert all(bool(row.doubtful) == (row.split != "train") for row in audit.manifest.rows)


def test_a_match_with_another_label_is_doubtful_and_stored(tmp_path):
    root = write_parts(
        tmp_path / "data", {"test/good": 3, "test/bad": 3, "train/good": 6, "train/bad": 6}
    )
    write_image(root / "train/bad/relabelled.png", draw_repeat(draw_part(0)))
    settings = DataSettings(root=str(root))
    dataset = load_dataset(settings)
    assert len(dataset.manifest.rows) == 19
    dataset.manifest.write(tmp_path / "manifest.csv")
    for source in dataset, load_stored_dataset(tmp_path / "manifest.csv", settings):
        frames = source.splits["test"]
        assert [Path(path).name for path in np.array(frames.paths)[frames.doubtful]] == ["000.png"]


@pytest.mark.parametrize(
    ("grouping", "expected"),
    [("auto", ["copy", "lot", "repeat"]), ("copies", ["copy", "lot"]), ("off", ["lot"])],
)
def test_grouping_sets_what_is_inferred_from_pixels(tmp_path, grouping, expected):
    write_parts(tmp_path, {"test/good": 3, "test/bad": 3, "train/good": 6, "train/bad": 6})
    write_image(tmp_path / "train/good/copy.png", draw_part(0))
    write_image(tmp_path / "train/good/repeat.png", draw_repeat(draw_part(1)))
    write_image(tmp_path / "train/good/lot.png", draw_part(100))
    write_image(tmp_path / "test/good/lot.png", draw_part(101))
    audit = run_audit(tmp_path, grouping=grouping, group_by="lot")
    assert [Path(path).stem for path in get_items(audit, "twins")] == expected
