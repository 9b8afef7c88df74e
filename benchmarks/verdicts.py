"""Whether the escape budget holds on unseen groups, and which frames are flagged as unfamiliar.

    python -m benchmarks.verdicts RUN... [--budgets 0.1 0.2] [--foreign DIRECTORY]

Each run needs `evolens test`, and `evolens export` for the second table. Runs are pooled, so give
runs with different test sets, such as the folds of one data set.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images

from benchmarks.common import print_table
from evolens.core.decision import Predictions, Rule
from evolens.core.decoding import read_frame
from evolens.core.errors import EvolensError
from evolens.core.file_discovery import find_images
from evolens.core.runs import Run
from evolens.data.layouts.idx import read_idx
from evolens.data.sources import MNIST
from evolens.data.synthetic.generator import draw_dataset
from evolens.evaluation.escape_budget import apply_budget
from evolens.reporting.report import read_predictions
from evolens.runtime.inspector import Inspector


def pool_results(results):
    """All runs' test scores, each calibrated by its own run's validation split."""
    logits, labels, groups, verdicts = [], [], [], []
    for card, predictions, run_labels, run_groups in results:
        if card.classes != results[0][0].classes:
            raise SystemExit("runs with different classes cannot be pooled")
        logits.append(card.rule.calibrate(predictions.logits))
        labels.append(run_labels)
        groups.append(np.unique(run_groups, return_inverse=True)[1] + sum(map(len, groups)))
        decisions = card.decide(predictions)
        verdicts.append(np.c_[decisions.passed, decisions.unfamiliar])
    return map(np.concatenate, (logits, labels, groups, verdicts))


def measure_budgets(results, budgets, splits, share):
    """Set the threshold on a random share of the groups, and count the verdicts on the others."""
    logits, labels, groups, verdicts = pool_results(results)
    card = replace(results[0][0], rule=Rule())
    predictions, is_normal = Predictions(logits, logits), labels == card.normal_index
    passed, unfamiliar = verdicts.T
    faulty_groups = groups[~is_normal]
    print(f"{len(labels)} frames; {len(faulty_groups)} faulty, in {len(set(faulty_groups))} groups")

    def format_row(name, rates, refused):
        escape, overkill = np.reshape(rates, (-1, 2)).T
        cells = ["refused"] * 3
        if rates:
            error = escape.std() / len(escape) ** 0.5
            cells = [f"{value:.2%}" for value in (escape.mean(), error, overkill.mean())]
        titles = ("mean escape", "resampling error", "mean overkill")
        return {"budget": name, **dict(zip(titles, cells, strict=True)), "refused": refused}

    yield format_row(
        "the runs' own rules", [(passed[~is_normal].mean(), 1 - passed[is_normal].mean())], ""
    ) | {"resampling error": ""}
    group_ids = np.unique(groups)
    for budget in budgets:
        rng, rates = np.random.default_rng(0), []
        for _ in range(splits):
            val = np.isin(groups, rng.permutation(group_ids)[: round(share * len(group_ids))])
            try:
                rule = apply_budget(card, predictions.take(val), labels[val], groups[val], budget)
            except EvolensError:
                continue
            passed = rule.decide(predictions, card.normal_index).passed & ~unfamiliar
            rates.append((passed[~val & ~is_normal].mean(), 1 - passed[~val & is_normal].mean()))
        yield format_row(f"{budget:.0%}", rates, f"{splits - len(rates)} of {splits}")


def generate_outlier_frames(card, count, foreign):
    """Yield the name and the frames of each type of image that the model should not know."""
    rng, preprocessing = np.random.default_rng(0), card.preprocessing
    preprocessing = replace(preprocessing, roi=None, bit_depth=None)

    def read_frames(images):
        return np.stack([read_frame(image, preprocessing) for image in images])

    def draw_noise(index):
        # Shrinking averages noise away, so half of it is drawn at the network's own size.
        shape = (preprocessing.height, preprocessing.width) if index % 4 < 2 else (1024, 1024)
        if index % 2:
            return rng.integers(256, size=shape, dtype=np.uint8)
        pixels = rng.normal(rng.uniform(30, 200), rng.uniform(10, 60), shape)
        return pixels.clip(0, 255).astype(np.uint8)

    def crop_randomly(photo):
        side = rng.integers(200, len(photo))
        top, left = (rng.integers(length - side) for length in photo.shape[:2])
        return photo[top : top + side, left : left + side].copy()

    def sample_directory(directory):
        return read_frames(rng.permutation(list(find_images(directory)))[:count])

    levels = np.linspace(0, 255, count).astype(np.uint8)
    yield "blank, black to white", read_frames(np.full((64, 64), level) for level in levels)
    yield "noise", read_frames(map(draw_noise, range(count)))
    photos = load_sample_images().images
    yield "photos", read_frames(crop_randomly(photos[index % 2]) for index in range(count))
    if "mnist" not in card.origin.lower():
        yield (
            "MNIST digits",
            read_idx(MNIST).frames([f"test#{i}" for i in range(count)], preprocessing),
        )
    if foreign:
        yield "another product", sample_directory(foreign)
    elif "synthetic" not in card.origin:
        with tempfile.TemporaryDirectory() as directory:
            draw_dataset(Path(directory) / "tabs", count=max(count, 30), size=512)
            yield "another product (synthetic tabs)", sample_directory(Path(directory))


def measure_unfamiliar_rates(runs, results, count, foreign):
    """The share of each type of image that the exported models flag."""
    flags = {}
    for run, (_, predictions, _, _) in zip(runs, results, strict=True):
        inspector = Inspector(run.model)
        card = inspector.card
        flags.setdefault("ordinary test frames", []).extend(card.decide(predictions).unfamiliar)
        for outlier_type, pixels in generate_outlier_frames(card, count, foreign):
            decisions = card.decide(inspector.predict_frames(pixels))
            flags.setdefault(outlier_type, []).extend(decisions.unfamiliar)
    for outlier_type, flagged in flags.items():
        yield {"images": outlier_type, "count": len(flagged), "flagged": f"{np.mean(flagged):.1%}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--budgets", nargs="*", type=float, default=[0.02, 0.1, 0.2])
    parser.add_argument("--splits", type=int, default=2000, help="resampled splits a budget")
    parser.add_argument("--share", type=float, default=0.5, help="of groups, to set the threshold")
    parser.add_argument(
        "--count", type=int, default=40, help="images of each outlier type; 0 for none"
    )
    parser.add_argument("--foreign", type=Path, help="a directory of images of another product")
    args = parser.parse_args()

    results = [read_predictions(directory) for directory in args.runs]
    print("Trained on", "; ".join(sorted({card.origin for card, *_ in results})))
    if args.budgets and results[0][0].normal is not None:
        print_table(list(measure_budgets(results, args.budgets, args.splits, args.share)))
    if args.count:
        print_table(
            list(
                measure_unfamiliar_rates(
                    list(map(Run, args.runs)), results, args.count, args.foreign
                )
            )
        )


if __name__ == "__main__":
    main()
