"""The LightningCLI behind `fit`, and behind the standard forms of validate, test and predict."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import NonNegativeInt, PositiveFloat
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.model_helpers import is_overridden

from evolens.core.card import CARD_KEY
from evolens.core.errors import UsageError
from evolens.core.runs import import_class, read_config_text
from evolens.evolution.settings import SearchSettings
from evolens.training import checkpoints
from evolens.training.datamodule import ImageData
from evolens.training.devices import select_cluster_plugins
from evolens.training.monitor import DEFAULT_MONITOR, MonitorMode, create_monitor
from evolens.training.optim.override import override_optimizers
from evolens.training.process import configure_process
from evolens.workflows.checkpoint_settings import derive_settings, get_architecture_settings
from evolens.workflows.fit_config import FitConfig, FitRecord, Settings
from evolens.workflows.parsing import get_flag_values
from evolens.workflows.run_parser import (
    Argument,
    Layer,
    Objects,
    RunParser,
    get_flag_names,
    get_run_options,
    validate_objects,
)

_ARGUMENTS: list[Argument] = [
    ("ckpt_path", str | None, None, "A checkpoint to resume, to start from, or to evaluate."),
    ("monitor", str | None, DEFAULT_MONITOR, "The metric that selects best.ckpt; null: the last."),
    ("monitor_mode", MonitorMode | None, None, "Its best direction. By default from its name."),
    ("checkpoint_every", NonNegativeInt, 10, "Epochs between kept checkpoints; 0 keeps none."),
    ("folds", NonNegativeInt | None, None, "Calibrate by cross-validation; train on all images."),
    ("minutes", PositiveFloat | None, None, "auto.yaml: the time to choose and to train in."),
    ("max_latency_ms", PositiveFloat | None, None, "auto.yaml: the limit on one CPU thread."),
]
# These select a run's starting point and loggers, so a later run does not inherit them.
_UNSTORED_KEYS = ("ckpt_path", "wandb", "wandb_images")
# As the parser's default, this class would pass its argument defaults to a user's class.
_DEFAULT_MODEL = {"model": "evolens.training.efficientnet.EfficientNetClassifier"}
_DEFAULT_EPOCHS = 10  # without any limit; Lightning would use 1,000, with a warning
_AUTO_KEYS = ("minutes", "max_latency_ms")
_SEARCH_KEYS = {field.name for field in fields(SearchSettings)}.difference(_AUTO_KEYS)
_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler")


class FitCLI(LightningCLI):
    """Parses settings and creates the model and the data module. The workflow creates the Trainer.

    With `--ckpt_path`, the checkpoint's settings come first, then config files other than those
    it was trained with, then flags. Lightning's own order would let no flag change the model.
    """

    parser: RunParser

    def __init__(
        self,
        command: str,
        configs: Sequence[Path],
        flags: Sequence[str],
        objects: Objects | None = None,
    ) -> None:
        configure_process()
        self.command, self.config_paths, self.objects = command, configs, objects or {}
        self.config_texts = [read_config_text(path) for path in configs]
        self.name = configs[-1].stem if configs else command
        self.start_path: Path | None = None
        self.checkpoint: dict[str, Any] = {}
        super().__init__(
            LightningModule,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=RunParser,
            parser_kwargs={"prog": f"evolens {command}", "dump_header": None},
            args=list(flags),
            run=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.parser.add_run_arguments(_ARGUMENTS)
        help_text = "Also upload thumbnails of frames to W&B."
        parser.add_argument(
            "--wandb_images", type=bool, nargs="?", const=True, default=False, help=help_text
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Set `config`, all settings, and `given`, those of the command line and its files."""
        # The checkpoint is read first, because its class determines the valid --model flags.
        if (path := _find_checkpoint_argument(self.config_texts, args)) is not None:
            self.start_path = Path(path).expanduser()
            self.checkpoint = checkpoints.read_checkpoint(self.start_path)
        try:
            self._parse_with_checkpoint(args)
            for key in _AUTO_KEYS:
                if self.given[key] and "model.init_args.backbones" not in self.config:
                    raise UsageError(f"--{key} applies only with --config auto.yaml")
        except UsageError:
            self._refuse_search_configs()
            raise
        if self.command == "fit" or CARD_KEY not in self.checkpoint:
            validate_objects(self.config, args, self.objects)
        self._apply_model_lr(args)
        trainer = self.config.trainer
        if (trainer.max_epochs, trainer.max_steps, trainer.max_time) == (None, -1, None):
            trainer.max_epochs = _DEFAULT_EPOCHS

    def _parse_with_checkpoint(self, flags: Sequence[str]) -> None:
        checkpoint, texts = self.checkpoint, self.config_texts
        if record := FitRecord.from_checkpoint(checkpoint):
            stored = self._omit_replaced_model(record.settings)
            classes = {key: stored[key] for key in ("model", *_OPTIMIZER_KEYS) if stored.get(key)}
            old_texts = [text for text in texts if text in record.configs]
            new_texts = [text for text in texts if text not in old_texts]
            self.given = self._parse([*old_texts, classes, *new_texts], flags)
            self.config = self._parse([stored, *new_texts], flags)
            if self.config.monitor != stored["monitor"]:  # the stored mode is another metric's
                self.config.monitor_mode = self.given.monitor_mode
            self.config_texts = [*record.configs, *new_texts]
            self.name = self.name if new_texts else record.name
        elif self.start_path and CARD_KEY in checkpoint and self.command == "fit":
            # A preset such as mnist.yaml supplies the recipe, but not its own genome.
            stored = self._omit_replaced_model(derive_settings(checkpoint, self.start_path))
            classes = {key: value for key, value in stored.items() if key == "model"}
            architecture = self._omit_replaced_model(get_architecture_settings(checkpoint))
            try:
                self.given = self._parse([classes, *texts, architecture], flags)
            except UsageError as error:
                raise UsageError(
                    f"{self.start_path} holds a {checkpoint['class_path']}: {error}"
                ) from None
            self.config = self._parse([stored, *texts, architecture], flags)
        else:
            self.given = self._parse(texts, flags)
            self.config = self.given.clone()

    def _omit_replaced_model(self, settings: Settings) -> Settings:
        """Drop the `model` section if an object replaces it: its class may not be importable."""
        is_replaced = "model" in self.objects
        return {key: value for key, value in settings.items() if key != "model" or not is_replaced}

    def _parse(self, layers: Sequence[Layer], flags: Sequence[str] = ()) -> Namespace:
        return self.parser.parse_layers([_DEFAULT_MODEL, *layers], flags)

    def _apply_model_lr(self, flags: Sequence[str]) -> None:
        """Pass a new --model.lr on to --optimizer, unless that has a new rate of its own."""
        model_lr, key = self.config.get("model.init_args.lr"), "optimizer.init_args.lr"
        if model_lr is None or key not in self.config:
            return
        record, names = FitRecord.from_checkpoint(self.checkpoint), get_flag_names(flags)
        stored = get_flag_values(record.settings) if record else {}
        optimizer_class = import_class(self.config.optimizer.class_path, "--optimizer")
        default_lr = getattr(signature(optimizer_class).parameters.get("lr"), "default", None)
        is_inherited = self.config[key] in (default_lr, stored.get("--optimizer.lr"))
        is_new = "model.lr" in names or model_lr != stored.get("--model.lr", model_lr)
        if is_new and is_inherited and "optimizer.lr" not in names:
            self.config[key] = model_lr

    def _refuse_search_configs(self) -> None:
        for path, text in zip(self.config_paths, self.config_texts, strict=True):
            if path.stem.startswith("search") or _SEARCH_KEYS & set(yaml.safe_load(text) or ()):
                raise UsageError(
                    f"{path.name} is for the other job: run `evolens search --config {path.name}`, "
                    "or train one genome with `evolens fit --config mnist.yaml`"
                ) from None

    def instantiate_classes(self) -> None:
        self.config_init = components = self.parser.create_components(self.config, self.objects)
        self.model, self.datamodule = components.model, components.data
        factories = (components.get(key) for key in _OPTIMIZER_KEYS)
        override_optimizers(
            self.model, *(f.as_dict() if isinstance(f, Namespace) else f for f in factories)
        )
        data = self.datamodule
        is_default_data = type(data) is ImageData and data.settings.root is None
        has_own_data = is_overridden("train_dataloader", self.model)
        if is_default_data and has_own_data and "data" not in self.objects:
            self.datamodule = None

    def create_config(self, auto_devices: int | str = "auto") -> FitConfig:
        """Return the settings of the `fit`. `auto_devices` replaces --trainer.devices auto."""
        config, trainer_arguments = self.config, dict(vars(self.config_init.trainer))
        if trainer_arguments["devices"] == "auto":
            trainer_arguments["devices"] = 1 if config.folds else auto_devices
        return FitConfig(
            **get_run_options(config, self.objects),
            name=self.name,
            data=self.datamodule,
            is_budget_explicit=(self.given.max_escape, self.given.max_overkill) != (None, None),
            serialized=self._serialize(config, self.objects),
            module=self.model,
            trainer_arguments=trainer_arguments,
            monitor=create_monitor(config.monitor, config.monitor_mode),
            fold_count=int(config.folds or 0),
            checkpoint_period=int(config.checkpoint_every),
            uploads_images=config.wandb_images,
            start_path=self.start_path,
            start_checkpoint=self.checkpoint,
            earlier_manifest=self.given.get("data.init_args.earlier"),
            config_texts=self.config_texts,
            complete_settings=self._complete_settings,
        )

    def run_stock_trainer(self) -> Any:
        """Let Lightning validate, test or predict with a user's own module; return its results."""
        # Several devices would pad the images with repeats.
        options = {"devices": 1, "num_nodes": 1, "strategy": "auto", "enable_progress_bar": False}
        plugins = select_cluster_plugins(self.config_init.trainer.plugins, distributed=False)
        try:
            trainer = self.instantiate_trainer(**options, plugins=plugins, logger=False)
            return getattr(trainer, self.command)(
                self.model, datamodule=self.datamodule, ckpt_path=self.start_path, weights_only=True
            )
        except MisconfigurationException as error:
            raise UsageError(str(error)) from None

    def _complete_settings(self, stored: Settings) -> Settings:
        try:
            return self._serialize(self._parse([stored]), {})
        except UsageError:  # they name a key or a class that no longer exists
            return stored

    def _serialize(self, config: Namespace, objects: Objects) -> Settings:
        settings = self.parser.serialize(config, objects)
        return {key: value for key, value in settings.items() if key not in _UNSTORED_KEYS}


def _find_checkpoint_argument(config_texts: Sequence[str], flags: Sequence[str]) -> str | None:
    """Return the last `ckpt_path` among the config files and the flags."""
    path = None
    for text in config_texts:
        path = (yaml.safe_load(text) or {}).get("ckpt_path", path)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--ckpt_path", nargs="?", default=path)
    path = parser.parse_known_args(flags)[0].ckpt_path
    return None if path in (None, "null") else str(path)
