"""`test` and `validate`: scoring a model. A model file needs no torch."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from evolens.core.errors import UsageError
from evolens.core.runs import Run
from evolens.data.folds import predict_validation
from evolens.data.metadata import compute_digest
from evolens.data.stored import StoredData
from evolens.evaluation.metrics import Metrics, compute_metrics
from evolens.reporting.report import write_test_results
from evolens.reporting.search_report import read_search_section
from evolens.workflows.model_request import ModelRequest
from evolens.workflows.robustness import measure_robustness

logger = logging.getLogger(__name__)


def run_validation(request: ModelRequest) -> Metrics:
    """Score the model on its run's validation images."""
    model = request.load_model()
    frames, origin = request.load_frames(model.card, "val")
    data = StoredData(request.run)
    held_out = predict_validation(data, frames, model.predict_frames, request.is_main_model)
    return replace(compute_metrics(model.card, *held_out), origin=origin)


def run_test(request: ModelRequest) -> Metrics:
    """Score the model on test images, and write the result files."""
    model, run, is_main_model = request.load_model(), request.run, request.is_main_model
    is_own_data = request.root is None or request.find_run_data(model.card, "test") is not None
    output_directory = _choose_output_directory(request, is_main_model, is_own_data)
    frames, origin = request.load_frames(model.card, "test")
    predictions, robustness = model.predict_frames(frames.pixels), None
    if request.robustness_frames != 0:
        robustness = measure_robustness(
            model.card, model.predict_frames, frames, predictions, request.robustness_frames
        )
    metrics = write_test_results(
        output_directory,
        model.card,
        predictions,
        frames,
        origin,
        history_path=run.history if is_main_model else None,
        extra_html=read_search_section(run.directory) if is_main_model else "",
        robustness=robustness,
    )
    logger.info(f"The report is {output_directory / 'report.html'}")
    return metrics


def _choose_output_directory(request: ModelRequest, is_main_model: bool, is_own_data: bool) -> Path:
    """Return --out, or a directory that is specific to the model and the data."""
    if directory := request.output_directory:
        is_own_run = directory.resolve() == request.run.directory.resolve()
        is_run = Run(directory).config.is_file() and Run(directory).best.is_file()
        if is_run and not (is_own_run and is_main_model and is_own_data):
            raise UsageError(
                f"--out {directory} is a run directory, which holds the results of its best "
                "model on its own test split: choose another directory, or omit --out"
            )
        return directory
    prefix = "" if is_main_model else f"{request.file.stem}-"
    if is_own_data or request.root is None:
        return request.run.directory / ("" if is_main_model else f"{prefix}test")
    root = Path(request.root).expanduser().resolve()
    digest = compute_digest(os.fsencode(root))  # separates directories with the same name
    return request.run.directory / f"{prefix}test-{root.stem}-{digest[:6]}"
