"""The Trainers of a `fit`: the user's arguments, with the defaults that a run needs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import Logger

from evolens.core.console import stderr_console
from evolens.core.errors import UsageError
from evolens.training.callbacks import ProcessTermination
from evolens.training.devices import (
    select_cluster_plugins,
    select_device,
    select_precision,
    validate_world_size,
    warn_about_unusable_gpu,
)
from evolens.training.micro_batches import MicroBatchWeighting
from evolens.workflows.fit_config import FitConfig


def create_trainer(
    config: FitConfig, callbacks: list[Callback], loggers: list[Logger], directory: Path | None
) -> Trainer:
    """Create the Trainer, with `callbacks` and `loggers` in addition to the user's."""
    given = config.trainer_arguments
    if given["enable_checkpointing"] is False and directory:
        raise UsageError("a run needs its checkpoints: use --checkpoint_every 0 to keep fewer")
    has_progress_bar = stderr_console.is_terminal and given["enable_progress_bar"] is not False
    progress_bars = [RichProgressBar(console_kwargs={"stderr": True})] if has_progress_bar else []
    if given["accelerator"] == "auto":
        warn_about_unusable_gpu()
    callbacks = [*progress_bars, MicroBatchWeighting(), ProcessTermination(), *callbacks]
    options = {
        "callbacks": _convert_to_list(given["callbacks"]) + callbacks,
        "logger": loggers + _convert_to_list(given["logger"]),
        "plugins": select_cluster_plugins(given["plugins"]),
        "default_root_dir": directory,
        "precision": given["precision"] or select_precision(select_device(given["accelerator"])),
        "enable_progress_bar": has_progress_bar,
        "enable_model_summary": bool(given["enable_model_summary"]),
        "num_sanity_val_steps": given["num_sanity_val_steps"] or 0,
    }
    try:
        trainer = Trainer(**{**given, **options})
    except (MisconfigurationException, ValueError) as error:
        raise UsageError(f"the --trainer settings cannot be used: {error}") from None
    validate_world_size(trainer)
    return trainer


def create_fold_trainer(config: FitConfig) -> Trainer:
    """Create a Trainer that logs and writes nothing, without the user's callbacks."""
    options = {"callbacks": None, "logger": False, "enable_checkpointing": False}
    arguments = {**config.trainer_arguments, **options}
    return create_trainer(replace(config, trainer_arguments=arguments), [], [], None)


def _convert_to_list(value: Any) -> list[Any]:
    """Return the objects of a Trainer argument that takes one, a list, a bool or None."""
    if isinstance(value, bool | None):
        return []
    return value if isinstance(value, list) else [value]
