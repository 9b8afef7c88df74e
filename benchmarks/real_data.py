"""A short `fit` and a short `search` on each public inspection set, scored on its test split.

    python -m benchmarks.real_data [NAME...]

`benchmarks.datasets` must have laid the sets out. Finished runs are kept in benchmarks/out.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.common import OUTPUT_DIRECTORY, print_table
from evolens.core.runs import Run

# The preset and the epochs of `fit`. The three large sets get mnist.yaml's small genome, which
# takes minutes on a CPU; `--preset defects.yaml` trains B3 on them too.
FIT_SETTINGS = {
    "toy-figures": ("defects.yaml", 4),
    "circuit-boards": ("defects.yaml", 4),
    "magnetic-tiles": ("mnist.yaml", 5),
    "kolektor": ("mnist.yaml", 5),
    "solar-modules": ("mnist.yaml", 5),
}
SEARCH_MINUTES = 1


def measure_run(run, args):
    """Train with `args` and test, unless that is done, and return the test metrics."""
    command, options = [sys.executable, "-m", "evolens"], {"check": True, "stdout": sys.stderr}
    metrics_path = run.directory / "metrics.json"
    if run.unfinished.exists() or not run.best.exists():
        subprocess.run([*command, *map(str, args), "--out", run.directory], **options)
    if not metrics_path.exists():  # `search` writes it itself
        subprocess.run([*command, "test", run.directory], **options)
    return json.loads(metrics_path.read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(FIT_SETTINGS))
    parser.add_argument("--datasets", type=Path, default=OUTPUT_DIRECTORY / "datasets")
    parser.add_argument("--jobs", nargs="+", choices=["fit", "search"], default=["fit", "search"])
    parser.add_argument("--preset", help="for every fit")
    args = parser.parse_args()
    rows = []
    for name in args.names or FIT_SETTINGS:
        preset, epochs = args.preset or FIT_SETTINGS[name][0], FIT_SETTINGS[name][1]
        flags = {
            "fit": ["--config", preset, "--trainer.max_epochs", epochs],
            "search": ["--minutes", SEARCH_MINUTES],
        }
        for job in args.jobs:
            recipe = Path(preset).stem if job == "fit" else job
            run = Run(OUTPUT_DIRECTORY / f"real-{name}-{recipe}")
            metrics = measure_run(run, [job, *flags[job], "--data.root", args.datasets / name])
            columns = ("count", "top1", "macro_f1", "auroc", "average_precision")
            rows.append({"data": name, "recipe": recipe} | {key: metrics[key] for key in columns})
    print_table(rows)


if __name__ == "__main__":
    main()
