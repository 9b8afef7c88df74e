"""The drift monitor's false-alarm rate and detection delay.

python -m benchmarks.drift [RUN...]

Each RUN is an exported run directory. Its validation and test frames are classified once, as they
are and under each change, and the statistics are stored in benchmarks/out. Without a RUN, the
statistics are simulated. A trial fits the limits on a random set of parts, and draws a production
stream from the other parts, with replacement.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.common import OUTPUT_DIRECTORY, print_table
from evolens.core.drift import (
    DriftDetector,
    FrameStatistics,
    compute_frame_statistics,
    fit_control_limits,
)
from evolens.workflows.model_request import parse_model_request

UNCHANGED = "unchanged"
CHANGES = {
    UNCHANGED: lambda pixels: pixels,
    "light -10%": lambda pixels: 0.9 * pixels,
    "light -30%": lambda pixels: 0.7 * pixels,
    "blur, 1 px of the input": lambda pixels: gaussian_filter(pixels, (0, 1, 1, 0)),
}
REFERENCE_PART_COUNTS = (10, 30, 100)
MIXES = ("as validation", "95% one class", "one random class")
MAX_FRAMES_PER_SPLIT = 400
STREAM_LENGTH, SHIFTED_STREAM_LENGTH = 2000, 500


class Population(NamedTuple):
    """Held-out frames. `statistics` maps each change to the `FrameStatistics` under it."""

    statistics: dict
    labels: np.ndarray
    groups: np.ndarray
    class_count: int
    is_one_class: bool = False


def simulate_population(shot_count, part_count=2000):
    """Draw 3 classes with normal, heavy-tailed and skewed statistics, and shift the brightness."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, part_count, p=[0.6, 0.3, 0.1])
    noise = np.column_stack(
        [rng.standard_t(4, part_count), rng.gumbel(size=part_count), rng.normal(size=part_count)]
    )
    labels, noise = labels.repeat(shot_count), noise.repeat(shot_count, axis=0)
    if shot_count > 1:
        noise += rng.normal(0, 0.1, noise.shape)
    means = np.array([[-4, -1.5, 120], [4, -1.0, 110], [6, -1.2, 60]])[labels]
    log_odds, log_novelty, brightness = (means + noise * [1, 0.2, 4]).T
    values = np.column_stack([1 / (1 + np.exp(-log_odds)), np.exp(log_novelty), brightness])
    statistics = {UNCHANGED: FrameStatistics(values, labels)}
    for sigma_count in (2, 3, 5):
        shifted = values - [0, 0, 4 * sigma_count]
        statistics[f"brightness -{sigma_count} sd"] = FrameStatistics(shifted, labels)
    return Population(statistics, labels, np.arange(part_count).repeat(shot_count), 3)


def measure_population(run):
    """Classify the held-out frames of `run`, or load the stored result."""
    request = parse_model_request("test", [str(run / "model.onnx")])
    inspector = request.load_model()
    card, path = inspector.card, OUTPUT_DIRECTORY / f"drift-{inspector.model}.npz"
    if not path.exists():
        pixels, labels, groups = [], [], []
        for offset, split in enumerate(("val", "test")):
            frames, _ = request.load_frames(card, split)
            indices = np.random.default_rng(0).permutation(len(frames))[:MAX_FRAMES_PER_SPLIT]
            pixels.append(frames.pixels[indices])
            labels.append(frames.labels[indices])
            groups.append(2 * frames.groups[indices] + offset)
        arrays = {"labels": np.concatenate(labels), "groups": np.concatenate(groups)}
        for index, change in enumerate(CHANGES.values()):
            changed = np.rint(change(np.concatenate(pixels))).astype(np.uint8)
            decisions = card.decide(inspector.predict_frames(changed))
            statistics = compute_frame_statistics(changed, decisions)
            arrays[f"values{index}"], arrays[f"strata{index}"] = statistics
        OUTPUT_DIRECTORY.mkdir(exist_ok=True)
        np.savez(path, **arrays)
    arrays = np.load(path)
    statistics = {
        name: FrameStatistics(arrays[f"values{index}"], arrays[f"strata{index}"])
        for index, name in enumerate(CHANGES)
    }
    is_one_class = card.task == "anomaly"
    return Population(
        statistics, arrays["labels"], arrays["groups"], len(card.classes), is_one_class
    )


def select_frames(statistics, indices):
    return FrameStatistics(statistics.values[indices], statistics.strata[indices])


def draw_stream(rng, parts, part_labels, mix, length):
    """Return `length` frame indices: the shots of one random part after another."""
    classes, counts = np.unique(part_labels, return_counts=True)
    weights = np.ones(len(parts))
    if mix == "95% one class" and len(classes) > 1:
        is_major = part_labels == classes[counts.argmax()]
        weights = np.where(is_major, 0.95 / is_major.sum(), 0.05 / (~is_major).sum())
    elif mix == "one random class":
        weights = 1.0 * (part_labels == rng.choice(classes))
    choices = rng.choice(len(parts), length, p=weights / weights.sum())
    return np.concatenate([parts[choice] for choice in choices])[:length]


def measure_delay(reference, statistics):
    """Return the number of frames up to the first alarm; inf without one."""
    detector = DriftDetector(reference)
    for index in range(len(statistics.strata)):
        if detector.update(select_frames(statistics, slice(index, index + 1))):
            return index + 1
    return np.inf


def run_trials(population, part_count, trial_count):
    """Return, for each mix and then each change, every trial's delay to the first alarm."""
    rng, unchanged = np.random.default_rng(part_count), population.statistics[UNCHANGED]
    parts = [np.flatnonzero(population.groups == group) for group in np.unique(population.groups)]
    changes = [name for name in population.statistics if name != UNCHANGED]
    cases = [(mix, mix, unchanged, STREAM_LENGTH) for mix in MIXES]
    cases += [
        (name, MIXES[1], population.statistics[name], SHIFTED_STREAM_LENGTH) for name in changes
    ]
    delays = {name: [] for name, *_ in cases}
    for _ in range(trial_count):
        shuffled = [parts[index] for index in rng.permutation(len(parts))]
        indices, production = np.concatenate(shuffled[:part_count]), shuffled[part_count:]
        reference = fit_control_limits(
            select_frames(unchanged, indices),
            population.groups[indices],
            population.class_count,
            population.is_one_class,
        )
        part_labels = population.labels[[part[0] for part in production]]
        for name, mix, statistics, length in cases:
            stream = draw_stream(rng, production, part_labels, mix, length)
            delays[name].append(measure_delay(reference, select_frames(statistics, stream)))
    return {name: np.array(values) for name, values in delays.items()}


def format_cell(name, delays):
    alarms = delays[np.isfinite(delays)]
    share = f"{len(alarms) / len(delays):.0%}"
    return share if name in MIXES or not len(alarms) else f"{share}, {np.median(alarms):.0f} frames"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    populations = {str(run): measure_population(run) for run in args.runs} or {
        f"simulated, {shot_count} shots a part": simulate_population(shot_count)
        for shot_count in (1, 5)
    }
    print(f"Mixes: trials with a false alarm in {STREAM_LENGTH} frames, of {args.trials}.")
    print(f"Changes: trials with an alarm in {SHIFTED_STREAM_LENGTH} frames, and the median delay.")
    rows = []
    for name, population in populations.items():
        for part_count in REFERENCE_PART_COUNTS:
            if 2 * part_count <= len(np.unique(population.groups)):
                delays = run_trials(population, part_count, args.trials)
                cells = {case: format_cell(case, values) for case, values in delays.items()}
                rows.append({"frames": name, "validation parts": part_count, **cells})
    if not rows:
        parser.error(f"a RUN needs at least {2 * REFERENCE_PART_COUNTS[0]} held-out parts")
    print_table(rows)


if __name__ == "__main__":
    main()
