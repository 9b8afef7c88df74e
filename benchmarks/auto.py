"""`auto.yaml` against simple recipes on the same splits, on the public inspection sets.

    python -m benchmarks.auto NAME... [--folds 0 1] [--fine_tune] [-- flags of `fit`]

`benchmarks.datasets` must have laid the sets out. Runs and predictions are kept in benchmarks/out,
and a finished one is not repeated. The folds of a set share the feature cache.
"""

import argparse
import csv
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from benchmarks import peers
from benchmarks.common import (
    OUTPUT_DIRECTORY,
    get_or_measure,
    parse_own_and_forwarded_args,
    print_table,
)
from evolens.cli import main as run_command
from evolens.core.runs import Run
from evolens.data.folds import pool_splits
from evolens.data.frames import Dataset
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest, Row
from evolens.data.stored import StoredData
from evolens.training.auto.planning import Planner, profile_backbone
from evolens.training.checkpoints import load_module

FOLD_COUNT = 5
CROSS_VALIDATED = ("toy-figures", "circuit-boards", "tiles")
NAMES = (*CROSS_VALIDATED, "kolektor", "solar-modules", "camera-faults", "deeppcb")


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_root(name, directory, fold):
    """Return the --data.root of one fold of a set, or of its own split."""
    base = directory.absolute()
    if name == "tiles":
        base /= "images"
        rows = [
            Row(row["path"], row["label"], row["group"], row["fold"])
            for row in read_rows(directory / "folds.csv")
        ]
    elif name in CROSS_VALIDATED:  # the rows are sorted by label, so these folds are stratified
        rows = read_layout(directory)[0].rows
        rows = [row._replace(split=str(index % FOLD_COUNT)) for index, row in enumerate(rows)]
    elif name == "deeppcb":
        flags = {row.pop("path"): row for row in read_rows(base / "annotations/fault_types.csv")}
        rows = [
            Row(**row).replace_labels(
                [k for k, v in flags[row["path"]].items() if v == "1"] or ["good"]
            )
            for row in read_rows(base / "manifest.csv")
        ]
    else:
        return directory
    if name in CROSS_VALIDATED:
        rows = [row._replace(split="test" if row.split == str(fold) else "train") for row in rows]
    Manifest(rows, base).write(path := OUTPUT_DIRECTORY / "manifests" / f"{name}-{fold}.csv")
    return path


def train_run(run, root, flags, config="auto.yaml"):
    start = time.monotonic()
    args = ["fit", "--config", config, "--data.root", root, "--out", run.directory, *flags]
    if run_command(list(map(str, args))):
        raise SystemExit(f"the run in {run.directory} failed")
    return time.monotonic() - start


def predict_evolens(module, test):
    decisions = module.card.decide(module.predict_frames(test.pixels))
    return {"probabilities": decisions.probabilities.tolist(), "labels": decisions.labels.tolist()}


def get_peer_recipe(module, name, frames):
    """Return the run's own input size for the backbone `name`, or else the one it would get."""
    planner = Planner(frames.pixels.shape[1:3], len(frames), False, 1200, None)
    profile = profile_backbone(name, planner, {}, module.device)
    planned = planner.create_recipe(profile, planner.choose_area(profile)[0])
    recipes = (r for r in module.recipes if r.name == name and not r.is_fine_tuned)
    return replace(next(recipes, planned), heads=[], levels=profile.levels)


def measure_fold(run, root, flags, fine_tune):
    """Return the test targets and each method's predictions, by its name."""
    seconds = get_or_measure(run.directory / "seconds.json", train_run, run, root, flags)
    module = load_module(run.best)
    card, data = module.card, StoredData(run)
    splits = {split: data.load_frames(card, split) for split in ("train", "val", "test")}
    train, test = pool_splits(Dataset(card, splits)).splits["train"], splits["test"]

    def predict_peer(name):
        if name == "fine-tuned":
            probabilities = peers.predict_by_fine_tuning(card, splits, 2 * seconds)
        else:
            recipe = get_peer_recipe(module, name, train)
            probabilities = peers.predict_by_logistic_regression(card, recipe, train, test)
        return {"probabilities": probabilities.tolist(), "labels": probabilities.argmax(1).tolist()}

    results = {"auto": get_or_measure(run.directory / "auto.json", predict_evolens, module, test)}
    for name in [*module.candidates, *["fine-tuned"] * fine_tune]:
        results[name] = get_or_measure(run.directory / f"peer-{name}.json", predict_peer, name)
    return card, seconds, test.targets, results


def score_method(card, targets, results):
    probabilities, labels = (
        np.concatenate([result[key] for result in results]) for key in ("probabilities", "labels")
    )
    if card.task == "multilabel":
        faults = np.arange(len(card.classes)) != card.normal_index
        return {"mean AP": average_precision_score(targets[:, faults], probabilities[:, faults])}
    is_faulty = targets != card.normal_index
    scores = np.delete(probabilities, card.normal_index, axis=1).sum(axis=1)
    return {
        "errors": int((labels != targets).sum()),
        "top-1": (labels == targets).mean(),
        "macro-F1": f1_score(targets, labels, average="macro"),
        "AUROC": roc_auc_score(is_faulty, scores),
        "AP": average_precision_score(is_faulty, scores),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES)
    parser.add_argument("--datasets", type=Path, default=OUTPUT_DIRECTORY / "datasets")
    parser.add_argument("--folds", nargs="+", type=int, default=range(FOLD_COUNT))
    parser.add_argument("--fine_tune", action="store_true", help="run the slow timm peer too")
    args, flags = parse_own_and_forwarded_args(parser)
    for name in args.names:
        measurements = []
        for fold in args.folds if name in CROSS_VALIDATED else [0]:
            run = Run(OUTPUT_DIRECTORY / f"auto-{name}-{fold}")
            root = write_root(name, args.datasets / name, fold)
            measurements.append(measure_fold(run, root, flags, args.fine_tune))
        cards, seconds, targets, results = zip(*measurements, strict=True)
        targets = np.concatenate(targets)
        print(f"\n{name}: {len(targets)} test images; fit took {[*map(round, seconds)]} s")
        print_table(
            [
                {"method": method} | score_method(cards[0], targets, [r[method] for r in results])
                for method in results[0]
            ]
        )


if __name__ == "__main__":
    main()
