from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evolens.cli import main
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest
from evolens.data.synthetic import generator
from evolens.data.synthetic.generator import SHARES, draw_dataset
from evolens.data.synthetic.scene import FAULTS, Conditions, draw_frame


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_a_frame_has_its_own_fault_and_no_other():
    rng = np.random.default_rng(0)
    for label in list(SHARES) * 200:
        conditions = Conditions.sample(label, rng)
        active_faults = [
            fault
            for fault, (name, _, faulty) in FAULTS.items()
            if min(faulty) <= getattr(conditions, name) <= max(faulty)
        ]
        assert active_faults == ([] if label == "zhengchang" else [label])


def test_pixels_match_the_labels():
    def draw_frames(label):
        return np.stack([draw_frame(label, (index,), index % 2, 128) for index in range(8)])

    normal, dark, bright, out_of_view = map(
        draw_frames, ["zhengchang", "guoan", "guobao", "zuochao"]
    )
    peaks = [np.percentile(stack, 99, axis=(1, 2)) for stack in (dark, normal, bright)]
    assert peaks[0].max() < peaks[1].min()
    assert peaks[1].max() < peaks[2].min()
    assert normal[:, 55:73, 0].max() < 30 < out_of_view[:, 55:73, 0].mean(axis=1).min()
    assert np.median(normal) < 20


def test_the_seed_decides_every_byte_and_both_splits_hold_every_class(tmp_path):
    for name, seed in [("a", "0"), ("b", "0"), ("c", "1")]:
        args = ["synth", str(tmp_path / name), "--count", "24", "--size", "40", "--seed", seed]
        assert main(args) == 0
    first, same_seed, other_seed = (read_files(tmp_path / name) for name in "abc")
    assert first == same_seed
    assert not set(first.values()) & set(other_seed.values())
    images = [path for path in first if path.suffix == ".png"]
    assert len(images) == 24
    assert len({path.parent for path in images}) == 18
    assert Counter(path.parent.name for path in images).most_common(1)[0][0] == "zhengchang"
    with Image.open(tmp_path / "a" / images[0]) as image:
        assert (image.size, image.mode) == ((40, 40), "L")


def test_repeats_show_one_part_in_one_directory(tmp_path):
    draw_dataset(tmp_path, count=9, size=32, repeats=2)
    paths = list(tmp_path.rglob("*.png"))
    shots = Counter((path.parent, path.name.split("_")[0]) for path in paths)
    assert list(shots.values()) == [3] * 9
    assert len({path.read_bytes() for path in paths}) == 27


def test_nothing_is_overwritten(tmp_path, capsys):
    draw_dataset(tmp_path, count=3, size=16)
    next(tmp_path.rglob("*.png")).write_bytes(b"edited")
    before = read_files(tmp_path)
    draw_dataset(tmp_path, count=3, size=16)
    assert main(["synth", str(tmp_path), "--count", "4", "--size", "16"]) == 1
    assert "already holds other data" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_an_interrupted_run_leaves_nothing(tmp_path, monkeypatch):
    def draw_or_interrupt(label, *args):
        if label == "mohu":
            raise KeyboardInterrupt
        return draw_frame(label, *args)

    monkeypatch.setattr(generator, "draw_frame", draw_or_interrupt)
    assert main(["synth", str(tmp_path), "--count", "9", "--size", "16"]) == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--count=0", "--size=3", "--seed=-1", "--test_fraction=1"])
def test_invalid_settings_are_usage_errors(tmp_path, flag):
    assert main(["synth", str(tmp_path / "new"), flag]) == 2
    assert not (tmp_path / "new").exists()


def test_second_faults_change_only_the_frames_that_the_label_file_lists(tmp_path):
    draw_dataset(tmp_path / "one", count=30, size=32)
    draw_dataset(tmp_path / "two", count=30, size=32, second_faults=0.5)
    single, double = read_files(tmp_path / "one"), read_files(tmp_path / "two")
    rows = Manifest.read(tmp_path / "two" / generator.LABELS_NAME).rows
    assert len(rows) == 30 and 3 < sum(len(row.labels) == 2 for row in rows) < 20
    for row in rows:
        path = Path(row.path)
        assert path.parent.name in row.labels
        assert (single[path] != double[path]) == (len(row.labels) == 2)
        assert row.labels != ["guoan", "guobao"] and (
            not row.is_list or "zhengchang" not in row.label
        )
    assert not any(row.is_list for row in read_layout(tmp_path / "two")[0].rows)
