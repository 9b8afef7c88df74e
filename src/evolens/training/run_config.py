"""The settings that a `fit` and a `search` have in common."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from evolens.evaluation.calibration import RescueMode
from evolens.training.datamodule import ImageData
from evolens.training.tracking import Wandb


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of a run's lifecycle.

    Args:
        name: The name of the default run directory.
        output_directory: --out.
        data: The data module; None if the LightningModule supplies its own data.
        is_data_object: Whether `data` came from Python, so that no later process can recreate it.
        max_escape: The escape budget, as a fraction.
        max_overkill: The overkill budget, as a fraction.
        is_budget_explicit: Whether the user set --max_escape, to a fraction or to off.
        rescue: The rescue rule.
        wandb: The W&B mode.
        serialized: All settings, as config.yaml stores them.
    """

    name: str
    output_directory: Path | None
    data: LightningDataModule | None
    is_data_object: bool
    max_escape: float | None
    max_overkill: float | None
    is_budget_explicit: bool
    rescue: RescueMode
    wandb: Wandb
    serialized: Mapping[str, Any]


def get_data_arguments(data: ImageData) -> dict[str, Any]:
    """Return the arguments of an `ImageData` that batches and augments like `data`."""
    names = ("batch_size", "augment", "strength", "balance", "epoch_fraction")
    arguments = {name: getattr(data, name) for name in names}
    return arguments | {"transform": data.transforms or None} | asdict(data.settings)
