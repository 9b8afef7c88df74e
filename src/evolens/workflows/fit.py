"""One `fit`, from settings to a finished run directory."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from evolens.core.card import CARD_KEY, Card
from evolens.core.console import stderr_console
from evolens.core.errors import EvolensError, UsageError, require
from evolens.core.runs import Run
from evolens.data.folds import HeldOutPredictions
from evolens.data.frames import Dataset
from evolens.data.stored import StoredData
from evolens.evaluation.quality_gate import ValidationSummary
from evolens.training import checkpoints, tracking
from evolens.training.accumulation import configure_accumulation
from evolens.training.calibration import calibrate_and_save
from evolens.training.callbacks import Checkpoints, History
from evolens.training.checkpoints import FIT_RECORD_KEY
from evolens.training.datamodule import ImageData
from evolens.training.devices import get_process_rank
from evolens.training.module import Classifier, get_card
from evolens.workflows.auto import choose_recipe, needs_recipe, restore_recipe
from evolens.workflows.cached_export import write_cached_export
from evolens.workflows.checkpoint_model import CheckpointModel
from evolens.workflows.cross_validation import (
    cross_validate,
    pool_training_data,
    validate_folds,
    write_training_review,
)
from evolens.workflows.fit_config import BUDGET_FLAGS, LOCATION_FLAGS, FitConfig, FitRecord
from evolens.workflows.fit_trainer import create_trainer
from evolens.workflows.lifecycle import ResultHandler, list_existing_runs, load_data, open_run
from evolens.workflows.stored_split import StoredSplit
from evolens.workflows.warm_start import (
    keep_trained_network,
    load_initial_weights,
    load_with_previous_split,
)

logger = logging.getLogger(__name__)

_RUN_VARIABLE = "EVOLENS_RUN"  # passes the directory that rank 0 chose to DDP's child processes
_INHERITED_DIRECTORY = os.environ.get(_RUN_VARIABLE)  # read before any thread here sets it


def run_fit(config: FitConfig, on_result: ResultHandler | None = None) -> Run | None:
    """Train, resume or continue, as the settings and the run directory require.

    Returns the run; None under --trainer.fast_dev_run, which writes none.
    """
    stderr_console.quiet = get_process_rank() > 0
    if _INHERITED_DIRECTORY:
        config = replace(config, output_directory=Path(_INHERITED_DIRECTORY))
    validate_folds(config)
    if needs_recipe(config):
        config = restore_recipe(config) or _choose_recipe(config)
    if config.fold_count:  # the validation images are trained on
        arguments = {**config.trainer_arguments, "limit_val_batches": 0}
        config = replace(config, monitor=None, trainer_arguments=arguments)
    dataset = cast(ImageData, config.data).load() if config.fingerprint else _load_data(config)
    config = replace(config, fingerprint=dataset.fingerprint if dataset else "")
    if config.trainer_arguments["fast_dev_run"]:
        trainer = create_trainer(config, [], [], None)
        _prepare_module(config, trainer, None)
        _train(config, trainer, None, None)
        return None
    if run := _find_budget_change(config):
        if not get_process_rank():
            logger.info(f"{run} is finished, so only its budget changes.")
            model = CheckpointModel(run.best, StoredData(run))
            model.set_budget(config.max_escape, config.max_overkill)
        return run
    validate = partial(_validate_run, config)
    with (
        open_run(config, validate, _find_start_run(config), _get_shared_run(config)) as opened,
        pool_training_data(config),
    ):
        run = opened.run
        opened.open_loggers()
        history, entries = History(run), {FIT_RECORD_KEY: asdict(config.create_record())}
        saver = Checkpoints(history, config.monitor, config.checkpoint_period, entries)
        trainer = create_trainer(config, [history, saver], opened.loggers, run.directory)
        resume_path = _find_resume_path(config, trainer, run)
        template = deepcopy(config.module) if config.fold_count else None
        is_device_count_valid = trainer.world_size == 1 or not config.fold_count
        require(is_device_count_valid, "trainer.devices", "1 with --folds", trainer.world_size)
        _prepare_module(config, trainer, resume_path)
        if trainer.is_global_zero:
            run.unfinished.touch()
            opened.write_settings(dataset, trainer.loggers)
        os.environ[_RUN_VARIABLE] = str(run.directory)
        try:
            _train(config, trainer, run, resume_path)
        finally:
            os.environ.pop(_RUN_VARIABLE, None)
        if not trainer.is_global_zero:
            return run
        if not run.last.exists():
            raise EvolensError("no epoch was trained: check --trainer.max_epochs and its limits")
        # best.ckpt is absent after a resume in a new directory with no epoch left.
        checkpoint = checkpoints.read_checkpoint(run.best if run.best.exists() else run.last)
        out_of_fold = None
        if isinstance(template, Classifier):
            dataset, out_of_fold = cross_validate(config, template, run)
        module, validation = _write_best(config, run, checkpoint, dataset, out_of_fold)
        opened.finish(validation, on_result)
        if module and dataset and not out_of_fold:
            val = dataset.splits["val"]
            tracking.log_validation(trainer.loggers, run, module, val, config.uploads_images)
        tracking.log_model(trainer.loggers, run.best)
    return run


def store_trained_module(config: FitConfig) -> Run:
    """Write a finished run for `config.module`, a Classifier that another Trainer has fitted."""
    module, data = config.module, config.data
    assert isinstance(module, Classifier)
    get_card(data)  # raises for another type of data module
    assert isinstance(data, ImageData)
    dataset = load_data(config, data, [])
    weights = config.start_checkpoint.get("state_dict") or module.state_dict()

    def require_free_run(run: Run, is_named: bool) -> None:
        if not run.is_free:
            raise EvolensError(f"{run} holds another run: choose another `out`")

    with open_run(config, require_free_run) as opened:
        opened.run.unfinished.touch()
        opened.write_settings(dataset, [])
        checkpoint = {"state_dict": weights, **module.get_checkpoint_metadata()}
        _write_best(config, opened.run, checkpoint, dataset)
    return opened.run


def _choose_recipe(config: FitConfig) -> FitConfig:
    if config.output_directory:  # refuse it before the time is spent
        _validate_run(config, Run(config.output_directory), is_named=True)
    return choose_recipe(config, _load_data)


def _load_data(config: FitConfig) -> Dataset | None:
    """Load the images: on the split of the run that continues, if there is one."""
    data, path = config.data, config.start_path
    if not isinstance(data, ImageData):
        if isinstance(config.module, Classifier):
            get_card(data)  # raises
        return None
    load_new_split = None
    if path and (card := _get_stored_card(config.start_checkpoint)):
        earlier = config.earlier_manifest
        load_new_split = partial(load_with_previous_split, data, card, path, earlier)
    held_out_splits = ("train", "val") if config.fold_count else ("val",)
    stored_splits = _iterate_stored_splits(config)
    dataset = load_data(config, data, stored_splits, load_new_split, held_out_splits)
    if isinstance(config.module, Classifier):
        config.module.check_task(dataset.card)
    return dataset


def _iterate_stored_splits(config: FitConfig) -> Iterator[StoredSplit]:
    """Yield the split of each run that this job would continue if its images match."""
    is_named = config.output_directory is not None
    runs = [run for run in list_existing_runs(config) if is_named or run.unfinished.exists()]
    candidates = [(run.last, is_named) for run in runs]
    for path, is_named in candidates + ([(config.start_path, True)] if config.start_path else []):
        checkpoint = {}
        with suppress(EvolensError):  # `_validate_run` reports a damaged checkpoint
            checkpoint = checkpoints.read_checkpoint(path)
        record = FitRecord.from_checkpoint(checkpoint)
        if not record or config.find_conflicts(record, is_named):
            continue
        # A new --data.earlier asks for another split than that of --ckpt_path.
        if path != config.start_path or "--data.earlier" not in config.find_differences(record):
            yield StoredSplit(Run(path.parent), record.images, _get_stored_card(checkpoint))


def _get_stored_card(checkpoint: Mapping[str, Any]) -> Card | None:
    return Card.from_json(checkpoint[CARD_KEY]) if CARD_KEY in checkpoint else None


def _find_budget_change(config: FitConfig) -> Run | None:
    """Return --out if it is a finished run that differs from this job only in its budget."""
    if not (config.output_directory and config.is_budget_explicit):
        return None
    if (run := Run(config.output_directory)).unfinished.exists() or not run.best.is_file():
        return None
    checkpoint = checkpoints.read_checkpoint(run.best)
    if not (record := FitRecord.from_checkpoint(checkpoint)) or CARD_KEY not in checkpoint:
        return None
    differences = config.find_differences(record)
    return run if {*BUDGET_FLAGS, *LOCATION_FLAGS}.issuperset(differences) else None


def _find_start_run(config: FitConfig) -> Run | None:
    """Return the interrupted run whose last.ckpt is --ckpt_path, if there is one."""
    if (path := config.start_path) and path == (run := Run(path.parent)).last:
        return run if run.unfinished.exists() else None
    return None


def _get_shared_run(config: FitConfig) -> Run | None:
    """Return the run that rank 0 has locked; None in rank 0."""
    if not (_INHERITED_DIRECTORY or get_process_rank()):
        return None
    if config.output_directory is None:
        raise UsageError("under torchrun or Slurm, name the run directory with --out")
    return Run(config.output_directory)


def _validate_run(config: FitConfig, run: Run, is_named: bool) -> None:
    """Raise unless `run` is free, or is an interrupted run of this job."""
    if run.is_free or (run.unfinished.exists() and not run.last.exists()):
        return
    if not run.unfinished.exists():
        raise EvolensError(
            f"{run} holds a finished run, or other files that this one would overwrite: "
            "choose another --out"
        )
    record = FitRecord(**checkpoints.read_checkpoint(run.last)[FIT_RECORD_KEY])
    if conflicts := config.find_conflicts(record, is_named):
        raise EvolensError(
            f"{run} holds an interrupted run that differs in {', '.join(conflicts)}: "
            "resume it with its own settings, or choose another --out"
        )


def _find_resume_path(config: FitConfig, trainer: Trainer, run: Run) -> Path | None:
    """Return the checkpoint whose optimizer state and schedule continue, if there is one."""
    if run.last.exists():
        return run.last
    record = FitRecord.from_checkpoint(config.start_checkpoint)
    if not record or config.find_conflicts(record):
        return None
    if config.start_checkpoint["epoch"] + 1 >= (trainer.max_epochs or -1) > 0:
        raise EvolensError(
            f"{config.start_path} has finished its training. To continue, give a new --model.lr, "
            "more --trainer.max_epochs or new images. `evolens export RUN --max_escape` changes "
            "only its budget"
        )
    return config.start_path


def _prepare_module(config: FitConfig, trainer: Trainer, resume_path: Path | None) -> None:
    """Build the network, and load the weights of `resume_path` or else of --ckpt_path."""
    module, data, path = config.module, config.data, resume_path or config.start_path
    if isinstance(module, Classifier) and isinstance(data, ImageData):
        if hasattr(module, "net") and path is None:
            keep_trained_network(module, get_card(data))
        else:
            module.build(get_card(data), fresh=path is None)
        configure_accumulation(trainer, module, data)
    if path:
        load_initial_weights(module, checkpoints.read_checkpoint(path), path)
        action = "Resuming" if resume_path else "Starting a fresh schedule from"
        logger.info(f"{action} {path}.")


def _train(config: FitConfig, trainer: Trainer, run: Run | None, resume_path: Path | None) -> None:
    try:
        trainer.fit(config.module, datamodule=config.data, ckpt_path=resume_path, weights_only=True)
    except SystemExit as system_exit:  # Lightning's form of both Ctrl-C and SIGTERM
        if run:
            logger.info(f"The finished epochs are kept in {run}; the same command resumes.")
        if system_exit.code == 1:
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:
        raise UsageError(f"these settings cannot be trained with: {error}") from None
    except torch.OutOfMemoryError:
        raise EvolensError(
            "the GPU ran out of memory: lower --data.batch_size or --data.size"
        ) from None


def _write_best(
    config: FitConfig,
    run: Run,
    checkpoint: dict[str, Any],
    dataset: Dataset | None,
    out_of_fold: HeldOutPredictions | None = None,
) -> tuple[Classifier | None, ValidationSummary | None]:
    """Store `checkpoint` as best.ckpt, calibrated if it is a Classifier, and finish the run."""
    module, validation = None, None
    if dataset and isinstance(config.module, Classifier):
        device = config.module.trainer.strategy.root_device
        module = checkpoints.restore_module(checkpoint, run.best).to(device)
        description, validation = calibrate_and_save(
            module, dataset, run.best, config, out_of_fold, checkpoint
        )
        logger.info(description)
        if out_of_fold:
            write_training_review(run, module.card, out_of_fold, dataset)
        write_cached_export(module, run.best)
    else:
        checkpoints.write_checkpoint(checkpoint, run.best)
    run.unfinished.unlink()
    return module, validation
