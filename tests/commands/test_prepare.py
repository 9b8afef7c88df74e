import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evolens.cli import main
from evolens.core.errors import EvolensError
from evolens.data.manifest import Manifest
from evolens.data.pipeline import load_dataset
from evolens.data.preparation import writer
from evolens.data.settings import DataSettings
from tests.data.layouts.trees import save_image
from tests.data.shots import draw_part, draw_repeat, write_parts
from tests.runs import draw_parts, read_splits


def run_prepare(source, target, *flags):
    return main(["prepare", str(source), str(target), *flags])


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def read_rows(directory):
    return Manifest.read(directory / "manifest.csv").rows


@pytest.fixture
def source(tmp_path):
    return write_parts(tmp_path / "原始", {"正常": 20, "划痕": 5})


@pytest.mark.parametrize("method", ["--top_up=safe", "--top_up=crop"])
def test_rename_split_and_top_up_without_opencv(source, tmp_path, monkeypatch, method):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    source_files, target = read_files(source), tmp_path / "out"
    assert (
        run_prepare(source, target, method) == run_prepare(source, tmp_path / "twice", method) == 0
    )
    assert read_files(source) == source_files
    assert read_files(target) == read_files(tmp_path / "twice")
    prepared_rows = read_rows(target)
    assert Counter((row.label, row.split, bool(row.top_up)) for row in prepared_rows) == {
        ("正常", "train", False): 16,
        ("正常", "test", False): 4,
        ("划痕", "train", False): 4,
        ("划痕", "train", True): 4,
        ("划痕", "test", False): 1,
    }
    assert len({(row.source, row.group, row.split) for row in prepared_rows}) == 25
    for row in prepared_rows:
        assert row.path.isascii()
        assert ((target / row.path).read_bytes() == source_files[Path(row.source)]) == (
            not row.top_up
        )

    dataset = load_dataset(DataSettings(root=str(target)))
    assert dataset.card.classes == ("划痕", "正常")
    assert len({(row.source, row.split) for row in dataset.manifest.rows}) == 25
    assert not any("_aug" in path for path in dataset.splits["val"].paths)


@pytest.mark.parametrize("method", ["safe", "crop"])
def test_only_the_classic_top_up_crops(tmp_path, method):
    source = write_parts(tmp_path / "in", {"good": 12})
    scene = np.full((200, 300), 77, np.uint8)
    for border in scene[2:6], scene[-6:-2], scene[:, 2:6], scene[:, -6:-2]:
        border[:] = 255
    save_image(source / "long/part.png", scene)
    assert run_prepare(source, tmp_path / "out", "--top_up", method, "--ratio", "1") == 0
    copies = [np.asarray(Image.open(path)) for path in (tmp_path / "out").rglob("*_aug*")]
    assert len(copies) == 9
    assert all(copy[100, 150] == 77 for copy in copies)
    lines = [line for copy in copies for line in (copy[100], copy[:, 150])]
    is_uncropped = all(
        min((half > 200).sum() for half in np.array_split(line, 2)) >= 3 for line in lines
    )
    assert is_uncropped == (method == "safe")


def test_merging_keeps_old_files_and_splits(source, tmp_path):
    target = tmp_path / "out"
    assert run_prepare(source, target, "--ratio", "0") == 0
    old_rows, files = read_rows(target), read_files(target)
    test_row = next(row for row in old_rows if row.split == "test" and row.label == "正常")
    second_source = write_parts(tmp_path / "more", {"zhengchang": 9, "dent": 5}, start=100)
    save_image(
        second_source / "zhengchang/repeat.png",
        draw_repeat(draw_part(int(Path(test_row.source).stem))),
    )
    save_image(second_source / "zhengchang/known.bmp", draw_part(0))
    for _ in range(2):
        assert run_prepare(second_source, target, "--ratio", "0") == 0
        merged = read_rows(target)
        assert len(merged) == 40
    assert set(old_rows) <= set(merged)
    del files[Path("manifest.csv")]
    assert files.items() <= read_files(target).items()
    repeat = next(row for row in merged if "repeat" in row.source)
    assert (repeat.label, repeat.group, repeat.split) == ("正常", test_row.group, "test")
    assert sum(row.split == "test" for row in merged) == 8


def test_a_leaky_split_is_split_afresh(tmp_path):
    source = write_parts(tmp_path / "in", {"train/ok": 10, "train/bad": 10})
    for seed in range(20):
        save_image(
            source / "test" / ("ok" if seed < 10 else "bad") / f"{seed:03d}.png",
            draw_repeat(draw_part(seed)),
        )
    assert run_prepare(source, tmp_path / "out") == 0
    assert len({(Path(row.source).stem, row.split) for row in read_rows(tmp_path / "out")}) == 20


def test_an_interrupted_run_is_refused_until_finished(source, tmp_path, monkeypatch):
    target, original_replace = tmp_path / "out", Path.replace

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writer.shutil, "copyfile", interrupt)
        assert run_prepare(source, target, "--ratio", "0") == 130
    assert list(target.iterdir()) == []

    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "replace",
            lambda path, new_path: (interrupt if "00009" in path.name else original_replace)(
                path, new_path
            ),
        )
        assert run_prepare(source, target, "--ratio", "0") == 130
    with pytest.raises(EvolensError, match="is incomplete"):
        load_dataset(DataSettings(root=str(target)))
    assert run_prepare(source, target, "--ratio", "0") == 0
    assert run_prepare(source, tmp_path / "unbroken", "--ratio", "0") == 0
    assert read_files(target) == read_files(tmp_path / "unbroken")


def test_nested_and_foreign_directories_are_refused(source, tmp_path):
    other = write_parts(tmp_path / "other", {"a": 1})
    for target in source, source / "out", tmp_path, other:
        assert run_prepare(source, target) == 2
    assert run_prepare(source, tmp_path / "out", "--ratio", "3") == 2


def test_frames_that_differ_by_a_pinhole_are_not_copies(tmp_path):
    frame = np.kron(draw_part(7, 50), np.ones((60, 60), np.uint8))
    first_source = write_parts(tmp_path / "first", {"good": 4, "pinhole": 4}, start=10)
    save_image(first_source / "good/frame.bmp", frame)
    assert run_prepare(first_source, tmp_path / "out", "--ratio", "0") == 0
    save_image(tmp_path / "second/good/copy.tif", frame)
    frame[1500, 1500] -= 60
    save_image(tmp_path / "second/pinhole/frame.bmp", frame)
    assert run_prepare(tmp_path / "second", tmp_path / "out", "--ratio", "0") == 0
    sources = {row.source for row in read_rows(tmp_path / "out")}
    assert "pinhole/frame.bmp" in sources
    assert "good/copy.tif" not in sources


def test_columns_apply_to_the_source_only(tmp_path):
    source = write_parts(tmp_path / "in", {"images": 10})
    lines = ["file,defect", *(f"{seed:03d},{'良品' if seed % 2 else 'test'}" for seed in range(10))]
    (source / "line.csv").write_text("\n".join(lines), encoding="utf-8")
    assert run_prepare(source, tmp_path / "out", "--data.columns", "{label: defect}") == 0
    settings = DataSettings(root=str(tmp_path / "out"), columns={"label": "defect"})
    dataset = load_dataset(settings)
    assert (len(dataset.manifest.rows), dataset.card.normal) == (10, "良品")


def test_an_earlier_run_keeps_its_splits(finished_run, parts, tmp_path):
    source = shutil.copytree(parts, tmp_path / "moved")
    draw_parts(source, ["good", "dent"], count=15, seed=3, prefix="new")
    assert run_prepare(source, tmp_path / "out", "--earlier", str(finished_run), "--seed=9") == 0
    splits = {row.source: row.split for row in read_rows(tmp_path / "out") if not row.top_up}
    assert read_splits(finished_run).items() < splits.items()
    dent_splits = {split for path, split in splits.items() if path.startswith("dent/")}
    assert dent_splits == {"train", "val", "test"}
