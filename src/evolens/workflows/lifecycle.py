"""The lifecycle that `fit` and `search` share: data, run directory, lock, config and loggers."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from lightning.pytorch.loggers import Logger

from evolens.core.errors import EvolensError
from evolens.core.runs import Run, RunLockedError, iterate_default_runs
from evolens.data.frames import Dataset
from evolens.data.sources import describe_origin
from evolens.evaluation.escape_budget import check_budget
from evolens.evaluation.quality_gate import ValidationSummary
from evolens.training import tracking
from evolens.training.datamodule import ImageData
from evolens.training.run_config import RunConfig
from evolens.workflows.stored_split import StoredSplit, restore_split, write_split

logger = logging.getLogger(__name__)

# Raises EvolensError unless the job can use a run. The flag is true if the user named the run.
RunValidator = Callable[[Run, bool], None]


class RunResult(NamedTuple):
    """A finished run. `validation` is None for a module without a decision rule."""

    run: Run
    validation: ValidationSummary | None


ResultHandler = Callable[[RunResult], None]


@dataclass(frozen=True)
class OpenRun:
    """A run directory that this process writes to."""

    run: Run
    config: RunConfig
    _lock_stack: ExitStack
    _logger_stack: ExitStack
    loggers: list[Logger] = field(default_factory=list)

    def open_loggers(self) -> None:
        """Fill `loggers`. They are closed when the block of `open_run` ends."""
        context = tracking.open_loggers(self.run, self.config.wandb)
        self.loggers.extend(self._logger_stack.enter_context(context))

    def write_settings(self, dataset: Dataset | None, loggers: Iterable[Logger]) -> None:
        """Store the settings and the split of `dataset`, and log the settings to `loggers`."""
        settings, data = dict(self.config.serialized), self.config.data
        self.run.write_config(settings)
        if dataset and isinstance(data, ImageData):
            write_split(self.run, dataset, data, self.config.is_data_object)
        for experiment_logger in loggers:
            experiment_logger.log_hyperparams(settings)

    def finish(self, validation: ValidationSummary | None, on_result: ResultHandler | None) -> None:
        """Unlock the run and report it, before the loggers' uploads, which can be slow."""
        self._lock_stack.close()
        if on_result:
            on_result(RunResult(self.run, validation))


@contextmanager
def open_run(
    config: RunConfig,
    validate: RunValidator,
    named_run: Run | None = None,
    shared_run: Run | None = None,
) -> Iterator[OpenRun]:
    """Lock and yield --out, or else the first directory that `validate` accepts.

    Args:
        config: The job's settings.
        validate: Called with the lock held.
        named_run: Tried before the default directories.
        shared_run: Locked by another process of this job, and so used as it is.
    """
    with ExitStack() as logger_stack, ExitStack() as lock_stack:
        run = shared_run or _acquire_run_directory(config, validate, named_run, lock_stack)
        yield OpenRun(run, config, lock_stack, logger_stack)


def _acquire_run_directory(
    config: RunConfig, validate: RunValidator, named_run: Run | None, lock_stack: ExitStack
) -> Run:
    default_runs = iterate_default_runs(config.name)
    if config.output_directory:
        named_run = Run(config.output_directory)
    while True:
        run = named_run or next(default_runs)
        try:
            lock_stack.enter_context(run.acquire_lock())
            validate(run, run is named_run)
            return run
        except EvolensError as error:
            lock_stack.close()
            if config.output_directory or (named_run and isinstance(error, RunLockedError)):
                raise
            if run.unfinished.exists():
                logger.info(f"Not resuming: {error}")
        named_run = None


def list_existing_runs(config: RunConfig) -> list[Run]:
    """Return the runs that the job may resume: --out, or the default directories in use."""
    if config.output_directory:
        return [Run(config.output_directory)]
    return list(takewhile(lambda run: not run.is_free, iterate_default_runs(config.name)))


def load_data(
    config: RunConfig,
    data: ImageData,
    stored_splits: Iterable[StoredSplit],
    load_new_split: Callable[[], object] | None = None,
    held_out_splits: Iterable[str] = ("val",),
) -> Dataset:
    """Load `data`, and verify that its validation split supports the escape budget.

    Args:
        config: The job's settings.
        data: The job's data module.
        stored_splits: Of the runs that the job may resume. The first whose images match is used.
        load_new_split: Loads `data` if none matches, in place of its own `load`.
        held_out_splits: The splits on which the decision rule will be fitted.
    """
    if type(data).read is ImageData.read and not config.is_data_object:
        hint = "" if data.settings.root else " For your own images, add --data.root DIR."
        logger.info(f"Data: {describe_origin(data.settings)}.{hint}")
    if not any(restore_split(data, *split) for split in stored_splits) and load_new_split:
        load_new_split()
    dataset = data.load()
    held_out = [dataset.splits[split] for split in held_out_splits]
    targets = np.concatenate([frames.targets for frames in held_out])
    groups = np.concatenate([frames.groups for frames in held_out])
    check_budget(dataset.card, targets, groups, config.max_escape, config.max_overkill)
    counts = ", ".join(f"{len(frames)} {split}" for split, frames in dataset.splits.items())
    logger.info(f"{len(dataset.card.classes)} classes; {counts}.")
    return dataset
