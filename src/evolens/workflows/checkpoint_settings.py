"""The `fit` settings of a checkpoint that `fit` did not write, such as a search's winner."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evolens.core.card import CARD_KEY, Card
from evolens.core.runs import OBJECTS_KEY, Run
from evolens.data.stored import StoredData

# The arguments of GenomeClassifier and Student that determine the layers.
_ARCHITECTURE_KEYS = ("genome", "padding", "batch_norm", "variant", "stages", "normalise")


def derive_settings(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the `model` and `data` sections that rebuild the `checkpoint` read from `path`."""
    card = Card.from_json(checkpoint[CARD_KEY])
    preprocessing = card.preprocessing
    stored = StoredData(Run(path.parent))
    data = _read_data_arguments(stored, path) | {
        "size": [preprocessing.height, preprocessing.width],  # a student's is not its teacher's
        "channels": preprocessing.channels,
        "roi": preprocessing.roi and list(preprocessing.roi),
        "bit_depth": preprocessing.bit_depth,
        "letterbox": preprocessing.letterbox,
    }
    model = {"class_path": checkpoint["class_path"], "init_args": checkpoint["hyper_parameters"]}
    section = {"class_path": stored.data_class_path, "init_args": data}
    return {"model": model, "data": section, OBJECTS_KEY: stored.config.get(OBJECTS_KEY)}


def get_architecture_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that fix a genome network's layers; none for another network."""
    arguments = checkpoint["hyper_parameters"]
    if "genome" not in arguments:
        return {}
    init_args = {key: arguments[key] for key in _ARCHITECTURE_KEYS if key in arguments}
    return {"model": {"class_path": checkpoint["class_path"], "init_args": init_args}}


def _read_data_arguments(stored: StoredData, path: Path) -> dict[str, Any]:
    """Return the data settings of the run that contains `path`, with a search's augmentation."""
    run, settings = stored.run, stored.data_arguments
    if settings and run.front.is_file():
        with run.front.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        row = next((row for row in rows if row["checkpoint"] == path.name), rows[0])
        strength = settings["strength"] * float(row["strength"])
        settings = settings | {"augment": row["augment"], "strength": strength}
    return settings
