"""Experiment tracking: always TensorBoard, and W&B on request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from evolens.core.runs import Run
from evolens.data.frames import Frames
from evolens.training.devices import get_process_rank
from evolens.training.module import Classifier
from evolens.training.wandb_logger import FaultTolerantWandbLogger, import_wandb

Wandb = Literal["off", "online", "offline"] | bool  # YAML reads a bare off as false


@contextmanager
def open_loggers(run: Run, wandb: Wandb) -> Iterator[list[Logger]]:
    """Yield the loggers of `run`, and close them when the block ends. Only rank 0 logs to W&B.

    Closing waits for W&B's uploads, so leave the block after the run is unlocked and its result is
    reported.
    """
    loggers: list[Logger] = [
        TensorBoardLogger(run.directory, name="tensorboard", version="", default_hp_metric=False)
    ]
    if wandb not in ("off", False) and get_process_rank() == 0:
        loggers.append(FaultTolerantWandbLogger(run, online=wandb != "offline"))
    succeeded = False
    try:
        yield loggers
        succeeded = True
    finally:
        for logger in loggers:
            logger.finalize("success" if succeeded else "failed")
        if wandb_logger := _find_wandb_logger(loggers):
            wandb_logger.finish(succeeded)


def log_table(
    loggers: Sequence[Logger], name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    """Log a table to W&B, if it is enabled."""
    if wandb_logger := _find_wandb_logger(loggers):
        create_table = partial(import_wandb().Table, list(columns), [list(row) for row in rows])
        wandb_logger.upload(lambda: wandb_logger.log_media({name: create_table()}))


def log_model(loggers: Sequence[Logger], checkpoint: Path) -> None:
    """Log a checkpoint to W&B as an artifact, if it is enabled."""
    if wandb_logger := _find_wandb_logger(loggers):
        name = f"model-{wandb_logger.version}"
        wandb_logger.upload(lambda: wandb_logger.experiment.log_artifact(checkpoint, name, "model"))


def log_validation(
    loggers: Sequence[Logger], run: Run, module: Classifier, val: Frames, include_images: bool
) -> None:
    """Log the trained model's metrics and report on the split `val` to W&B, if it is enabled."""
    if wandb_logger := _find_wandb_logger(loggers):
        wandb_logger.upload(lambda: wandb_logger.log_validation(run, module, val, include_images))


def _find_wandb_logger(loggers: Sequence[Logger]) -> FaultTolerantWandbLogger | None:
    matches = (logger for logger in loggers if isinstance(logger, FaultTolerantWandbLogger))
    return next(matches, None)
