"""A data set of synthetic battery-tab frames, a substitute for the private real ones."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from evolens.core.errors import EvolensError, require
from evolens.core.file_discovery import is_ignored_name
from evolens.core.files import write_text
from evolens.data import png
from evolens.data.manifest import Manifest, Row
from evolens.data.parallel import run_in_threads
from evolens.data.sources import MARKER
from evolens.data.synthetic.scene import FAULTS, draw_frame

LABELS_NAME = "all_labels.csv"  # every fault of each frame, if some have two
FORMAT = 1
SIZES = range(16, 16385)
SHARES = {
    "daguang": 0.14,
    "doudong": 0.085,
    "guoan": 0.085,
    "guobao": 0.09,
    "mohu": 0.095,
    "weibuguoda": 0.08,
    "zangwu": 0.07,
    "zhengchang": 0.3,
    "zuochao": 0.055,
}


@dataclass(frozen=True)
class _Shot:
    path: Path
    label: str
    part_seed: tuple[int, ...]
    index: int
    second_fault: str = ""


def draw_dataset(
    directory: str | Path,
    count: int = 1200,
    size: int = 1024,
    seed: int = 0,
    test_fraction: float = 0.2,
    repeats: int = 0,
    second_faults: float = 0.0,
) -> None:
    """Draw synthetic battery-tab frames in the nine classes, as train/ and test/.

    Args:
        directory: A new or empty directory, for SPLIT/CLASS/partNNNNN_shotN.png. One that holds a
            set with these parameters is left unchanged.
        count: The number of parts, over all classes and both splits.
        size: The side of a frame, in pixels.
        seed: The same seed draws the same parts, at any size.
        test_fraction: The fraction of each class that goes to test/.
        repeats: Further shots of each part, at another exposure and slightly moved.
        second_faults: The fraction of faulty parts with another fault besides their directory's.
            all_labels.csv then lists every fault of each frame.
    """
    require(count >= 1, "count", ">= 1", count)
    require(seed >= 0, "seed", ">= 0", seed)
    require(repeats >= 0, "repeats", ">= 0", repeats)
    require(size in SIZES, "size", f"from {SIZES[0]} to {SIZES[-1]} pixels", size)
    require(0 <= test_fraction < 1, "test_fraction", ">= 0 and < 1", test_fraction)
    require(0 <= second_faults <= 1, "second_faults", ">= 0 and <= 1", second_faults)

    directory, shots = Path(directory), _plan_shots(count, seed, test_fraction, repeats)
    settings: dict[str, float] = {"count": count, "size": size, "seed": seed, "repeats": repeats}
    if second_faults:
        settings["second_faults"] = float(second_faults)
        shots = [_add_second_fault(shot, second_faults) for shot in shots]
    marker_text = json.dumps({"format": FORMAT, **settings, "test_fraction": float(test_fraction)})
    marker = directory / MARKER
    is_same_dataset = marker.is_file() and marker.read_bytes() == marker_text.encode()
    if is_same_dataset and all((directory / shot.path).is_file() for shot in shots):
        return
    if directory.is_file() or not all(is_ignored_name(path.name) for path in directory.glob("*")):
        raise EvolensError(f"{directory} already holds other data: name a new or empty directory")

    directory.mkdir(parents=True, exist_ok=True)
    # A hidden temporary directory keeps an interrupted run from leaving a partial data set.
    with tempfile.TemporaryDirectory(prefix=".drawing-", dir=directory) as temporary_name:
        _write_shots(shots, size, Path(temporary_name))
        if second_faults:
            Manifest(list(map(_create_row, shots))).write(Path(temporary_name, LABELS_NAME))
        for path in list(Path(temporary_name).iterdir()):
            path.rename(directory / path.name)
    write_text(marker, marker_text)


def _plan_shots(count: int, seed: int, test_fraction: float, repeats: int) -> list[_Shot]:
    min_count = min(2, count // len(SHARES))  # one for each split
    edges = np.cumsum([0, *SHARES.values()]) * (count - min_count * len(SHARES))
    class_counts = min_count + np.diff(edges.round().astype(int))
    # Shuffled, so that a file's name does not predict its class.
    serials = iter(np.random.default_rng(seed).permutation(count))
    shots = []
    for class_index, label in enumerate(SHARES):
        class_count = int(class_counts[class_index])
        test_count = max(round(class_count * test_fraction), test_fraction > 0)
        test_count = max(0, min(class_count - 1, test_count))
        part_counts = {"train": class_count - test_count, "test": test_count}
        for split_index, (split, part_count) in enumerate(part_counts.items()):
            for index in range(part_count):
                stem = f"part{next(serials):05d}"
                # The split is in the seed, so no count turns a test part into a training part.
                part_seed = (seed, class_index, split_index, index)
                for shot_index in range(1 + repeats):
                    path = Path(split, label, f"{stem}_shot{shot_index}.png")
                    shots.append(_Shot(path, label, part_seed, shot_index))
    return shots


def _add_second_fault(shot: _Shot, probability: float) -> _Shot:
    """With `probability`, add a fault of another field of the conditions, alike in every shot."""
    rng = np.random.default_rng(np.random.SeedSequence(shot.part_seed).spawn(1)[0])
    if shot.label not in FAULTS or rng.random() >= probability:
        return shot
    candidates = [fault for fault in FAULTS if FAULTS[fault][0] != FAULTS[shot.label][0]]
    return replace(shot, second_fault=candidates[rng.integers(len(candidates))])


def _create_row(shot: _Shot) -> Row:
    row = Row(shot.path.as_posix(), shot.label, split=shot.path.parts[0])
    return row.replace_labels(filter(None, (shot.label, shot.second_fault)))


def _write_shots(shots: list[_Shot], size: int, directory: Path) -> None:
    def write_shot(shot: _Shot) -> None:
        frame = draw_frame(shot.label, shot.part_seed, shot.index, size, shot.second_fault)
        path = directory / shot.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png.encode_png(frame))

    run_in_threads(write_shot, shots, "Drawing synthetic frames")
