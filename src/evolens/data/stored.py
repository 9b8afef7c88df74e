"""The data of a finished run, as its directory records it."""

import logging
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from jsonargparse import ArgumentError, ArgumentParser

from evolens.core.card import Card
from evolens.core.errors import EvolensError
from evolens.core.files import write_atomically
from evolens.core.runs import OBJECTS_KEY, Run, import_class, read_config_text
from evolens.data.cache import FrameCache, open_cache
from evolens.data.frames import Dataset, Frames
from evolens.data.manifest import Manifest, Row
from evolens.data.metadata import ImageMetadata
from evolens.data.pipeline import relocate_path
from evolens.data.run_split import load_run_split
from evolens.data.settings import DataSettings
from evolens.data.signatures import encode_signatures
from evolens.data.sources import resolve_root

logger = logging.getLogger(__name__)

_MOVE_SAMPLE_COUNT = 20  # training images that identify a moved data set
_STORED_TRAIN_COUNT = 3000  # training images in frames.npz: as many as calibration reads
_FRAME_FIELDS = ("pixels", "labels", "groups", "paths", "doubtful")
_IMAGE_DATA_CLASS = "evolens.training.datamodule.ImageData"
# The data modules that their settings describe completely, with the settings that each fixes.
BUILTIN_DATA_CLASSES: dict[str, dict[str, Any]] = {
    _IMAGE_DATA_CLASS: {},
    "evolens.training.builtin_data.MNISTDataModule": {"builtin": "mnist"},
    "evolens.training.builtin_data.TabDataModule": {"builtin": "tabs"},
}


class StoredData:
    """A run's splits. `root` is the new location of its images, if they have moved."""

    def __init__(self, run: Run, root: str | None = None) -> None:
        self.run, self.root = run, root

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's config.yaml; empty for a model outside its run directory."""
        if not self.run.config.is_file():
            return {}
        return yaml.safe_load(read_config_text(self.run.config)) or {}

    @property
    def data_class_path(self) -> str:
        """The import path of the class in the run's `data` section."""
        return str(self.config.get("data", {}).get("class_path", _IMAGE_DATA_CLASS))

    @property
    def data_arguments(self) -> dict[str, Any]:
        """The arguments of that class, as stored."""
        section = self.config.get("data", {})
        return dict(section.get("init_args", {}) if "class_path" in section else section)

    @property
    def settings(self) -> DataSettings:
        """The run's data settings. `root` replaces only a stored root that no longer exists."""
        field_names = {field.name for field in fields(DataSettings)}
        arguments = self.data_arguments | BUILTIN_DATA_CLASSES.get(self.data_class_path, {})
        settings = DataSettings(**{key: arguments[key] for key in field_names & arguments.keys()})
        has_moved = self.root and settings.root and not Path(settings.root).exists()
        return replace(settings, root=self.root) if has_moved else settings

    @property
    def custom_class_path(self) -> str | None:
        """The import path of the user's data module, if the run had one."""
        if self.run.frames.is_file():
            return str(self.config.get(OBJECTS_KEY, {}).get("data", self.data_class_path))
        return None if self.data_class_path in BUILTIN_DATA_CLASSES else self.data_class_path

    def is_rooted_at(self, root: str) -> bool:
        """Return whether `root` is the root in `settings`."""
        if (own_root := self.settings.root) is None:
            return False
        return Path(root).expanduser().resolve() == Path(own_root).expanduser().resolve()

    def contains_training_images(self, card: Card) -> bool:
        """Return whether a sample of the training images is at the root, under their old names."""
        rows = self._read_seen_rows()
        sample = rows[:: max(1, len(rows) // _MOVE_SAMPLE_COUNT)]
        with open_cache(resolve_root(self.settings), card.preprocessing.bit_depth) as cache:
            return 2 * len(self._select_unchanged(sample, card, cache)) > len(sample)

    def restore_signatures(self, card: Card) -> Card:
        """Return `card`, with signatures computed from the run's images if it predates them."""
        if card.signatures or not card.seen:
            return card
        if (rows := self._read_seen_rows()) and (root := resolve_root(self.settings)).exists():
            with open_cache(root, card.preprocessing.bit_depth) as cache:
                if rows := self._select_unchanged(rows, card, cache):
                    thumbnails = (cache.read_thumbnail(row.path) for row in rows)
                    signatures = encode_signatures(thumbnails, (row.group for row in rows))
                    return replace(card, signatures=signatures)
        logger.info(
            "This model has no image signatures and its training images are not available, so "
            "only exact copies of them are recognized. Test it in its run directory, or retrain."
        )
        return card

    def load_frames(self, card: Card, split: str) -> Frames:
        """Load the images of `split`, which must not be empty."""
        if self.run.frames.is_file():
            frames = _read_frames(self.run, split)
        elif self.custom_class_path:
            frames = self._load_custom_split(self.custom_class_path, card, split)
        elif (root := self.settings.root) and not Path(root).expanduser().exists():
            raise EvolensError(f"{root} does not exist: give the run's images with --data.root")
        elif self.run.manifest.is_file():
            frames = load_run_split(self.run.manifest, self.settings, card, split)
        else:
            raise EvolensError(
                f"the run's {split} images are required, and {self.run.directory} has no "
                "manifest.csv: keep the model in its run directory, or score it on other images "
                "with --data.root"
            )
        if not len(frames):
            raise EvolensError(f"the run has no {split} images: give some with --data.root")
        return frames

    def _read_seen_rows(self) -> list[Row]:
        rows = Manifest.read(self.run.manifest).rows if self.run.manifest.is_file() else []
        return [row for row in rows if row.split != "test"]

    def _select_unchanged(self, rows: list[Row], card: Card, cache: FrameCache) -> list[Row]:
        """Return the relocated `rows` whose files have a digest in `card.seen`."""
        root, seen = resolve_root(self.settings), set(card.seen)
        paths = [relocate_path(row.path, root) for row in rows]
        return [
            row._replace(path=path)
            for row, path, metadata in zip(rows, paths, cache.scan(paths, None), strict=True)
            if isinstance(metadata, ImageMetadata) and metadata.digest in seen
        ]

    def _load_custom_split(self, class_path: str, card: Card, split: str) -> Frames:
        parser = ArgumentParser(exit_on_error=False)
        module_class = import_class(class_path, "the run's data")
        parser.add_class_arguments(module_class, "data", fail_untyped=False)
        try:  # an argument may itself be a class_path, such as that of a torch Dataset
            arguments = parser.parse_object({"data": self.data_arguments})
            data_module = parser.instantiate(arguments).data
        except (ArgumentError, ValueError) as error:
            raise EvolensError(f"the run's {class_path} cannot be created: {error}") from error
        # A warm-started run inherits its split and channel count from the initial model.
        data_module.settings = replace(
            data_module.settings,
            root=self.settings.root,
            earlier=str(self.run.manifest) if self.run.manifest.is_file() else None,
            channels=card.preprocessing.channels,
        )
        dataset = data_module.load()
        if dataset.card.classes != card.classes:
            raise EvolensError(
                f"{class_path} now gives other classes than the model's: expected "
                f"{list(card.classes)}, got {list(dataset.card.classes)}"
            )
        frames: Frames = dataset.splits[split]
        return frames


def write_frames(run: Run, dataset: Dataset) -> None:
    """Store the validation and test images of `dataset`, and a sample of its training images."""
    arrays: dict[str, Any] = {}
    for split, frames in dataset.splits.items():
        count = _STORED_TRAIN_COUNT if split == "train" else len(frames)
        indices = np.sort(np.random.default_rng(0).permutation(len(frames))[:count])
        doubtful = np.zeros(len(frames), bool) if frames.doubtful is None else frames.doubtful
        columns = frames.pixels, frames.labels, frames.groups, np.array(frames.paths, str), doubtful
        for name, column in zip(_FRAME_FIELDS, columns, strict=True):
            arrays[f"{split}_{name}"] = column[indices]
        if frames.label_matrix is not None:
            arrays[f"{split}_label_matrix"] = frames.label_matrix[indices]
    with write_atomically(run.frames) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def _read_frames(run: Run, split: str) -> Frames:
    try:
        with np.load(run.frames) as arrays:
            pixels, labels, groups, paths, doubtful = (
                arrays[f"{split}_{name}"] for name in _FRAME_FIELDS
            )
            label_matrix = arrays.get(f"{split}_label_matrix")
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise EvolensError(f"{run.frames} is damaged ({error}): restore the file") from error
    return Frames(pixels, labels, groups, paths.tolist(), doubtful, label_matrix=label_matrix)
