"""The end of a search: calibrate and test its finalists, and write its results."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.loggers import Logger

from evolens.core.files import format_csv, write_text
from evolens.core.runs import Run
from evolens.data.folds import write_out_of_fold
from evolens.data.frames import Dataset, Frames
from evolens.evaluation.comparison import COMPARISON_FILE, compare_with_teacher
from evolens.evaluation.metrics import compute_metrics
from evolens.evolution.engine import Engine
from evolens.evolution.genome import flatten_genome
from evolens.nas.callbacks import get_finalist_path
from evolens.nas.config import SearchConfig
from evolens.nas.pretrained import PretrainedContext
from evolens.nas.teacher import Teacher
from evolens.nets.base import get_input_shape
from evolens.nets.latency import measure_latency_ms
from evolens.reporting.rendering import write_page
from evolens.reporting.report import write_test_results
from evolens.reporting.search_report import (
    SECTION_FILE,
    VALIDATION_FILE,
    describe_shortfall,
    render_search_section,
)
from evolens.training import checkpoints, tracking
from evolens.training.calibration import calibrate_and_save
from evolens.training.inference import predict
from evolens.training.module import Classifier

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def write_search_artifacts(
    run: Run,
    config: SearchConfig,
    engine: Engine,
    dataset: Dataset,
    device: torch.device,
    teacher: Teacher | None,
    pretrained: PretrainedContext | None = None,
) -> list[Row]:
    """Write best.ckpt, front.csv and the report, and return the front, its winner first.

    Only this function reads the test split, after every selection has been made.
    """
    rows, winner_test, out_of_fold = [], None, None
    is_unaugmented = pretrained and pretrained.plan.view_count == 1
    if pretrained:
        pretrained.verify_latencies(engine.journal)
    for index, candidate in enumerate(engine.select_finalists()):
        job = candidate.result.job
        path = get_finalist_path(run, job)
        module = checkpoints.load_module(path).to(device)
        if pretrained:  # each finalist has its own input size
            dataset, out_of_fold = pretrained.load_finalist_data(job)
        test, val = dataset.splits["test"], dataset.splits["val"]
        calibration = calibrate_and_save(module, dataset, path, config, out_of_fold)
        accuracy = None
        if len(test):
            predictions = predict(module.net, test.pixels)
            accuracy = compute_metrics(module.card, predictions, test.targets, test.groups).top1
            winner_test = winner_test or (module.card, predictions, test)
        if index == 0:
            logger.info(calibration.description)
            checkpoint = checkpoints.read_checkpoint(path)
            checkpoints.write_checkpoint(checkpoint, run.best)
            checkpoints.write_checkpoint(checkpoint, run.last)
            if out_of_fold:
                write_out_of_fold(run, out_of_fold)
            if not len(test):
                held_out = out_of_fold or (predict(module.net, val.pixels), val.targets, val.groups)
                metrics = compute_metrics(module.card, *held_out).to_dict()
                write_text(run.directory / VALIDATION_FILE, json.dumps(metrics, indent=2) + "\n")
        # Report the latency that was compared with --max_latency_ms, if there is one.
        latency = engine.journal.latencies.get(job.genome)
        latency = latency or measure_latency_ms(module.net, get_input_shape(module.card))
        rows.append(
            {
                "genome": str(flatten_genome(candidate.genome)),
                "parameters": candidate.costs.parameters,
                "macs": candidate.costs.macs,
                "latency_ms": round(latency, 4),
                "val_loss": round(candidate.result.loss, 5),
                "val_accuracy": round(candidate.result.accuracy, 5),
                "test_accuracy": accuracy and round(accuracy, 5),
                "augment": job.policy or ("none" if is_unaugmented else config.data.policy),
                "strength": job.strength,
                "epochs": round(candidate.result.images / engine.budget.train_size, 1),
                "checkpoint": path.name,
            }
        )
    write_text(run.front, format_csv([rows[0], *(row.values() for row in rows)]))
    comparison = _write_comparison(run, teacher, dataset, rows[0], device) if teacher else None
    section = render_search_section(engine, rows, comparison)
    write_text(run.directory / SECTION_FILE, section)
    if winner_test:
        write_test_results(run.directory, *winner_test, dataset.card.origin, extra_html=section)
    else:
        page = run.directory / "report.html"
        write_page(page, "search_alone.html", origin=dataset.card.origin, section=section)
    if shortfall := describe_shortfall(engine):
        logger.warning(shortfall)
    return rows


def _write_comparison(
    run: Run, teacher: Teacher, dataset: Dataset, winner: Row, device: torch.device
) -> Row:
    """Score the teacher and the winner alike, and store the comparison."""
    split = "test" if len(dataset.splits["test"]) else "val"

    def compute_scores(module: Classifier, frames: Frames, latency: float) -> Row:
        predictions = predict(module.net, frames.pixels, device)
        metrics = compute_metrics(module.card, predictions, frames.targets, frames.groups)
        return metrics.to_dict() | {"latency_ms": latency}

    card = teacher.module.card
    latency = round(measure_latency_ms(teacher.module.net, get_input_shape(card)), 3)
    teacher_scores = compute_scores(teacher.module, teacher.data.load_frames(card, split), latency)
    winner_scores = compute_scores(
        checkpoints.load_module(run.best), dataset.splits[split], winner["latency_ms"]
    )
    comparison = compare_with_teacher(teacher_scores, winner_scores, split)
    write_text(run.directory / COMPARISON_FILE, json.dumps(comparison, indent=2) + "\n")
    return comparison


def log_tables(loggers: Sequence[Logger], engine: Engine, front: Sequence[Row]) -> None:
    """Log the candidates, the front and the winner's validation scores."""
    columns = ["genome", "parameters", "macs", "val_loss", "val_accuracy"]
    evolved = [(candidate.result, candidate.costs) for candidate in engine.get_evolved()]
    candidates = [[r.job.genome, *costs[:2], r.loss, r.accuracy] for r, costs in evolved]
    tracking.log_table(loggers, "candidates", columns, candidates)
    tracking.log_table(loggers, "front", list(front[0]), [list(row.values()) for row in front])
    scores = {"val_loss": front[0]["val_loss"], "val_top1": front[0]["val_accuracy"]}
    for experiment_logger in loggers:
        experiment_logger.log_metrics(scores, step=len(engine.journal.generations))
