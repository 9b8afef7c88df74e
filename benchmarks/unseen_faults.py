"""How many frames of a fault escape, when each class of the tiles is left out of training in turn.

    python -m benchmarks.unseen_faults TILES
    python -m benchmarks.unseen_faults TILES --config defects.yaml --baseline SRC_DIRECTORY

The models train on folds 1 to 4. Each threshold rejects the same fraction of fold 0's good frames,
and all frames of the omitted class are scored. Runs are kept in benchmarks/out.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.auto import write_root
from benchmarks.common import OUTPUT_DIRECTORY, get_or_measure, print_table
from evolens.core.decoding import read_frame
from evolens.core.runs import Run
from evolens.data.manifest import Manifest
from evolens.training.checkpoints import load_module

NORMAL_CLASS, TEST_FOLD = "free", 0
OVERKILL_RATES = (0.05, 0.1)


def train_and_score(args, manifest, omitted_class, run):
    """Return the scores of the test fold's good frames, and those of `omitted_class`."""
    manifest_path = OUTPUT_DIRECTORY / "manifests" / f"tiles-without-{omitted_class}.csv"
    kept_rows = [row for row in manifest.rows if row.label != omitted_class]
    Manifest(kept_rows, manifest.base).write(manifest_path)
    if run.unfinished.exists() or not run.best.exists():
        flags = ["--config", args.config, "--data.root", manifest_path, "--out", run.directory]
        # The baseline runs in its own directory, where it finds its own presets.
        options = {"env": os.environ | {"PYTHONPATH": "."}, "cwd": args.baseline}
        command = [sys.executable, "-m", "evolens", "fit", *flags]
        subprocess.run(command, check=True, **options if args.baseline else {})
    module = load_module(run.best)
    good_rows = [row for row in manifest.rows if (row.label, row.split) == (NORMAL_CLASS, "test")]
    scores = []
    for rows in (good_rows, [row for row in manifest.rows if row.label == omitted_class]):
        frames = [read_frame(manifest.resolve_path(row), module.card.preprocessing) for row in rows]
        decisions = module.card.decide(module.predict_frames(np.stack(frames)))
        scores.append((decisions.scores + decisions.unfamiliar).tolist())  # those never pass
    return scores


def summarize_scores(good_scores, faulty_scores):
    is_faulty = [False] * len(good_scores) + [True] * len(faulty_scores)
    return {
        "frames": len(faulty_scores),
        **{
            f"escapes at {rate:.0%} overkill": int(
                (np.array(faulty_scores) <= np.quantile(good_scores, 1 - rate)).sum()
            )
            for rate in OVERKILL_RATES
        },
        "AUROC": roc_auc_score(is_faulty, good_scores + faulty_scores),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--config", default="auto.yaml")
    parser.add_argument(
        "--baseline", type=Path, help="train with the version in this src directory"
    )
    parser.add_argument("--classes", nargs="+", help="by default every fault")
    args = parser.parse_args()
    manifest, results = Manifest.read(write_root("tiles", args.tiles, TEST_FOLD)), []
    prefix = Path(args.config).stem + "-baseline" * bool(args.baseline)
    for name in args.classes or sorted({row.label for row in manifest.rows} - {NORMAL_CLASS}):
        run = Run(OUTPUT_DIRECTORY.absolute() / f"{prefix}-without-{name}")
        scores = get_or_measure(
            run.directory / "scores.json", train_and_score, args, manifest, name, run
        )
        results.append({"omitted class": name} | summarize_scores(*scores))
    print_table(results)


if __name__ == "__main__":
    main()
