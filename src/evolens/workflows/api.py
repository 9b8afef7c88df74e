"""The commands as Python functions. Only those that train or export import torch."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evolens.core.console import configure_logging
from evolens.core.errors import UsageError
from evolens.core.importing import pause_garbage_collection
from evolens.core.runs import Run, find_config, iterate_default_runs
from evolens.evaluation.metrics import Metrics
from evolens.evaluation.paired import Comparison
from evolens.workflows.model_request import ModelRequest, parse_model_requests
from evolens.workflows.parsing import convert_overrides

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer
    from torch.utils.data import Dataset as TorchDataset

PathLike = str | os.PathLike[str]
Configs = PathLike | Sequence[PathLike] | None
Overrides = Mapping[str, Any] | None


def fit(
    config: Configs = None,
    overrides: Overrides = None,
    out: PathLike | None = None,
    *,
    model: LightningModule | None = None,
    data: LightningDataModule | TorchDataset[Any] | None = None,
) -> Run:
    """Train, resume or continue a network, like `evolens fit`, and return its run.

    Args:
        config: A preset or a config file, or several, of which the later override the earlier.
        overrides: Settings by flag name, as in {"data.root": "frames"}.
        out: The run directory. By default a new one under runs/.
        model: Replaces the `model` section.
        data: A data module replaces the `data` section, which still applies to a torch Dataset.
    """
    with pause_garbage_collection():
        from evolens.training.devices import get_process_rank
        from evolens.workflows.fit import run_fit
        from evolens.workflows.fit_cli import FitCLI

    flags, objects = _prepare_call(overrides, out=out, model=model, data=data)
    cli = FitCLI("fit", _find_configs(config), flags, objects)
    # DDP would run the caller's script again for each device, so it must be asked for.
    fit_config = cli.create_config(auto_devices=1)
    run = run_fit(fit_config)
    if get_process_rank():
        raise SystemExit(0)  # only rank 0 continues the script, once the run is finished
    if run is None:  # trainer.fast_dev_run: nothing was written
        free_runs = (run for run in iterate_default_runs(fit_config.name) if run.is_free)
        run = Run(Path(out)) if out else next(free_runs)
    return Run(run.directory.absolute())


def search(
    config: Configs = None,
    overrides: Overrides = None,
    out: PathLike | None = None,
    *,
    data: LightningDataModule | TorchDataset[Any] | None = None,
) -> Run:
    """Start, resume or extend a search, like `evolens search`. The arguments are those of `fit`."""
    start_time = time.monotonic()  # `minutes` covers importing torch too

    with pause_garbage_collection():
        from evolens.workflows.search import run_search
        from evolens.workflows.search_cli import parse_search_config

    flags, objects = _prepare_call(overrides, out=out, data=data)
    run = run_search(parse_search_config(_find_configs(config), flags, objects), start_time)
    return Run(run.directory.absolute())


def create_run(trainer: Trainer, overrides: Overrides = None, out: PathLike | None = None) -> Run:
    """Calibrate the Classifier that `trainer` has fitted, and store it as a finished run.

    Args:
        trainer: After `trainer.fit(module, datamodule)`, with an ImageData as the data module.
        overrides: `max_escape` and `rescue`; `ckpt_path` replaces the module's current weights.
        out: The run directory. By default a new one under runs/.
    """
    from evolens.workflows.fit import store_trained_module
    from evolens.workflows.fit_cli import FitCLI

    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    if not hasattr(module, "card") or data is None:
        raise UsageError(
            "create_run needs a Trainer after `trainer.fit(classifier, datamodule)`, got one with "
            f"the module {type(module).__name__} and the data module {type(data).__name__}"
        )
    if not trainer.is_global_zero:
        raise SystemExit(0)  # as in `fit`
    flags, objects = _prepare_call(overrides, out=out, model=module, data=data)
    flags = ["--seed_everything=false", f"--trainer.max_epochs={trainer.current_epoch}", *flags]
    run = store_trained_module(FitCLI("fit", [], flags, objects).create_config())
    return Run(run.directory.absolute())


def test(run: PathLike, overrides: Overrides = None, out: PathLike | None = None) -> Metrics:
    """Score a model on test images and write its report, like `evolens test`.

    Args:
        run: A run, or the path of a run directory, a checkpoint or a model file.
        overrides: Settings by flag name, as in {"data.root": "other"}.
        out: The directory for the results. By default in the run directory.
    """
    from evolens.workflows.evaluate import run_test

    return run_test(*_create_requests("test", overrides, out, run=run))


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


def compare(
    old: PathLike, new: PathLike, overrides: Overrides = None, out: PathLike | None = None
) -> Comparison:
    """Score two models on the images that are new to both, like `evolens compare`.

    Args:
        old: A run, or the path of a run directory, a checkpoint or a model file.
        new: The same, for the model that would replace it.
        overrides: Settings by flag name, as in {"data.root": "frames"}.
        out: The directory for the results. By default in the directory of `new`.
    """
    from evolens.workflows.compare import run_comparison

    return run_comparison(*_create_requests("compare", overrides, out, old=old, new=new))


def export(run: PathLike, overrides: Overrides = None, out: PathLike | None = None) -> Path:
    """Write a model as one ONNX file, like `evolens export`, and return the file's path.

    Args:
        run: A run, or the path of a run directory or a checkpoint.
        overrides: Settings by flag name, as in {"max_escape": 0.02}.
        out: The model file. By default model.onnx in the run directory.
    """
    with pause_garbage_collection():
        from evolens.workflows.export import run_export

    return run_export(_create_requests("export", overrides, out, run=run)[0])


def _prepare_call(overrides: Overrides, **arguments: Any) -> tuple[list[str], dict[str, Any]]:
    """Enable progress messages unless logging is configured, and convert the settings."""
    logger = logging.getLogger("evolens")
    if not logger.hasHandlers() and logger.level == logging.NOTSET:
        configure_logging()
    if not isinstance(overrides, Mapping | None):
        raise UsageError(f"overrides must map flag names to values, got {overrides!r:.80}")
    given = {name: value for name, value in arguments.items() if value is not None}
    flags, objects = convert_overrides(overrides or {})
    argument_flags, argument_objects = convert_overrides(given)
    return [*argument_flags, *flags], objects | argument_objects


def _find_configs(config: Configs) -> list[Path]:
    names = [config] if isinstance(config, str | os.PathLike) else config or ()
    return [find_config(os.fspath(name)) for name in names]


def _create_requests(
    command: str, overrides: Overrides, out: PathLike | None, **models: PathLike
) -> list[ModelRequest]:
    flags, objects = _prepare_call(overrides, out=out)
    if objects:
        raise UsageError(f"{command} takes only plain data, got an object as {min(objects)}")
    paths = [os.fspath(path) for path in models.values()]
    return parse_model_requests(command, [*flags, "--", *paths], list(models))
