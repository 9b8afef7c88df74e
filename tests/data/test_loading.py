import gzip
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from evolens.core.decoding import read_frame
from evolens.core.errors import EvolensError, UsageError
from evolens.data import cache
from evolens.data.held_out import load_held_out
from evolens.data.pipeline import load_dataset
from evolens.data.run_split import load_run_split
from evolens.data.settings import DataSettings
from evolens.data.sources import describe_origin
from tests.data.shots import draw_part, draw_repeat, write_image, write_parts


def load_root(root, **settings):
    return load_dataset(DataSettings(root=str(root), **settings))


def get_splits(dataset):
    return {Path(row.path).stem: row.split for row in dataset.manifest.rows}


@pytest.fixture
def class_root(tmp_path):
    return write_parts(tmp_path / "class_root", {"good": 20, "scratch": 10})


def write_in_varied_format(stem, pixels, index):
    """Save in one of ten formats, and return whether it is lossless."""
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[274] = 6
    deep = imagecodecs.png_encode(np.dstack([pixels] * 3).astype(np.uint16) * 257)
    writers = [
        lambda: image.save(f"{stem}.BMP"),
        lambda: image.convert("RGB").save(f"{stem}.PNG"),
        lambda: image.convert("P").save(f"{stem}.png"),
        lambda: image.convert("RGBA").save(f"{stem}.webp", lossless=True),
        lambda: image.convert("RGB").convert("CMYK").save(f"{stem}.tif"),
        lambda: image.rotate(90).save(f"{stem}.png", exif=exif),
        lambda: Path(f"{stem}.png").write_bytes(deep),
        lambda: Path(f"{stem}.png").symlink_to(
            write_image(stem.parents[4] / f"{index}.png", pixels)
        ),
        lambda: image.save(f"{stem}.JPG", quality=95),
        lambda: image.resize((96, 80)).save(f"{stem}.tiff"),
    ]
    writers[index % 10]()
    return index % 10 < 8


def test_mixed_formats_and_names_load_like_a_uniform_directory(tmp_path, capsys):
    counts = {
        "train/正常": 20,
        "train/zangwu": 10,
        "train/guoan": 10,
        "test/正常": 5,
        "test/zangwu": 5,
    }
    clean, messy = write_parts(tmp_path / "clean", counts), tmp_path / "相机 数据"
    lossless = set()
    for file in clean.rglob("*.png"):
        split, label = file.parts[-3:-1]
        label = {"testzangwu": "ZangWu"}.get(split + label, label)
        stem = messy / split.title() / label / "第 1 批" / file.stem
        stem.parent.mkdir(parents=True, exist_ok=True)
        if write_in_varied_format(stem, np.asarray(Image.open(file)), int(file.stem)):
            lossless.add(file.stem)
    for name in ".ipynb_checkpoints/a.png", "guoan/._a.png", "__MACOSX/guoan/a.png":
        write_image(messy / "Train" / name, draw_part(900))
    for name in ".DS_Store", "guoan/Thumbs.db", "guoan/030.txt", "guoan/empty.png":
        (messy / "Train" / name).touch()
    cut = write_image(messy / "Train/guoan/cut.png", draw_part(901))
    cut.write_bytes(cut.read_bytes()[:900])
    write_image(messy / "Test/stranger/a.png", draw_part(902))
    for path in messy.rglob("*"):
        path.chmod(0o555)

    expected = load_root(clean, size=32)
    capsys.readouterr()
    other = load_root(messy, size=32)
    captured = capsys.readouterr().err
    assert all(name in captured for name in ("empty.png", "cut.png", "stranger"))
    assert expected.card.classes == other.card.classes == ("guoan", "zangwu", "正常")
    assert (other.card.normal, other.card.names[0]) == ("正常", "过暗 too dark")
    assert expected.card.preprocessing == other.card.preprocessing
    assert get_splits(expected) == get_splits(other)
    for split, frames in expected.splits.items():
        twin = other.splits[split]
        assert np.array_equal(frames.labels, twin.labels)
        for path, pixels, same in zip(frames.paths, frames.pixels, twin.pixels, strict=True):
            allowed = 0 if Path(path).stem in lossless else 3
            assert np.abs(pixels.astype(int) - same).mean() <= allowed


def test_class_directories_are_split_by_seed(class_root):
    dataset = load_root(class_root)
    counts = {name: np.bincount(frames.labels).tolist() for name, frames in dataset.splits.items()}
    assert counts == {"train": [13, 6], "val": [3, 2], "test": [4, 2]}
    assert dataset.splits["train"].pixels.shape[1:] == (64, 64, 1)
    assert (
        load_root(class_root).fingerprint
        == dataset.fingerprint
        != load_root(class_root, split_seed=1).fingerprint
    )


@pytest.mark.parametrize("channels", [None, 1])
def test_frames_equal_those_of_the_runtime_decoder(class_root, monkeypatch, channels):
    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)
    for seed in range(100, 104):
        write_image(
            class_root / f"good/{seed}.png",
            np.dstack([draw_part(seed), draw_part(seed) // 2, draw_part(seed + 9)]),
        )
    dataset = load_root(class_root, size=(20, 30), roi=(2, 4, 60, 50), channels=channels)
    assert dataset.card.preprocessing.channels == (channels or 3)
    for frames in dataset.splits.values():
        assert isinstance(frames.pixels, np.memmap)
        for path, pixels in zip(frames.paths, frames.pixels, strict=True):
            assert np.array_equal(pixels, read_frame(path, dataset.card.preprocessing))


def test_letterbox_keeps_the_shape_of_the_region(class_root, tmp_path):
    settings = DataSettings(root=str(class_root), size=16, roi=(0, 0, 16, 8))
    assert (
        load_dataset(settings).splits["test"].pixels.min() > 0
    )  # and it is now in the cache, stretched
    dataset = load_dataset(replace(settings, letterbox=True))
    dataset.manifest.write(tmp_path / "manifest.csv")
    stored = load_run_split(tmp_path / "manifest.csv", settings, dataset.card, "test")
    for frames in dataset.splits["test"], stored, load_held_out(class_root, dataset.card):
        expected = np.pad(draw_part(int(Path(frames.paths[0]).stem))[:8, :16], ((4, 4), (0, 0)))
        assert np.array_equal(frames.pixels[0, ..., 0], expected)


def test_only_changed_files_are_decoded_again(class_root, monkeypatch):
    file = write_image(class_root / "good/raw.bmp", draw_part(500))
    before, status = load_root(class_root), file.stat()
    decoded, decode = [], cache.decode_image
    monkeypatch.setattr(
        cache, "decode_image", lambda *args: decoded.append(args[0]) or decode(*args)
    )
    assert load_root(class_root).fingerprint == before.fingerprint
    assert decoded == []

    write_image(file, draw_part(501))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    frames = load_root(class_root).splits[get_splits(before)["raw"]]
    assert decoded == [str(file)]
    assert np.array_equal(frames.pixels[frames.paths.index(str(file)), ..., 0], draw_part(501))


def test_processes_share_one_cache(class_root):
    script = (
        "import sys; from evolens.data import cache, pipeline, settings\n"
        "calls, decode = [], cache.decode_image\n"
        "cache.decode_image = lambda *args: calls.append(1) or decode(*args)\n"
        "dataset = pipeline.load_dataset(settings.DataSettings(root=sys.argv[1]))\n"
        "print(len(calls), dataset.fingerprint, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, str(class_root)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    captured = sorted(process.communicate()[0].split() for process in processes)
    fingerprint = load_root(class_root).fingerprint
    assert captured == [["0", fingerprint, "False"], ["30", fingerprint, "False"]]


def test_twelve_bit_data_needs_its_depth(tmp_path):
    for seed in range(12):
        write_image(
            tmp_path / ("good", "bad")[seed % 2] / f"{seed}.png",
            draw_part(seed).astype(np.uint16) * 16,
        )
    with pytest.raises(EvolensError, match="bit_depth 12"):
        load_root(tmp_path)
    dataset = load_root(tmp_path, bit_depth=12)
    train = dataset.splits["train"]
    assert dataset.card.preprocessing.bit_depth == 12
    assert np.array_equal(train.pixels[0, ..., 0], draw_part(int(Path(train.paths[0]).stem)))
    write_image(tmp_path / "good/dark.png", draw_part(50).astype(np.uint16))
    with pytest.raises(EvolensError, match="beyond the bit depth"):
        load_root(tmp_path, bit_depth=10)


def test_twins_of_test_images_leave_training(tmp_path, capsys):
    write_parts(tmp_path, {"test/ok": 5, "test/bad": 5, "train/ok": 10, "train/bad": 10})
    write_image(tmp_path / "train/ok/twin.png", draw_repeat(draw_part(0)))
    dataset = load_root(tmp_path)
    assert "twin" not in get_splits(dataset)
    assert len(dataset.splits["test"]) == 10
    assert "validation image: 1." in capsys.readouterr().err
    for seed in range(1, 8):
        write_image(
            tmp_path / f"train/{'ok' if seed < 5 else 'bad'}/twin{seed}.png",
            draw_repeat(draw_part(seed)),
        )
    assert not any(name.startswith("twin") for name in get_splits(load_root(tmp_path)))
    assert "evolens prepare" in capsys.readouterr().err


def test_a_given_validation_split_is_kept(tmp_path):
    counts = {f"{split}/{name}": 3 for split in ("VALID", "train", "test") for name in ("a", "b")}
    found = get_splits(load_root(write_parts(tmp_path, counts)))
    assert [found[f"{seed:03d}"] for seed in range(18)] == ["val"] * 6 + ["train"] * 6 + [
        "test"
    ] * 6


def test_an_augmented_train_directory_does_not_leak_into_validation(tmp_path):
    write_parts(tmp_path, {"train/ok": 8, "train/bad": 8, "test/ok": 2, "test/bad": 2})
    for seed in range(16):
        directory = tmp_path / "train" / ("ok" if seed < 8 else "bad")
        write_image(directory / f"x{seed:03d}.png", draw_part(seed)[3:-2, 4:])
        write_image(directory / f"y{seed:03d}.png", draw_part(seed)[:, ::-1])
        write_image(directory / f"{seed:03d}_aug1.png", draw_part(seed + 100))
    found = get_splits(load_root(tmp_path))
    for name in (f"{seed:03d}" for seed in range(16)):
        assert found[name] == found[f"x{name}"] == found[f"y{name}"] == found[f"{name}_aug1"]


def test_group_by(class_root):
    rows = load_root(class_root, group_by=r"(\d)\.png").manifest.rows
    assert len({(row.path[-5], row.group, row.split) for row in rows}) == 10
    with pytest.raises(UsageError, match="matches no path"):
        load_root(class_root, group_by="serial")


def test_an_earlier_manifest_keeps_its_splits_and_bridges_are_left_out(
    class_root, tmp_path, capsys
):
    first = load_root(class_root)
    first.manifest.write(tmp_path / "earlier.csv")
    root = write_parts(class_root.rename(tmp_path / "moved"), {"good": 10, "scratch": 5}, start=100)
    tested, trained = (Path(first.splits[split].paths[0]).stem for split in ("test", "train"))
    write_image(
        root / "good/repeat.png",
        draw_repeat(draw_part(int(Path(first.splits["val"].paths[0]).stem))),
    )
    write_image(root / f"good/{trained}_aug.png", draw_repeat(draw_part(int(tested))))
    second = load_root(root, earlier=str(tmp_path / "earlier.csv"), split_seed=5)
    assert get_splits(first).items() <= get_splits(second).items()
    assert get_splits(second)["repeat"] == "val"
    assert f"{trained}_aug" not in get_splits(second)
    assert f"{trained}_aug.png" in capsys.readouterr().err
    assert np.bincount(second.splits["test"].labels).tolist() == [6, 3]


def test_a_stored_run_survives_moves_but_not_losses(class_root, tmp_path):
    dataset = load_root(class_root, size=16)
    dataset.manifest.write(manifest := tmp_path / "run/manifest.csv")
    settings = DataSettings(root=str(class_root.rename(tmp_path / "moved")), split_seed=9)
    for split in "val", "test":
        frames = load_run_split(manifest, settings, dataset.card, split)
        for field in "pixels", "labels", "groups":
            assert np.array_equal(getattr(frames, field), getattr(dataset.splits[split], field))
    Path(frames.paths[0]).unlink()
    with pytest.raises(EvolensError, match=Path(frames.paths[0]).name):
        load_run_split(manifest, settings, dataset.card, "test")


def test_held_out_images_exclude_what_the_model_saw(class_root, tmp_path):
    dataset = load_root(class_root, size=16)
    seen = int(Path(dataset.splits["train"].paths[0]).stem)
    write_image(class_root / "good/repeat.png", draw_repeat(draw_part(seen)))
    assert load_held_out(class_root, dataset.card).paths == dataset.splits["test"].paths

    other = write_parts(tmp_path / "other", {"Scratch": 3, "dent": 2}, start=200)
    write_image(other / "Scratch/renamed.bmp", draw_part(seen))
    assert load_held_out(other, dataset.card).labels.tolist() == [1, 1, 1]
    with pytest.raises(UsageError, match=r"data\.root"):
        load_held_out(None, dataset.card)


def test_the_normal_class(tmp_path, capsys):
    write_parts(tmp_path, {"fine": 4, "dent": 4})
    assert load_root(tmp_path).card.normal is None
    assert "--data.normal" in capsys.readouterr().err
    assert load_root(tmp_path, normal="Fine").card.normal == "fine"
    with pytest.raises(UsageError, match="dent, fine"):
        load_root(tmp_path, normal="god")
    with pytest.raises(EvolensError, match="OK and good"):
        load_root(write_parts(tmp_path, {"good": 4, "OK": 4}, start=10))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({}, "does not exist"),
        ({"test": 3}, "no labelled images"),
        ({"dent": 5}, "two classes.*--data.normal dent"),
        ({"a": 1, "b": 1}, "too small"),
        ({"a": 3, "b": 3, "test/a": 1}, "move those into train"),
    ],
)
def test_directories_that_cannot_train(tmp_path, counts, cause):
    with pytest.raises(EvolensError, match=cause):
        load_root(write_parts(tmp_path / "data", counts))


@pytest.mark.parametrize(
    "invalid",
    [{"size": 0}, {"roi": [5, 0, 5, 9]}, {"bit_depth": 20}, {"group_by": "("}, {"val_fraction": 1}],
)
def test_invalid_settings_are_named(invalid):
    with pytest.raises(UsageError, match=next(iter(invalid))):
        DataSettings(**invalid)


def test_mnist_is_built_in():
    settings = DataSettings(builtin="mnist", val_fraction=0.1)
    dataset = load_dataset(settings)
    assert "MNIST" in describe_origin(settings) == dataset.card.origin
    assert dataset.is_idx
    assert dataset.fingerprint == "ffe6359446cd4a3a"  # stored runs resume on this split
    assert abs(len(dataset.splits["val"]) - 6000) <= 5
    assert len(dataset.splits["train"]) + len(dataset.splits["val"]) == 60000
    assert dataset.splits["test"].pixels.shape == (10000, 28, 28, 1)
    assert dataset.splits["test"].labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_idx_directories_gzipped_or_not(tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "idx"
    root.mkdir()
    for name, count in ("train", 60), ("t10k", 12):
        images = rng.integers(0, 256, (count, 6, 8), np.uint8)
        header = struct.pack(">4I", 0x803, *images.shape)
        (root / f"{name}-images.idx3-ubyte").write_bytes(header + images.tobytes())
        labels = struct.pack(">2I", 0x801, count) + bytes(n % 12 for n in range(count))
        (root / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    settings = DataSettings(root=str(root))
    dataset = load_dataset(settings)
    assert dataset.card.classes == tuple(map(str, range(12)))
    dataset.manifest.write(tmp_path / "manifest.csv")
    stored = load_run_split(tmp_path / "manifest.csv", settings, dataset.card, "test")
    for frames in dataset.splits["test"], stored, load_held_out(root, dataset.card):
        assert np.array_equal(frames.pixels[..., 0], images)
    assert load_dataset(replace(settings, size=4, channels=3)).splits["val"].pixels.shape[1:] == (
        4,
        4,
        3,
    )

    shutil.copy(root / "t10k-labels-idx1-ubyte.gz", root / "train-labels-idx1-ubyte.gz")
    with pytest.raises(EvolensError, match="one label an image"):
        load_dataset(settings)
    (root / "train-images.idx3-ubyte").write_bytes(header)
    with pytest.raises(EvolensError, match="truncated"):
        load_dataset(settings)


def test_built_in_tabs_are_drawn_once(monkeypatch, tmp_path):
    from evolens.data.synthetic import generator

    monkeypatch.setenv("EVOLENS_CACHE", str(tmp_path))
    draw, calls = generator.draw_dataset, []
    monkeypatch.setattr(generator, "draw_dataset", lambda to: calls.append(draw(to, 36, 32)))
    dataset = load_dataset(DataSettings())
    assert (len(dataset.card.classes), dataset.card.normal) == (9, "zhengchang")
    assert "synthetic" in dataset.card.origin
    assert load_held_out(None, dataset.card).paths == dataset.splits["test"].paths
    assert len(calls) == 1
