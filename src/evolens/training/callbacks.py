"""The callbacks of `fit`: process termination, history.csv and checkpoints."""

import logging
import math
import shutil
import signal
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from evolens.core.errors import EvolensError
from evolens.core.files import format_csv, write_atomically, write_progress_file
from evolens.core.runs import Run
from evolens.training.checkpoints import read_checkpoint, write_checkpoint
from evolens.training.monitor import DEFAULT_MONITOR, Monitor

logger = logging.getLogger(__name__)


class ProcessTermination(Callback):
    """Terminates all processes immediately. last.ckpt is complete, so nothing needs saving."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's own handler broadcasts to the other processes, which can deadlock.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.sigterm_handler)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Remove each from the list first, or Lightning's observer thread kills this process too.
        child_processes = getattr(trainer.strategy.launcher, "procs", [])
        while child_processes:
            child_processes.pop().kill()


class History(Callback):
    """Logs one line, and writes one row of history.csv, for each epoch."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.rows: list[dict[str, float]] = []
        self.has_validated = False  # in the current epoch

    @property
    def state_key(self) -> str:
        return "History"  # stored in checkpoints, so it must survive a rename of the class

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start_time, self.has_validated = time.monotonic(), False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_validated = True

    def record_epoch(self, trainer: Trainer) -> dict[str, float]:
        """Write the epoch that has just ended, and return its metrics."""
        epoch = trainer.current_epoch + 1
        metrics = {
            name: float(value)
            for name, value in sorted(trainer.callback_metrics.items())
            if self.has_validated or not name.startswith("val")
        }
        if not math.isfinite(train_loss := metrics.get("train_loss", 0)):
            raise EvolensError(
                f"training diverged: train_loss is {train_loss} in epoch {epoch}. Start a new run "
                "with a lower --model.lr"
            )
        self.rows.append({"epoch": epoch, **metrics})
        if trainer.is_global_zero:
            columns = dict.fromkeys(name for row in self.rows for name in row)
            rows = (map(row.get, columns) for row in self.rows)
            write_progress_file(self.run.history, format_csv([columns, *rows]))
            metrics_text = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            limit_text = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
            seconds = time.monotonic() - self.start_time
            logger.info(f"Epoch {epoch}{limit_text}  {metrics_text}  {seconds:.0f} s")
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]


class _DirectCheckpointIO(TorchCheckpointIO):
    """Writes in the target directory; Lightning's default goes through the temporary directory."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))


class Checkpoints(Checkpoint):
    """Writes the last, best and periodic checkpoints, each atomically.

    Lightning's ModelCheckpoint updates last.ckpt only when the best improves, and loses its best
    value when the directory moves.

    Args:
        history: Records each epoch before its checkpoint is written.
        monitor: Selects best.ckpt. Until it has a finite value, the last epoch is selected.
        period: Epochs between periodic checkpoints; 0 writes none.
        extra_entries: Added to every checkpoint.
    """

    def __init__(
        self, history: History, monitor: Monitor | None, period: int, extra_entries: dict[str, Any]
    ) -> None:
        self.history, self.run = history, history.run
        self.monitor, self.period, self.extra_entries = monitor, period, extra_entries
        self.best_cost = math.inf

    @property
    def state_key(self) -> str:
        return "Checkpoints"  # stored in checkpoints, so it must survive a rename of the class

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # best.ckpt's own last row is its score, whichever monitor selected it. A missing or
        # damaged file is replaced by the next epoch.
        if self.monitor and self.run.last.exists():
            with suppress(EvolensError):
                states = read_checkpoint(self.run.best)["callbacks"]
                row = states[self.history.state_key]["rows"][-1]
                self.best_cost = self.monitor.compute_cost(row)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls a Checkpoint, unlike other callbacks, after the module has logged.
        is_best = self._update_best_cost(self.history.record_epoch(trainer))
        epoch = trainer.current_epoch + 1
        copy_paths = [self.run.best] * is_best
        if self.period > 0 and epoch % self.period == 0:
            copy_paths.append(self.run.get_epoch_path(epoch))
        # last.ckpt appears last, so a training that resumes from it has all the earlier files.
        writing = write_atomically(self.run.last) if trainer.is_global_zero else nullcontext(Path())
        with writing as source_path:
            self._save_checkpoint(trainer, source_path)
            for path in copy_paths if trainer.is_global_zero else ():
                with write_atomically(path) as temporary_path:
                    shutil.copyfile(source_path, temporary_path)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.monitor or self.best_cost < math.inf:
            return
        name = self.monitor.name
        if name != DEFAULT_MONITOR or name in trainer.callback_metrics:
            logger.warning(f"{name} never had a finite value, so best.ckpt is the last epoch.")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self.extra_entries)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best_cost, "monitor": self.monitor and self.monitor.name}

    def _update_best_cost(self, metrics: dict[str, float]) -> bool:
        """Return whether the epoch with `metrics` replaces best.ckpt."""
        if self.monitor is None:
            return True
        has_validated = self.history.has_validated
        # A user's module need not log the default metric.
        if has_validated and self.monitor.name not in (DEFAULT_MONITOR, *metrics):
            raise EvolensError(
                f"--monitor must be one of {', '.join(metrics)}, got {self.monitor.name}"
            )
        cost, previous_cost = self.monitor.compute_cost(metrics), self.best_cost
        self.best_cost = min(cost, previous_cost)
        # A tie goes to the later epoch, unless the value is left over from an earlier validation.
        is_tie_won = cost == previous_cost and (has_validated or cost == math.inf)
        return cost < previous_cost or is_tie_won

    @staticmethod
    def _save_checkpoint(trainer: Trainer, path: Path) -> None:
        # Only for this call: a user's callbacks keep their CheckpointIO, and its remote paths.
        strategy, previous_io = trainer.strategy, trainer.strategy.checkpoint_io
        strategy.checkpoint_io = _DirectCheckpointIO()
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            strategy.checkpoint_io = previous_io
