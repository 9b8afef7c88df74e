"""One `search`, from settings to a finished run directory."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, cast

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from evolens.core.errors import EvolensError, UsageError
from evolens.core.runs import Run
from evolens.data.frames import Dataset
from evolens.data.stored import StoredData
from evolens.evaluation.escape_budget import check_budget
from evolens.evaluation.quality_gate import ValidationSummary
from evolens.evolution.costs import Problem
from evolens.evolution.driver import Callback, Workers, create_clock, run_engine
from evolens.evolution.engine import Engine, get_changed_budget
from evolens.evolution.genome import CLASSIC, EXTENDED
from evolens.evolution.journal import Journal
from evolens.evolution.stem_engine import StemEngine
from evolens.evolution.workers import LocalWorkers
from evolens.nas.callbacks import Curves, Finalists, Progress
from evolens.nas.config import FINGERPRINT_KEY, SearchConfig
from evolens.nas.distillation import DistillationContext
from evolens.nas.evaluator import Evaluator
from evolens.nas.pretrained import PretrainedContext, open_pretrained_context, validate_journal
from evolens.nas.stem_plan import find_reason_for_scratch, survey_search_data
from evolens.nas.teacher import Teacher
from evolens.nets.base import get_input_shape
from evolens.runtime.inspector import count_usable_cores
from evolens.training import checkpoints, tracking
from evolens.training.devices import create_local_trainer, select_device, warn_about_unusable_gpu
from evolens.training.genome import GenomeClassifier
from evolens.training.process import configure_process
from evolens.workflows.lifecycle import (
    OpenRun,
    ResultHandler,
    list_existing_runs,
    load_data,
    open_run,
)
from evolens.workflows.search_results import log_tables, write_search_artifacts
from evolens.workflows.stored_split import StoredSplit

logger = logging.getLogger(__name__)

_MAX_CPU_WORKERS = 16  # each holds its own copy of torch and of the images
_WORKERS_PER_GPU = 4  # one small network leaves a GPU mostly idle
_MAX_WORKER_FEATURE_BYTES = 6e9  # of the copies that all workers hold

StemContext = DistillationContext | PretrainedContext | None  # None: a search from scratch


def run_search(
    config: SearchConfig, start_time: float, on_result: ResultHandler | None = None
) -> Run:
    """Start, resume or extend a search. `start_time` is the command's, by `time.monotonic`."""
    configure_process()
    data = config.data
    if teacher := Teacher(config.teacher, data.settings) if config.teacher else None:
        data.set_dataset(teacher.load_dataset())
    stored_splits = [] if teacher else _iterate_stored_splits(config)
    dataset = load_data(config, data, stored_splits, held_out_splits=("train", "val"))
    GenomeClassifier.check_task(dataset.card)
    survey = None if teacher else survey_search_data(config)
    if survey is None or find_reason_for_scratch(config, survey):
        _check_validation_split(config)
    identity = config.get_identity(dataset.fingerprint)
    with open_run(config, partial(_validate_run, config, identity)) as opened:
        run, stored = opened.run, StoredData(opened.run).config
        journal = config.read_journal(run.journal)
        # A run keeps its own budgets, and a new one inherits its teacher's.
        defaults = stored or (teacher.data.config if teacher else {})
        budgets: dict[str, Any] = {key: defaults.get(key) for key in ("max_escape", "max_overkill")}
        if not config.is_budget_explicit:
            config = replace(config, **budgets, serialized={**config.serialized, **budgets})
            opened = replace(opened, config=config)
        is_finished = journal.done and not get_changed_budget(config.settings, journal)
        stored_rule = *budgets.values(), stored.get("rescue", "auto")
        if is_finished and stored_rule == (config.max_escape, config.max_overkill, config.rescue):
            logger.info(f"{run} is finished. More --minutes or --generations would extend it.")
            opened.finish(_read_validation(run), on_result)
            return run
        clock = create_clock(journal.elapsed + time.monotonic() - start_time)
        device, context = _select_device(config), cast(StemContext, None)
        if teacher:
            context = DistillationContext(teacher, config, journal, device)
            dataset = context.dataset
        elif survey:
            context = open_pretrained_context(config, survey, journal, run, device)
        pretrained = context if isinstance(context, PretrainedContext) else None
        if not (pretrained and pretrained.plan.fold_count):
            _check_validation_split(config)
        if pretrained:  # by `folds`, other commands know that the finalists trained on "val"
            choices = {"pretrained": True, "folds": pretrained.plan.fold_count}
            config = replace(config, serialized={**config.serialized, **choices})
            opened = replace(opened, config=config)
        engine = _create_engine(config, dataset, context, journal, clock())
        write_artifacts = partial(
            write_search_artifacts, run, config, engine, dataset, device, teacher, pretrained
        )
        if is_finished:
            logger.info(f"{run} is finished, so only its decision rule changes.")
            write_artifacts()
            run.write_config(dict(config.serialized))
            opened.finish(_read_validation(run), on_result)
            return run
        logger.info(f"{'Resuming' if journal.results else 'Searching in'} {run}.")
        if pretrained:
            logger.info(pretrained.describe())
        opened.open_loggers()
        opened.write_settings(dataset, opened.loggers)
        try:
            _evolve(opened, config, dataset, context, engine, clock)
            front = write_artifacts()
        except KeyboardInterrupt, SystemExit:
            logger.info(f"The finished trainings are kept in {run}; the same command resumes.")
            raise
        journal.append("done", clock())
        opened.finish(_read_validation(run), on_result)
        log_tables(opened.loggers, engine, front)
        tracking.log_model(opened.loggers, run.best)
    return run


def _iterate_stored_splits(config: SearchConfig) -> Iterator[StoredSplit]:
    """Yield the split of each search that this job would continue if its images match."""
    for run in list_existing_runs(config):
        journal = config.read_journal(run.journal)
        fingerprint = journal.identity and journal.identity[FINGERPRINT_KEY]
        if fingerprint and not journal.find_differences(config.get_identity(fingerprint)):
            yield StoredSplit(run, str(fingerprint))


def _validate_run(
    config: SearchConfig, identity: Mapping[str, Any], run: Run, is_named: bool
) -> None:
    """Raise unless `run` is free, or is a search with `identity`."""
    if not (run.is_free or run.journal.exists()):
        raise EvolensError(f"{run} holds a run that is not a search: choose another --out")
    validate_journal(config, journal := config.read_journal(run.journal))
    journal.start(identity)


def _check_validation_split(config: SearchConfig) -> None:
    """Raise unless the validation split alone supports the escape or overkill budget."""
    card, val = config.data.load().card, config.data.load().splits["val"]
    check_budget(card, val.targets, val.groups, config.max_escape, config.max_overkill)


def _read_validation(run: Run) -> ValidationSummary | None:
    return checkpoints.get_validation_summary(checkpoints.read_checkpoint(run.best))


def _select_device(config: SearchConfig) -> torch.device:
    """Return the device for the work that this process does itself."""
    return select_device("auto" if config.cluster else config.trainer_arguments["accelerator"])


def _create_engine(
    config: SearchConfig, dataset: Dataset, context: StemContext, journal: Journal, elapsed: float
) -> Engine:
    distillation = context if isinstance(context, DistillationContext) else None
    training_data = distillation.features if distillation else dataset
    settings, model, card = config.settings, config.model_arguments, training_data.card
    space = CLASSIC if settings.space == "classic" else EXTENDED
    layer_options = model["padding"], model["batch_norm"]
    problem = Problem(get_input_shape(card), len(card.classes), space, *layer_options)
    reserved_seconds = 3 + 0.8 * settings.minutes  # to calibrate, test and report
    if distillation:
        problem = replace(problem, stem=distillation.costs)
        reserved_seconds += distillation.finalization_seconds
    if isinstance(context, PretrainedContext):
        return StemEngine(
            replace(settings, short_images=settings.short_images or context.short_images),
            context.plan.fold_count,
            problem=context.extend_problem(problem),
            train_size=context.train_size,
            journal=journal,
            elapsed=elapsed,
            finalization_seconds=3 + context.finalization_seconds,
            epochs=config.epochs,
        )
    train_size = len(training_data.splits["train"])
    # Nothing in the files says whether mirroring keeps the labels, so the trial measures it.
    is_policy_inferred = config.data.augment is None and not config.data.transforms
    policies = ["objects"] if is_policy_inferred else []
    return Engine(
        settings, problem, train_size, journal, elapsed, reserved_seconds, config.epochs, policies
    )


def _evolve(
    opened: OpenRun,
    config: SearchConfig,
    dataset: Dataset,
    context: StemContext,
    engine: Engine,
    clock: Callable[[], float],
) -> None:
    """Run `engine` to its end on the workers."""
    if isinstance(context, PretrainedContext):
        finalists: Callback = context
    else:
        finalists = Finalists(opened.run, dataset.card, config.model_arguments, context)
    curves = Curves(opened.run, opened.loggers, engine)
    with (
        closing(Progress()) as progress,
        closing(start_workers(config, dataset, context)) as workers,
    ):
        run_engine(engine, workers, clock, [finalists, curves, progress])


def start_workers(config: SearchConfig, dataset: Dataset, context: StemContext = None) -> Workers:
    """Connect to --cluster, or else start processes on this machine's cores or GPUs."""
    configure_process()
    splits = {split: dataset.splits[split] for split in ("train", "val")}
    training_data = replace(dataset, splits=splits, manifest=None)  # workers get no test image
    trainer = config.trainer_arguments | {"devices": 1}
    evaluator = Evaluator(training_data, config.model_arguments, config.data_arguments, trainer)
    feature_bytes = 1
    if isinstance(context, DistillationContext):
        targets = context.distillation_targets
        evaluator = replace(evaluator, dataset=context.features, distillation_targets=targets)
    elif context:
        evaluator = context.create_evaluator(trainer)
        feature_bytes = sum(frames.pixels.nbytes for frames in evaluator.features.values())
    if config.cluster:
        from evolens.nas.cluster import ClusterWorkers

        return ClusterWorkers(config.cluster, evaluator)
    if config.trainer_arguments["accelerator"] == "auto":
        warn_about_unusable_gpu()
    try:
        probe = create_local_trainer(
            **config.trainer_arguments, devices=config.devices, barebones=True
        )
    except (MisconfigurationException, ValueError) as error:
        raise UsageError(f"the --trainer settings cannot be used: {error}") from None
    gpus = [] if probe.strategy.root_device.type == "cpu" else probe.device_ids
    worker_devices: list[Any] = [[gpu] for gpu in gpus] or [1]
    max_count = _WORKERS_PER_GPU * len(gpus) or _MAX_CPU_WORKERS
    max_count = min(max_count, max(1, int(_MAX_WORKER_FEATURE_BYTES / feature_bytes)))
    count = config.worker_count or max(len(gpus), min(max_count, count_usable_cores()))
    evaluators = (replace(evaluator, trainer=trainer | {"devices": d}) for d in worker_devices)
    return LocalWorkers(list(islice(cycle(evaluators), count)))
