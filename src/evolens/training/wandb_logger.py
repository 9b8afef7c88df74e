"""The W&B logger: one W&B run per run directory. Its failures never stop the job."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError
from evolens.core.files import write_text
from evolens.core.runs import Run
from evolens.data.frames import Frames
from evolens.reporting.report import strip_thumbnails, write_test_results
from evolens.training.inference import predict
from evolens.training.module import Classifier

logger = logging.getLogger(__name__)

_FINISH_TIMEOUT_SECONDS = 60  # unless WANDB_FINISH_TIMEOUT is set; W&B's default is no timeout


def import_wandb() -> Any:
    """Import wandb on demand, because the import takes seconds."""
    import wandb

    return wandb


def get_project_name() -> str:
    """Return the W&B project of runs and sweeps."""
    return os.environ.get("WANDB_PROJECT", "evolens")


class FaultTolerantWandbLogger(WandbLogger):
    """Starts or resumes the W&B run of a run directory. The caller ends it with `finish`."""

    def __init__(self, run: Run, online: bool) -> None:
        wandb, is_resumed = import_wandb(), run.wandb_id.is_file()
        run.directory.mkdir(parents=True, exist_ok=True)
        name = os.environ.get("WANDB_NAME", run.directory.resolve().name)
        try:
            experiment = wandb.init(
                project=get_project_name(),
                name=None if is_resumed else name,
                dir=run.directory.absolute(),  # W&B's service may have another working directory
                id=run.wandb_id.read_text(encoding="utf-8").strip() if is_resumed else None,
                resume="allow",  # offline, this makes `wandb sync` append to the earlier upload
                mode="online" if online else "offline",
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    disable_git=True,
                    finish_timeout=os.environ.get("WANDB_FINISH_TIMEOUT", _FINISH_TIMEOUT_SECONDS),
                    finish_timeout_raises=True,
                ),
            )
        except Exception as error:  # wandb's exceptions have no common base class
            raise EvolensError(
                f"W&B cannot start a run: {error}\nRun `wandb login`, or use --wandb offline."
            ) from error
        write_text(run.wandb_id, experiment.id)
        super().__init__(experiment=experiment, save_dir=run.directory)
        self._has_reported_error = self._has_failed_upload = False
        experiment.define_metric("*", step_metric="trainer/global_step")
        location = experiment.url if online else f"offline, in {run.wandb_id.parent}"
        logger.info(f"W&B: {location}")

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        """Suppress every exception, and log the first."""
        try:
            yield
        except Exception as error:
            if not self._has_reported_error:
                logger.warning(
                    f"W&B failed ({error}). The job continues; its run directory has all results."
                )
            self._has_reported_error = True

    def upload(self, send: Callable[[], object]) -> None:
        """Call `send`, which logs tables or artifacts, unless an earlier upload has failed.

        Unlike scalars, each of these blocks on the server: for 20 s during an outage.
        """
        if not self._has_failed_upload:
            self._has_failed_upload = True
            with self._suppress_errors():
                send()
                self._has_failed_upload = False

    def log_hyperparams(self, params: Any) -> None:
        with self._suppress_errors():
            super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        with self._suppress_errors():
            super().log_metrics(metrics, step)

    def log_media(self, media: Mapping[str, Any]) -> None:
        """Log tables, plots or pages. Unlike `log_metrics`, this raises on failure."""
        super().log_metrics(media)

    def log_validation(
        self, run: Run, module: Classifier, val: Frames, include_images: bool
    ) -> None:
        """Log the per-class table, the confusion matrix and the report of the split `val`."""
        wandb, card, predictions = import_wandb(), module.card, predict(module.net, val.pixels)
        origin = f"the validation split of {card.origin}"
        with TemporaryDirectory() as temporary_directory:
            # The directory's name becomes the report's title.
            directory = Path(temporary_directory, run.directory.resolve().name)
            metrics = write_test_results(directory, card, predictions, val, origin, run.history)
            html = (directory / "report.html").read_text(encoding="utf-8")
        class_scores = metrics.to_dict()["classes"]
        rows = [{"class": label, **scores} for label, scores in class_scores.items()]
        class_table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
        confusion = wandb.plot.confusion_matrix(
            y_true=val.labels.tolist(),
            preds=card.decide(predictions).labels.tolist(),
            class_names=list(card.classes),
        )
        report = wandb.Html(html if include_images else strip_thumbnails(html), inject=False)
        self.log_media(
            {"val_classes": class_table, "val_confusion": confusion, "val_report": report}
        )

    def finalize(self, status: str) -> None:
        """Do nothing: the Trainer calls this before the model is calibrated and logged."""

    def finish(self, succeeded: bool) -> None:
        """End the W&B run, and wait for its uploads until the finish timeout."""
        sync_directory = Path(self.experiment.settings.sync_dir)
        with self._suppress_errors():
            try:
                self.experiment.finish(exit_code=int(not succeeded))
            except TimeoutError:
                logger.warning(
                    "W&B's upload did not finish within WANDB_FINISH_TIMEOUT "
                    f"({self.experiment.settings.finish_timeout:g} s). To upload the rest: "
                    f"wandb sync --include-online {quote_argument(sync_directory.as_posix())}"
                )
