"""`fit --config auto.yaml`: completes the settings with a recipe that is chosen from the data."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

from evolens.core.errors import EvolensError, require
from evolens.data.frames import Dataset
from evolens.nets.recipe import serialize_recipe
from evolens.training import checkpoints
from evolens.training.auto.chooser import Chooser
from evolens.training.blend import BlendClassifier
from evolens.training.datamodule import ImageData
from evolens.training.devices import select_device
from evolens.training.module import get_card
from evolens.workflows.fit_config import BUDGET_FLAGS, LOCATION_FLAGS, FitConfig, FitRecord
from evolens.workflows.lifecycle import list_existing_runs
from evolens.workflows.parsing import get_flag_values
from evolens.workflows.stored_split import has_same_listing

logger = logging.getLogger(__name__)

_DEFAULT_MINUTES = 20
_CHOSEN_FLAGS = (
    "--model.backbones",
    "--model.harmless",
    "--data.size",
    "--data.letterbox",
    "--data.augment",
    "--folds",
    "--trainer.max_epochs",
    "--trainer.max_time",
    "--trainer.limit_train_batches",
    "--trainer.check_val_every_n_epoch",
)


def needs_recipe(config: FitConfig) -> bool:
    """Return whether the module of `config` is a blend whose recipe is yet to be chosen."""
    return isinstance(config.module, BlendClassifier) and not config.module.recipes


def restore_recipe(config: FitConfig) -> FitConfig | None:
    """Return `config` with the recipe of the run that this command resumes, if there is one."""
    is_named, given = config.output_directory is not None, get_flag_values(config.serialized)
    unset_flags = (flag for flag in _CHOSEN_FLAGS if given[flag] is None or given[flag] is False)
    ignored_flags = {*unset_flags, *(flag for flag in _CHOSEN_FLAGS if "trainer." in flag)}
    ignored_flags |= {*BUDGET_FLAGS, *LOCATION_FLAGS} if is_named else set()
    for run in list_existing_runs(config):
        if not (is_named or (run.unfinished.exists() and has_same_listing(run, config.data))):
            continue
        with suppress(EvolensError):  # there is no checkpoint, or it is damaged
            record = FitRecord.from_checkpoint(checkpoints.read_checkpoint(run.last))
            if record and ignored_flags.issuperset(config.find_differences(record)):
                stored = get_flag_values(record.settings)
                return _apply_flags(config, {flag: stored[flag] for flag in _CHOSEN_FLAGS})
    return None


def choose_recipe(config: FitConfig, load: Callable[[FitConfig], Dataset | None]) -> FitConfig:
    """Return `config` with the chosen recipe. `load` loads and checks the data of a config."""
    start_time, data, settings = time.monotonic(), config.data, config.serialized
    if not isinstance(data, ImageData):
        get_card(data)  # raises
    data, trainer = cast(ImageData, data), config.trainer_arguments
    require(not config.start_path, "ckpt_path", "omitted for a new recipe", config.start_path)
    minutes, max_latency_ms = settings["minutes"], settings["max_latency_ms"]
    require(trainer["devices"] in (1, "1", "auto"), "trainer.devices", "1", trainer["devices"])
    chooser = Chooser(
        cast(BlendClassifier, config.module),
        data,
        select_device(trainer["accelerator"]),
        60 * (minutes or _DEFAULT_MINUTES),
        start_time,
        max_latency_ms,
        settings["folds"],
    )
    choice = chooser.choose(lambda count: cast(Dataset, load(replace(config, fold_count=count))))
    logger.info(f"Choosing took {chooser.elapsed:.0f} s. The run's config.yaml has the recipe.")
    given = get_flag_values(settings)
    flags = {
        "--model.backbones": list(map(serialize_recipe, choice.recipes)),
        "--model.harmless": config.module.hparams["harmless"]
        or choice.invariances.harmless_changes,
        "--data.size": given["--data.size"] or (data.settings.shape and list(data.settings.shape)),
        "--data.letterbox": data.settings.letterbox,
        "--data.augment": data.augment or "none",
        "--folds": choice.fold_count,
        "--trainer.max_epochs": choice.epoch_count,
        "--trainer.max_time": given["--trainer.max_time"]
        or (choice.max_seconds and {"seconds": math.ceil(choice.max_seconds)}),
        "--trainer.limit_train_batches": None if choice.recipes[-1].is_fine_tuned else 1,
        "--trainer.check_val_every_n_epoch": choice.epoch_count,
    }
    config = replace(config, fingerprint=data.load().fingerprint)
    return replace(_apply_flags(config, flags), out_of_fold_logits=choice.out_of_fold)


def _apply_flags(config: FitConfig, flags: Mapping[str, Any]) -> FitConfig:
    """Return `config` as if the values of `_CHOSEN_FLAGS` in `flags` had been given."""
    settings, trainer = deepcopy(dict(config.serialized)), dict(config.trainer_arguments)
    for flag, value in flags.items():
        section, _, name = flag[2:].rpartition(".")
        if section == "trainer":
            settings[section][name] = trainer[name] = value
        else:
            (settings[section]["init_args"] if section else settings)[name] = value
    module, data = cast(BlendClassifier, config.module), cast(ImageData, config.data)
    module.set_recipe(flags["--model.backbones"], flags["--model.harmless"])
    data.augment = flags["--data.augment"]
    data.settings = replace(
        data.settings, size=flags["--data.size"], letterbox=flags["--data.letterbox"]
    )
    fold_count = flags["--folds"] or 0
    return replace(config, serialized=settings, trainer_arguments=trainer, fold_count=fold_count)
