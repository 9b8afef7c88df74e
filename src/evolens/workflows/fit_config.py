"""The settings of one `fit`, and how they compare with those of a stored run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule
from torch import Tensor

from evolens.training.checkpoints import FIT_RECORD_KEY
from evolens.training.monitor import Monitor
from evolens.training.run_config import RunConfig
from evolens.workflows.parsing import get_flag_values

Settings = Mapping[str, Any]  # as in config.yaml

LOCATION_FLAGS = ("--data.root", "--data.earlier")  # the fingerprint identifies the images
BUDGET_FLAGS = ("--max_escape", "--max_overkill")
_IMAGES = "the images"
_CLASS_FLAGS = ("--model", "--data", "--optimizer", "--lr_scheduler")


@dataclass(frozen=True)
class FitRecord:
    """The identity of a `fit`, as its checkpoints store it. The field names are their keys.

    Args:
        name: The name of the default run directory.
        configs: The contents of the config files.
        settings: All settings.
        images: `Dataset.fingerprint`.
        start: The absolute --ckpt_path.
    """

    name: str
    configs: list[str]
    settings: Settings
    images: str
    start: str | None

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self | None:
        """Return the stored record; None if `fit` did not write `checkpoint`."""
        return cls(**checkpoint[FIT_RECORD_KEY]) if FIT_RECORD_KEY in checkpoint else None


@dataclass(frozen=True, kw_only=True)
class FitConfig(RunConfig):
    """The parsed settings of a `fit`, with their classes instantiated.

    Args:
        module: The module to train.
        trainer_arguments: The user's keyword arguments for the Trainer.
        monitor: Selects best.ckpt; None selects the last epoch.
        checkpoint_period: Epochs between kept checkpoints.
        fold_count: --folds; 0 calibrates on the validation split.
        uploads_images: --wandb_images.
        start_path: --ckpt_path.
        start_checkpoint: Its entries; empty without one.
        earlier_manifest: --data.earlier, unless it is inherited from the checkpoint.
        config_texts: The contents of the config files.
        complete_settings: Adds the defaults of the keys that stored settings lack.
        fingerprint: `Dataset.fingerprint`; None until the data is loaded, and then not compared.
        out_of_fold_logits: The result of the folds, if choosing the recipe has computed it.
    """

    module: LightningModule
    trainer_arguments: Mapping[str, Any]
    monitor: Monitor | None
    checkpoint_period: int
    fold_count: int
    uploads_images: bool
    start_path: Path | None
    start_checkpoint: Mapping[str, Any]
    earlier_manifest: str | None
    config_texts: list[str]
    complete_settings: Callable[[Settings], Settings]
    fingerprint: str | None = None
    out_of_fold_logits: Tensor | None = None

    def create_record(self) -> FitRecord:
        """Return what this job's checkpoints store under `FIT_RECORD_KEY`."""
        start = str(self.start_path.absolute()) if self.start_path else None
        images = self.fingerprint or ""
        return FitRecord(self.name, self.config_texts, self.serialized, images, start)

    def find_differences(self, record: FitRecord) -> list[str]:
        """Return the flags, and `_IMAGES`, in which a stored `record` differs from this job."""
        differences = [] if self.fingerprint in (None, record.images) else [_IMAGES]
        expected, stored = get_flag_values(self.serialized), get_flag_values(record.settings)
        if classes := [flag for flag in _CLASS_FLAGS if stored.get(flag) != expected.get(flag)]:
            return differences + classes
        if expected.keys() - stored.keys():
            stored = get_flag_values(self.complete_settings(record.settings)) | stored
        return differences + [flag for flag, value in expected.items() if stored.get(flag) != value]

    def find_conflicts(self, record: FitRecord, is_named: bool = True) -> list[str]:
        """Return the differences that prevent resuming the training of `record`.

        A run that the user named may change its Trainer and its data's location. Any other run
        is resumed only by the identical command.
        """
        differences = self.find_differences(record)
        if not is_named:
            return differences + ["--ckpt_path"] * (record.start != self.create_record().start)
        return [
            name
            for name in differences
            if name.startswith((_IMAGES, "--folds", *_CLASS_FLAGS)) and name not in LOCATION_FLAGS
        ]
