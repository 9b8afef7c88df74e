"""How often a model trained on one label a frame finds both faults of a frame that has two.

python -m benchmarks.second_labels PRESET [--count 1200] [-- flags of `fit`]
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import OUTPUT_DIRECTORY, parse_own_and_forwarded_args, print_table
from evolens.cli import main as run_command
from evolens.core.runs import Run
from evolens.data.manifest import Manifest
from evolens.data.metadata import compute_digest
from evolens.data.synthetic.generator import LABELS_NAME, draw_dataset
from evolens.reporting.report import read_predictions


def read_truth(run, data_directory, classes):
    """Return every class of each of the run's test frames, as a label matrix."""
    rows = Manifest.read(data_directory / LABELS_NAME).rows
    labels = {Path(row.path).name: row.labels for row in rows}
    test_rows = [row for row in Manifest.read(run.manifest).rows if row.split == "test"]
    return np.array([np.isin(classes, labels[Path(row.path).name]) for row in test_rows])


def measure_second_labels(run, data_directory):
    """Yield the rates on the test frames with two faults, with one, and with none."""
    card, predictions, _, _ = read_predictions(run.directory)
    truth, decisions = read_truth(run, data_directory, card.classes), card.decide(predictions)
    faults = truth & (np.arange(len(card.classes)) != card.normal_index)
    events = {
        "label is right": truth[np.arange(len(truth)), decisions.labels],
        "every fault found": (decisions.present >= faults).all(axis=1),
        "lists a false fault": (decisions.present > faults).any(axis=1),
    }
    for fault_count in (2, 1, 0):
        if (mask := faults.sum(axis=1) == fault_count).any():
            rates = {name: f"{event[mask].mean():.1%}" for name, event in events.items()}
            yield {"faults": fault_count, "frames": int(mask.sum()), **rates}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="A config of `fit`, such as tabs.yaml.")
    parser.add_argument("--count", type=int, default=1200, help="Frames, over all splits.")
    parser.add_argument("--size", type=int, default=1024, help="A frame's side, in pixels.")
    parser.add_argument("--second_faults", type=float, default=0.25, help="As for `synth`.")
    parser.add_argument("--test_fraction", type=float, default=0.3, help="As for `synth`.")
    parser.add_argument("--seed", type=int, default=1, help="Seed 0 chose the thresholds' form.")
    args, fit_flags = parse_own_and_forwarded_args(parser)
    options = {name: value for name, value in vars(args).items() if name != "preset"}
    data_directory = OUTPUT_DIRECTORY / "-".join(map(str, ("second-labels", *options.values())))
    draw_dataset(data_directory, **options)
    digest = compute_digest(repr((vars(args), fit_flags)).encode())[:8]
    run = Run(OUTPUT_DIRECTORY / f"second-labels-{Path(args.preset).stem}-{digest}")
    fit_args = ["--config", args.preset, "--data.root", str(data_directory), *fit_flags]
    if run_command(["fit", *fit_args, "--out", str(run.directory)]) or run_command(
        ["test", str(run.directory)]
    ):
        raise SystemExit(f"the run in {run.directory} failed")
    print_table(list(measure_second_labels(run, data_directory)))


if __name__ == "__main__":
    main()
