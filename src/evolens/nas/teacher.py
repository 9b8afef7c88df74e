"""A finished backbone run as the teacher of a search: its module, data and split."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from evolens.core.card import Card
from evolens.core.decision import Rule
from evolens.core.errors import EvolensError, UsageError
from evolens.core.runs import Run
from evolens.data.frames import Dataset, Frames
from evolens.data.layouts.idx import is_idx
from evolens.data.manifest import SPLITS, Manifest
from evolens.data.metadata import compute_digest
from evolens.data.run_split import load_run_split
from evolens.data.settings import DataSettings
from evolens.data.sources import resolve_root
from evolens.data.stored import StoredData
from evolens.training import checkpoints
from evolens.training.efficientnet import EfficientNetClassifier


def get_teacher_settings(run_directory: str) -> dict[str, Any]:
    """Return the settings that a search inherits from the teacher in `run_directory`."""
    data = StoredData(_open_finished_run(run_directory))
    if data.custom_class_path:
        raise UsageError(
            f"--teacher cannot use a data module of your own, and {run_directory} has "
            f"{data.custom_class_path}"
        )
    if "init_args" not in data.config.get("data", {}):
        raise _create_model_type_error(run_directory)
    # Candidates train on stored features, so the augmentation strength cannot vary between them.
    return {"data": data.config["data"]["init_args"], "strengths": [1]}


class Teacher:
    """The run in `run_directory`. `settings` must equal its data settings, except for `root`."""

    def __init__(self, run_directory: str, settings: DataSettings) -> None:
        self.run = _open_finished_run(run_directory)
        self.data = StoredData(self.run, settings.root)
        for name in (field.name for field in fields(settings)):
            actual, expected = getattr(settings, name), getattr(self.data.settings, name)
            if actual != expected:
                raise UsageError(
                    f"--teacher determines the data and the split: drop --data.{name} "
                    f"(expected {expected}, got {actual})"
                )
        module = checkpoints.load_module(self.run.best)
        if not isinstance(module, EfficientNetClassifier):
            raise _create_model_type_error(run_directory)
        self.module, self.manifest = module, Manifest.read(self.run.manifest)
        weights = b"".join(tensor.numpy().tobytes() for tensor in module.state_dict().values())
        self.fingerprint = compute_digest(weights + self.run.manifest.read_bytes())

    def load_dataset(self, height: int | None = None, width: int | None = None) -> Dataset:
        """Load the teacher's images and split at `height` x `width`, by default its own size."""
        original = self.module.card.preprocessing
        resized = replace(original, height=height or original.height, width=width or original.width)
        card = replace(self.module.card, preprocessing=resized, rule=Rule())
        splits = {split: self._load_frames(card, split) for split in SPLITS}
        root = resolve_root(self.data.settings)
        return Dataset(card, splits, self.manifest, self.fingerprint, is_idx(root))

    def _load_frames(self, card: Card, split: str) -> Frames:
        if any(row.split == split for row in self.manifest.rows):
            return self.data.load_frames(card, split)
        return load_run_split(self.run.manifest, self.data.settings, card, split)


def _open_finished_run(directory: str) -> Run:
    run = Run(Path(directory).expanduser())
    required_files = run.best, run.config, run.manifest
    if run.unfinished.exists() or not all(path.is_file() for path in required_files):
        raise EvolensError(f"--teacher must be the directory of a finished `fit`, got {directory}")
    return run


def _create_model_type_error(run_directory: str) -> UsageError:
    return UsageError(
        "--teacher must be a run of an EfficientNet or a timm backbone, as from tabs.yaml, "
        f"got {run_directory}"
    )
