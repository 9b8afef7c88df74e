"""What the tests of whole commands share."""

import csv
import json

import numpy as np
from PIL import Image

MARKS = {
    "good": np.s_[:0],
    "scratch": np.s_[14:18, 2:30],
    "stain": np.s_[4:14, 4:14],
    "dent": np.s_[2:30, 22:26],
}


def draw_parts(directory, classes, count=30, seed=0, prefix="part"):
    """Write frames of noise, with a different bright mark for each class."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(20, 160, (32, 32), dtype=np.uint8)
            pixels[MARKS[name]] += 80
            Image.fromarray(pixels).save(directory / name / f"{prefix}{number}.png")
    return directory


def get_quick_fit_args(root, epochs=3):
    """Return the arguments of a `fit` that takes a fraction of a second."""
    line = "fit --config mnist.yaml --data.batch_size 8 --data.val_fraction 0.3 --data.augment none"
    genome = ("--model.genome", "C3,2,8 C3,2,8 F16")
    return (*line.split(), *genome, "--data.root", root, "--trainer.max_epochs", epochs)


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_splits(run):
    """Return each image's split, by its class and name."""
    rows = read_csv_rows(run / "manifest.csv")
    return {"/".join(row["path"].split("/")[-2:]): row["split"] for row in rows}


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text(encoding="utf-8"))


def read_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
