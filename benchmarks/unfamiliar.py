"""The share of changed good frames, and of outliers, that finished runs flag as unfamiliar.

    python -m benchmarks.unfamiliar RUN... [--count 40] [--foreign DIRECTORY]

Each run needs `evolens export`. The harmless changes apply to its good test frames.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.verdicts import generate_outlier_frames
from evolens.core.runs import Run
from evolens.data.perturbations import get_harmless_changes, perturb_frames
from evolens.data.stored import StoredData
from evolens.runtime.inspector import Inspector


def generate_frames(run, card, count, foreign):
    """Yield the name and the frames of each version of the good test frames, and each outlier."""
    frames = StoredData(run).load_frames(card, "test")
    candidates = np.flatnonzero((frames.labels == card.normal_index) | (card.normal is None))
    indices = np.random.default_rng(0).permutation(candidates)[:count].tolist()
    yield "unchanged", frames.pixels[indices]
    for name in get_harmless_changes(card):
        changes = [[(name, 1.0)]] * len(indices)
        yield name, perturb_frames(frames, indices, changes, card.preprocessing)
    for name, pixels in generate_outlier_frames(card, count, foreign):
        yield f"outlier: {name}", pixels


def measure_run(run, count, foreign):
    inspector = Inspector(run.model, low_latency=False)
    for name, pixels in generate_frames(run, inspector.card, count, foreign):
        decisions = inspector.card.decide(inspector.predict_frames(pixels))
        yield {
            "images": name,
            "count": len(pixels),
            "unfamiliar": f"{decisions.unfamiliar.mean():.1%}",
            "median novelty": float(np.median(decisions.novelty)),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=40, help="frames of each type")
    parser.add_argument("--foreign", type=Path, help="a directory of images of another product")
    args = parser.parse_args()
    for directory in args.runs:
        print(directory)
        print_table(list(measure_run(Run(directory), args.count, args.foreign)))


if __name__ == "__main__":
    main()
