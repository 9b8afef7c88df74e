"""Whole searches with the default settings, through the command line.

    python -m benchmarks.search --seeds 0 1 2
    python -m benchmarks.search --name fashion -- --data.root DIRECTORY
    python -m benchmarks.search --name half -- --minutes 10
    python -m benchmarks.search --baseline SRC_DIRECTORY
    python -m benchmarks.search --name line -- --teacher RUN --max_latency_ms 12

Runs are kept in benchmarks/out, and none is repeated. Flags after `--` go to `search`.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.common import OUTPUT_DIRECTORY, parse_own_and_forwarded_args, print_table
from evolens.core.runs import Run
from evolens.evolution.journal import Journal

# The hypervolume's box, logarithmic on both axes. It starts above the cheapest default tier at 28
# and 32 px, so that the distance of a network's cost from its tier's limit has no effect.
MIN_MACS, MAX_MACS = 300_000, 30_000_000
MIN_ERROR, MAX_ERROR = 0.001, 1.0


def compute_hypervolume(points):
    """Return the fraction of the box that (multiply-adds, error rate) `points` dominate."""
    volume, lowest_error = 0.0, MAX_ERROR
    for macs, error in sorted((max(macs, MIN_MACS), max(e, MIN_ERROR)) for macs, e in points):
        if error < lowest_error and macs <= MAX_MACS:
            volume += math.log(lowest_error / error) * math.log(MAX_MACS / macs)
            lowest_error = error
    return volume / (math.log(MAX_ERROR / MIN_ERROR) * math.log(MAX_MACS / MIN_MACS))


def run_search(run, seed, flags, source_directory):
    """Run or resume a search, with the package in `source_directory` if that is not None."""
    if Journal(run.journal).done:
        return
    environment = dict(os.environ)
    if source_directory:
        paths = [str(source_directory.resolve()), *filter(None, [environment.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "evolens", "search", "--seed", str(seed), *flags]
    subprocess.run(
        [*command, "--out", run.directory], env=environment, check=True, stdout=sys.stderr
    )


def read_front(run):
    with (run.directory / "front.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summarize_run(run):
    journal, front = Journal(run.journal), read_front(run)
    hypervolume = compute_hypervolume(
        (int(row["macs"]), 1 - float(row["val_accuracy"])) for row in front
    )
    test_errors = "no test split"
    if (metrics_path := run.directory / "metrics.json").exists():
        metrics = json.loads(metrics_path.read_text(encoding="utf-8"))
        test_errors = f"{round((1 - metrics['top1']) * metrics['count'])} of {metrics['count']}"
    return {
        "minutes": journal.elapsed / 60,
        "candidates": sum(result.job.stage == "evolve" for result in journal.results.values()),
        "hypervolume": hypervolume,
        # The geometric mean, over the box's costs, of the least error rate within each cost.
        "mean validation error, %": 100 * MAX_ERROR * (MIN_ERROR / MAX_ERROR) ** hypervolume,
        "winner's test errors": test_errors,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--name", default="mnist", help="the prefix of the run directories")
    parser.add_argument("--baseline", type=Path, help="run the version in this src directory")
    args, flags = parse_own_and_forwarded_args(parser)
    if args.baseline and not (args.baseline / "evolens").is_dir():
        parser.error(f"--baseline must contain the package evolens, got {args.baseline}")
    prefix = f"{args.name}-baseline" if args.baseline else args.name
    runs = {seed: Run(OUTPUT_DIRECTORY / f"{prefix}-search-{seed}") for seed in args.seeds}
    for seed, run in runs.items():
        run_search(run, seed, flags, args.baseline)
    print_table([{"seed": seed} | row for seed, run in runs.items() for row in read_front(run)])
    print_table([{"seed": seed} | summarize_run(run) for seed, run in runs.items()])


if __name__ == "__main__":
    main()
