"""`export`: a finished run whose model beats a constant answer, as one ONNX file."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from evolens.core.card import CARD_KEY, Card
from evolens.core.decision import Predictions, Rule
from evolens.core.decoding import Pixels
from evolens.core.errors import EvolensError, UsageError
from evolens.core.files import write_atomically
from evolens.core.runs import Run
from evolens.data.frames import Frames
from evolens.evaluation.quality_gate import summarize_validation
from evolens.evolution.journal import Journal
from evolens.nets.export import write_onnx
from evolens.runtime.inspector import Inspector
from evolens.training.checkpoints import VALIDATION_KEY, read_checkpoint
from evolens.training.inference import collect_predictions
from evolens.workflows.checkpoint_model import CheckpointModel
from evolens.workflows.model_request import ModelRequest, format_export_refusal

logger = logging.getLogger(__name__)

_COMPARED_FRAME_COUNT = 32
_RELATIVE_TOLERANCE = 1e-3  # of the largest output


def run_export(request: ModelRequest, on_figures: Callable[[str], None] = logger.info) -> Path:
    """Write the model file and return its path. `on_figures` gets the validation figures."""
    run = request.run
    default_path = run.model if request.file == run.best else request.file.with_suffix(".onnx")
    output_path = Path(request.out or default_path).expanduser()
    if output_path.suffix.lower() != ".onnx":
        raise UsageError(f"--out names the model file, so it must end in .onnx, got {output_path}")

    model, val = _load_exportable_model(request, on_figures)
    frames, frames_description = _select_comparison_frames(val, model.card)
    with write_atomically(output_path) as temporary_path:
        write_onnx(model.module.net, model.card, temporary_path)
        actual = Inspector(temporary_path, low_latency=False).predict_frames(frames)
        expected = collect_predictions(model.predictor.fused_net, frames, model.predictor.device)
        if not (error := compute_relative_error(expected, actual)) <= _RELATIVE_TOLERANCE:
            raise EvolensError(
                f"the exported network differs from the checkpoint by {error:.2g} of its range, "
                f"above the tolerance of {_RELATIVE_TOLERANCE:g}, so no file was written"
            )
    logger.info(f"It agrees with the checkpoint on {len(frames)} {frames_description}.")
    return output_path


def _load_exportable_model(
    request: ModelRequest, on_figures: Callable[[str], None]
) -> tuple[CheckpointModel, Frames | None]:
    """Load the model and its validation frames, if available, and report its validation figures.

    An unfinished run or an unusable model is refused, unless the user named the checkpoint.
    """
    run = request.run
    if request.is_run_directory and not _is_run_finished(run):
        reason = (
            f"{run.directory} has not finished: its training diverged, was interrupted or is "
            "still running. The command that started it resumes an interrupted run."
        )
        raise EvolensError(format_export_refusal(run, reason))
    model = replace(request, accelerator="cpu").load_checkpoint()
    val, validation = None, model.validation
    try:
        val = model.data.load_frames(model.card, "val")
    except EvolensError as error:  # a checkpoint can be copied without its images
        if validation is None:
            logger.warning(f"The validation figures are unknown: {error}")
    if validation is None and val is not None:
        predictions, targets, _ = model.predict_held_out(val)
        validation = summarize_validation(model.card, predictions, targets, val.pixels)
    if validation:
        on_figures(validation.format_figures())
        if validation.failure and request.is_run_directory:
            raise EvolensError(format_export_refusal(run, validation.failure))
        if validation.failure:
            logger.warning(validation.failure)
    return model, val


def _is_run_finished(run: Run) -> bool:
    """Return whether the `fit` or `search` in `run` ran to its end."""
    if run.unfinished.exists() or (run.journal.exists() and not Journal(run.journal).done):
        return False
    # The marker is a hidden file, which a copy can lose. Only a finished run has a decision rule.
    checkpoint = read_checkpoint(run.best)
    if VALIDATION_KEY in checkpoint or CARD_KEY not in checkpoint:
        return True
    return Card.from_json(checkpoint[CARD_KEY]).rule != Rule()


def _select_comparison_frames(val: Frames | None, card: Card) -> tuple[Pixels, str]:
    """Return the frames on which the export is compared with the checkpoint, and their name."""
    if val is None:
        preprocessing = card.preprocessing
        shape = (8, preprocessing.height, preprocessing.width, preprocessing.channels)
        noise = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        return noise, "frames of noise, since its validation images are unavailable"
    step = max(1, len(val) // _COMPARED_FRAME_COUNT)
    return val.pixels[::step][:_COMPARED_FRAME_COUNT], "validation images"


def compute_relative_error(expected: Predictions, actual: Predictions) -> float:
    """Return the largest difference between two outputs, relative to the largest expected value."""
    pairs = (expected.logits, actual.logits), (expected.embedding, actual.embedding)
    return float(np.max([np.abs(a - b).max() / max(1.0, np.abs(a).max()) for a, b in pairs]))
