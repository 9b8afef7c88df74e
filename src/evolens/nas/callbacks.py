"""The callbacks of a search: the live table, the curves and the finalists' weights."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from rich.live import Live
from rich.table import Table

from evolens.core.card import Card
from evolens.core.console import stderr_console
from evolens.core.files import format_csv, write_progress_file
from evolens.core.formatting import format_count
from evolens.core.runs import Run
from evolens.evolution.driver import Callback
from evolens.evolution.engine import Engine
from evolens.evolution.genome import flatten_genome, parse_genome
from evolens.evolution.history import Generation, summarize_generations
from evolens.evolution.jobs import Job, Result
from evolens.evolution.selection import get_sort_key
from evolens.nas.distillation import DistillationContext
from evolens.training import checkpoints
from evolens.training.genome import GenomeClassifier

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60  # between log lines within one stage


def get_finalist_path(run: Run, job: Job) -> Path:
    """Return the path of the checkpoint that the final training `job` produces."""
    return run.directory / f"front-{job.key}.ckpt"


@dataclass
class Finalists(Callback):
    """Writes a finalist's checkpoint before the journal records its result."""

    run: Run
    card: Card
    model_arguments: dict[str, Any]
    distillation: DistillationContext | None

    def on_result(self, engine: Engine, result: Result) -> None:
        if not result.weights:
            return
        weights = torch.load(io.BytesIO(result.weights), weights_only=True)
        if self.distillation:
            module: GenomeClassifier = self.distillation.create_finalist(result.job.genome, weights)
        else:
            genome = flatten_genome(parse_genome(result.job.genome))
            module = GenomeClassifier(genome, **self.model_arguments)
            module.build(self.card)
            module.load_state_dict(weights)
        checkpoints.save_module(module, get_finalist_path(self.run, result.job))


class Curves(Callback):
    """Logs each generation once it is complete, to generations.csv and to the loggers."""

    def __init__(self, run: Run, loggers: Sequence[Logger], engine: Engine) -> None:
        self.run, self.loggers = run, loggers
        self.logged_count = _count_complete_generations(engine, 0)  # by an earlier process
        self.rows = list(summarize_generations(engine, 0, self.logged_count))

    def on_tick(self, engine: Engine, elapsed: float) -> None:
        if (count := _count_complete_generations(engine, self.logged_count)) == self.logged_count:
            return
        for row in summarize_generations(engine, self.logged_count, count):
            self.rows.append(row)
            for experiment_logger in self.loggers:
                experiment_logger.log_metrics(row._asdict(), step=row.generation)
        self.logged_count = count
        text = format_csv([Generation._fields, *self.rows])
        write_progress_file(self.run.directory / "generations.csv", text)


def _count_complete_generations(engine: Engine, start: int) -> int:
    """Return the number of complete generations, given that the first `start` are complete."""
    journal = engine.journal
    incomplete_indices = (
        index
        for index in range(start, 0 if journal.plans else len(journal.generations))
        if any(job.key not in journal.results for job in journal.generations[index])
    )
    return next(incomplete_indices, len(journal.generations))


class Progress(Callback):
    """A live table on a terminal, and otherwise a line for each generation and stage."""

    def __init__(self) -> None:
        self.live = Live(
            console=stderr_console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.stage, self.update_time = "", 0.0

    def close(self) -> None:
        """Remove the live table."""
        self.live.stop()

    def on_result(self, engine: Engine, result: Result) -> None:
        if result.status == "failed":
            logger.info(f"{result.job.genome} failed: {result.error}")

    def on_tick(self, engine: Engine, elapsed: float) -> None:
        journal, settings = engine.journal, engine.settings
        stage = next(reversed(journal.plans), f"generation {len(journal.generations)}")
        interval = 0.5 if stderr_console.is_terminal else _LOG_INTERVAL_SECONDS
        is_recent = stage == self.stage and elapsed < self.update_time + interval
        if is_recent or not engine.get_evolved():
            return
        self.stage, self.update_time = stage, elapsed
        best = min(engine.get_evolved(), key=get_sort_key)
        if settings.generations is None:
            seconds = max(0, round(60 * settings.minutes - elapsed))
            remaining = f"{seconds // 60}:{seconds % 60:02}"
        else:
            remaining = format_count(settings.generations - len(journal.generations), "generation")
        cells = {
            "Stage": stage.replace("final", "final training"),
            "Trainings": str(len(journal.results)),
            "Best genome": best.result.job.genome,
            "Accuracy": f"{best.result.accuracy:.2%}",
            "Parameters": f"{best.costs.parameters:,}",
            "Multiply-adds": f"{best.costs.macs:,}",
            "Left": remaining,
        }
        if stderr_console.is_terminal:
            table = Table(*cells, caption="Validation accuracy, after a candidate's first training")
            table.add_row(*cells.values())
            self.live.start()
            self.live.update(table, refresh=True)
        else:
            line = "{}: {} trained; best {}, {}, {} parameters, {} multiply-adds; {} left"
            logger.info(line.format(*cells.values()))
