"""A checkpoint's network as a hidden ONNX file, with which the commands need not import torch."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from evolens.core.files import write_atomically
from evolens.runtime.model_file import compute_model_digest

if TYPE_CHECKING:
    from evolens.training.module import Classifier

logger = logging.getLogger(__name__)

_PREFIX = ".onnx-"  # no suffix, so that the file is not mistaken for a verified export


def get_cached_export_path(checkpoint_path: Path) -> Path:
    """Return the path for this content of the checkpoint, so that any change invalidates it."""
    return checkpoint_path.with_name(_PREFIX + compute_model_digest(checkpoint_path))


def write_cached_export(module: Classifier, checkpoint_path: Path) -> None:
    """Export `module`, the content of `checkpoint_path`, if ONNX Runtime would run it anyway."""
    from evolens.nets.export import write_onnx
    from evolens.training.inference import Predictor

    if not Predictor(module.net).may_export:
        return
    try:
        with write_atomically(get_cached_export_path(checkpoint_path)) as temporary_path:
            write_onnx(module.net, module.card, temporary_path)
    except Exception as error:  # a user's network may not be traceable; the checkpoint serves
        logger.debug(f"{checkpoint_path} has no cached export: {error}")
