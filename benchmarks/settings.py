"""The effect of single settings on `tabs.yaml`, on the validation split of synthetic tab frames.

    python -m benchmarks.settings

B0 at 160 px replaces B3, so that each training takes under a minute.
"""

import csv
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from benchmarks.common import get_tab_frames, print_table
from evolens.cli import main as evolens

BASE_ARGS = ["--config", "tabs.yaml", "--model.variant", "b0", "--data.size", "160"]
CHANGES = [
    "",
    "--seed_everything 1",
    "--model.sgd_after 0.7",
    "--data.epoch_fraction 0.8",
    "--model.ema 0.95",
    "--model.label_smoothing 0",
]


def measure_last_epoch(change):
    with tempfile.TemporaryDirectory() as run, redirect_stdout(StringIO()):
        data = ["--data.root", str(get_tab_frames(1200, 1024)), "--out", run]
        assert evolens(["fit", *BASE_ARGS, *data, *change.split()]) == 0
        with Path(run, "history.csv").open(encoding="utf-8") as file:
            *_, row = csv.DictReader(file)
    metrics = {key: float(row[key]) for key in ("val_top1", "val_macro_f1", "val_loss")}
    return {"change": f"`{change}`" if change else "none", **metrics}


if __name__ == "__main__":
    print_table([measure_last_epoch(change) for change in CHANGES])
