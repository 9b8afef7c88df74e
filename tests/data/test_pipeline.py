"""The splitter argument, stored manifests, and failures of the cache."""

import errno
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from evolens.core.errors import EvolensError
from evolens.data import cache
from evolens.data.manifest import Row
from evolens.data.pipeline import count_images, load_dataset, load_stored_dataset
from evolens.data.settings import DataSettings
from tests.data.shots import draw_part, write_image, write_parts


@pytest.fixture
def settings(tmp_path):
    return DataSettings(root=str(write_parts(tmp_path / "data", {"good": 6, "bad": 6})))


def test_the_splitter_is_an_argument(settings):
    def split_in_turn(labels, groups, pinned, fractions, seed):
        return {group: list(fractions)[group % 3] for group in groups}

    rows = load_dataset(settings, split_in_turn).manifest.rows
    assert [row.split for row in rows] == ["train", "val", "test"] * 4


def test_a_stored_manifest_gives_the_fingerprint_of_its_run(settings, tmp_path):
    original = load_dataset(settings)
    original.manifest.write(manifest := tmp_path / "manifest.csv")
    root = Path(settings.root).rename(tmp_path / "moved")
    moved = DataSettings(root=str(write_parts(root, {"good": 3}, start=50)), split_seed=7)
    for card in original.card, None:
        stored = load_stored_dataset(manifest, moved, card)
        assert (stored.fingerprint, stored.card.normal) == (original.fingerprint, "good")
        for split, frames in original.splits.items():
            assert np.array_equal(stored.splits[split].pixels, frames.pixels)
            assert np.array_equal(stored.splits[split].groups, frames.groups)

    file = write_image(Path(stored.splits["train"].paths[0]), draw_part(99))
    assert load_stored_dataset(manifest, moved).fingerprint != original.fingerprint
    file.unlink()
    with pytest.raises(EvolensError, match=file.name):
        load_stored_dataset(manifest, moved)


def test_a_large_split_is_mapped_read_only(settings, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)
    assert load_dataset(settings).splits["train"].pixels.mode == "r"


def test_a_cache_directory_that_cannot_be_created_is_named(settings, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVOLENS_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(EvolensError, match=r"cannot write the frame cache to .*EVOLENS_CACHE"):
        load_dataset(settings)


@pytest.mark.parametrize(
    ("pragma", "cause"), [("max_page_count = 8", "disk is full"), ("query_only = 1", "readonly")]
)
def test_a_full_or_read_only_cache_is_named(settings, monkeypatch, pragma, cause):
    def connect(path, connect=sqlite3.connect):
        database = connect(path)
        database.execute(f"PRAGMA {pragma}")
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        with pytest.raises(EvolensError, match=f"{cause}.*EVOLENS_CACHE"):
            load_dataset(settings)
    assert len(load_dataset(settings).manifest.rows) == 12


def test_a_full_disk_under_a_large_split_is_named(settings, monkeypatch):
    def raise_no_space(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(cache.tempfile, "TemporaryFile", raise_no_space)
    with pytest.raises(EvolensError, match=r"bytes of frames.*No space left.*EVOLENS_CACHE"):
        load_dataset(settings)


def test_numbered_classes_are_counted_in_numeric_order():
    rows = [Row(f"{label}.png", label, split="train") for label in ("10", "2", "good")]
    assert list(count_images(rows)) == ["good", "2", "10"]
