"""Reading and writing checkpoints. Each holds its card and its class, so it loads on its own."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch

from evolens.core.card import CARD_KEY
from evolens.core.errors import EvolensError
from evolens.core.files import write_atomically
from evolens.core.runs import get_class_path, import_class
from evolens.evaluation.quality_gate import ValidationSummary
from evolens.training.module import Classifier

FIT_RECORD_KEY = "evolens_fit"  # the settings, config files and data fingerprint of the `fit`
VALIDATION_KEY = "evolens_validation"  # the ValidationSummary of the stored decision rule


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify a checkpoint's checksums and load its entries on the CPU, without running code."""
    if not path.is_file():
        raise EvolensError(f"there is no checkpoint at {path}")
    try:
        if zipfile.is_zipfile(path):  # torch's legacy format has no checksums
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():  # torch.load does not verify them
                    raise EvolensError(
                        f"{path} is damaged: {member} fails its zip checksum. Restore the file, "
                        "or use another checkpoint"
                    )
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        checkpoint["state_dict"]
    except EvolensError:
        raise
    except Exception as error:  # a damaged file raises many types of exception
        raise EvolensError(f"{path} is not a Lightning checkpoint, or is damaged") from error
    return checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a checkpoint atomically, through a temporary file in `path`'s directory."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise EvolensError(f"cannot write to {path.parent}: is the disk full?") from error


def save_module(
    module: Classifier, path: Path, extra_entries: dict[str, Any] | None = None
) -> None:
    """Write a module's weights and card, with `extra_entries` such as its training state."""
    entries = {"pytorch-lightning_version": lightning.__version__} | (extra_entries or {})
    write_checkpoint(
        entries | {"state_dict": module.state_dict(), **module.get_checkpoint_metadata()}, path
    )


def load_module(path: Path) -> Classifier:
    """Load the module at `path`, on the CPU and in eval mode. Nothing is downloaded."""
    return restore_module(read_checkpoint(path), path)


def restore_module(checkpoint: dict[str, Any], path: Path) -> Classifier:
    """Build the module of a `checkpoint` that was read from `path`; see `load_module`."""
    if CARD_KEY not in checkpoint:
        raise EvolensError(
            f"{path} does not hold an Evolens classifier. For a LightningModule of your own, "
            "run validate, test or predict with --config and --ckpt_path"
        )
    class_path = checkpoint["class_path"]
    module_class = _find_local_class(class_path) or import_class(class_path, str(path))
    if not (isinstance(module_class, type) and issubclass(module_class, Classifier)):
        raise EvolensError(f"{path} names {class_path}, which is not a Classifier")
    module = module_class(**checkpoint["hyper_parameters"])
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    require_finite_weights(module, path)
    return module.eval()


def _find_local_class(class_path: str) -> type | None:
    """Return the latest Classifier that a function defined as `class_path`: no import finds it."""
    classes: list[type] = [Classifier] if "<locals>" in class_path else []
    for base in classes:
        classes.extend(base.__subclasses__())
    return next((item for item in reversed(classes) if get_class_path(item) == class_path), None)


def require_finite_weights(module: torch.nn.Module, path: Path) -> None:
    """Raise if the weights that `module` loaded from `path` are those of a diverged training."""
    names = [name for name, weight in module.named_parameters() if not weight.isfinite().all()]
    # Infinity is valid in a buffer, such as an attention mask.
    names += [name for name, buffer in module.named_buffers() if buffer.isnan().any()]
    if names:
        raise EvolensError(
            f"{path} has non-finite weights in {names[0]}, so its training diverged: use an "
            "earlier checkpoint, or train again with a lower --model.lr"
        )


def get_validation_summary(checkpoint: Mapping[str, Any]) -> ValidationSummary | None:
    """Return the stored summary. An uncalibrated or an older checkpoint has none."""
    fields = checkpoint.get(VALIDATION_KEY)
    return ValidationSummary(**fields) if fields else None
