"""Warm start from another model: its weights, and the split that it was trained on."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from evolens.core.card import CARD_KEY, Card
from evolens.core.errors import EvolensError
from evolens.core.runs import Run
from evolens.data.layouts.idx import is_idx, read_idx
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest, Row, find_known_path
from evolens.data.sources import resolve_root
from evolens.training.checkpoints import require_finite_weights
from evolens.training.datamodule import ImageData
from evolens.training.module import Classifier


def load_with_previous_split(
    data: ImageData, previous_card: Card, start_path: Path, earlier: str | None
) -> None:
    """Load `data` so that the model at `start_path` is not tested on its training images.

    `earlier` is --data.earlier; by default the manifest next to `start_path` gives the split.
    """
    manifest_path = Path(earlier).expanduser() if earlier else Run(start_path.parent).manifest
    rows = Manifest.read(manifest_path).rows if earlier or manifest_path.is_file() else []
    present_rows = _filter_present_rows(rows, data)
    data.settings = replace(
        data.settings,
        earlier=str(manifest_path) if earlier or present_rows else None,
        channels=data.settings.channels or previous_card.preprocessing.channels,
    )
    if present_rows:  # a data module from Python may have loaded another split already
        data.set_dataset(data.read())
    seen_count = len(set(previous_card.seen) & set(data.load().card.seen))
    if (unassigned_count := seen_count - sum(row.split != "test" for row in present_rows)) > 0:
        raise EvolensError(
            f"{start_path} was trained on {unassigned_count} of these images whose split is "
            "unknown, so they could leak into its evaluation: keep their names, and pass the "
            "manifest.csv that lists them as --data.earlier"
        )


def _filter_present_rows(rows: Sequence[Row], data: ImageData) -> Sequence[Row]:
    """Return the rows of an earlier manifest whose images are among `data`'s."""
    if not rows or (type(data).read is not ImageData.read and data.settings.root is None):
        return rows
    root, columns = resolve_root(data.settings), data.settings.columns
    listing = read_idx(root).manifest if is_idx(root) else read_layout(root, columns=columns)[0]
    paths = {row.path for row in listing.rows}
    return [row for row in rows if find_known_path(row, paths)]


def load_initial_weights(
    module: LightningModule, checkpoint: Mapping[str, Any], path: Path
) -> None:
    """Load the weights of `checkpoint`, read from `path`. Classes are matched by name."""
    weights = dict(checkpoint["state_dict"])
    if isinstance(module, Classifier) and CARD_KEY in checkpoint:
        previous_card = Card.from_json(checkpoint[CARD_KEY])
        module.card = _merge_seen_images(module.card, previous_card)
        weights |= _remap_class_rows(module, weights, previous_card.classes)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        mismatch = textwrap.shorten(str(error).partition("\n")[2], 200, placeholder=" ...")
        raise EvolensError(
            f"{path} holds another network than these settings describe ({mismatch}): keep the "
            "architecture and --data.channels unchanged, or train without --ckpt_path"
        ) from error
    require_finite_weights(module, path)


def keep_trained_network(module: Classifier, card: Card) -> None:
    """Prepare a `module` that has a network already for training on the data of `card`."""
    previous = module.card
    if (previous.classes, previous.preprocessing) != (card.classes, card.preprocessing):
        raise EvolensError(
            f"the model was built for {previous.classes} and {previous.preprocessing}, got "
            f"{card.classes} and {card.preprocessing}: pass a new model, or start from ckpt_path"
        )
    module.card = _merge_seen_images(replace(card, parameters=previous.parameters), previous)


def _merge_seen_images(card: Card, previous: Card) -> Card:
    seen = tuple(sorted({*card.seen, *previous.seen}))
    signatures = tuple(sorted({*card.signatures, *previous.signatures}))
    return replace(card, seen=seen, signatures=signatures)


def _remap_class_rows(
    module: Classifier, weights: Mapping[str, Tensor], previous_classes: Sequence[str]
) -> dict[str, Tensor]:
    """Return those `weights` that have a row per class, in the order of `module`'s classes.

    A new class keeps its initial row.
    """
    classes, initial_weights, remapped = module.card.classes, module.state_dict(), {}
    # A tensor has a row per class if its shape changes with one more class.
    probe = module.network(replace(module.card, classes=(*classes, "")), False)
    for key, probe_tensor in probe.state_dict(prefix="net.").items():
        initial, stored = initial_weights[key], weights.get(key, probe_tensor)
        stored_shape = (len(previous_classes), *initial.shape[1:])
        if probe_tensor.shape != initial.shape and stored.shape == stored_shape:
            remapped[key] = rows = initial.clone()
            for name in set(previous_classes) & set(classes):
                rows[classes.index(name)] = stored[previous_classes.index(name)]
    return remapped
