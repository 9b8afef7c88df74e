"""The parser of `fit` and `search`: layers of settings, and Python objects in place of some."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import register_type
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser
from torch.utils.data import Dataset as TorchDataset

from evolens.core.errors import EvolensError, UsageError, require
from evolens.core.runs import OBJECTS_KEY, get_class_path
from evolens.data.stored import BUILTIN_DATA_CLASSES
from evolens.evaluation.calibration import RescueMode
from evolens.training.datamodule import ImageData
from evolens.training.module import Classifier
from evolens.training.run_config import get_data_arguments
from evolens.training.torch_dataset import TorchDatasetModule
from evolens.training.tracking import Wandb
from evolens.workflows.parsing import Parser

Argument = tuple[str, Any, Any, str]  # name, type, default and help text
Layer = str | Mapping[str, Any]  # YAML text, or settings
Objects = Mapping[str, Any]  # by flag name, as in "data.transform"

_Off = Literal["off", False]  # YAML reads a bare off as false
_RUN_ARGUMENTS: list[Argument] = [
    ("out", str | None, None, "The run directory. By default one under runs/."),
    ("max_escape", float | _Off | None, None, "The fraction of faulty frames that may pass."),
    ("max_overkill", float | None, None, "The fraction of good frames that may be rejected."),
    ("rescue", RescueMode | _Off, "auto", "The rescue rule: fitted, as published, or off."),
    (OBJECTS_KEY, dict[str, str] | None, None, "Records the settings that were Python objects."),
]
# torchvision annotates arguments such as `degrees` as Number, which jsonargparse cannot dump.
register_type(
    Number, lambda value: value, float, type_check=lambda value, _: isinstance(value, Number)
)


class RunParser(Parser, LightningArgumentParser):
    """A parser with a `data` section in subclass mode."""

    def add_run_arguments(self, arguments: Sequence[Argument]) -> None:
        """Add `arguments`, and those that every run has."""
        for name, value_type, default, help_text in (*arguments, *_RUN_ARGUMENTS):
            self.add_argument(f"--{name}", type=value_type, default=default, help=help_text)
        help_text = "Log to Weights & Biases."
        self.add_argument(
            "--wandb", type=Wandb, nargs="?", const="online", default="off", help=help_text
        )

    def parse_layers(self, layers: Sequence[Layer], flags: Sequence[str] = ()) -> Namespace:
        """Parse `layers`, of which the later override the earlier, and then `flags`."""
        # Passing the text rather than the path keeps a byte-order mark from the YAML reader.
        texts = (
            layer if isinstance(layer, str) else yaml.safe_dump(layer) for layer in layers if layer
        )
        # As the parser's default, ImageData would pass its argument defaults to a user's class.
        data_flag = f"--data={get_class_path(ImageData)}"
        config = self.parse_args([data_flag, *(f"--config={text}" for text in texts), *flags])
        for key in ("data.init_args.root", "data.init_args.earlier", "teacher"):
            if isinstance(path := config.get(key), str) and path:
                config[key] = str(Path(path).expanduser().absolute())
        config.rescue = config.rescue or "off"
        return config

    def serialize(self, config: Namespace, objects: Objects | None = None) -> dict[str, Any]:
        """Return `config` as plain data, with a description of each of `objects`."""
        settings: dict[str, Any] = yaml.safe_load(self.dump(config, skip_unset=False))
        settings["max_escape"] = _get_max_escape(config)
        settings.pop("out")
        settings.pop(OBJECTS_KEY)
        descriptions = {}
        for key, value in (objects or {}).items():
            if key == "data" and isinstance(value, ImageData):
                arguments = get_data_arguments(value) | {"transform": None}
                for name in ("root", "earlier"):
                    path: Any = arguments[name]
                    arguments[name] = path and Path(path).expanduser()
                text = json.dumps(arguments, default=lambda path: str(path.absolute()))
                init_args = json.loads(text)
                settings[key] = {"class_path": get_class_path(ImageData), "init_args": init_args}
                if value.transforms:
                    descriptions["data.transform"] = _describe_object(value.transforms)
                if get_class_path(type(value)) not in BUILTIN_DATA_CLASSES:
                    descriptions[key] = get_class_path(type(value))
            elif key == "model" and isinstance(value, Classifier):
                init_args = json.loads(json.dumps(value.hparams, default=_refuse_hyperparameter))
                settings[key] = {"class_path": get_class_path(type(value)), "init_args": init_args}
            elif key in ("model", "data"):
                descriptions[key] = get_class_path(type(value))
            elif not key.startswith("trainer."):  # a later run inherits no callback or logger
                descriptions[key] = _describe_object(value)
        return settings | ({OBJECTS_KEY: descriptions} if descriptions else {})

    def create_components(self, config: Namespace, objects: Objects) -> Namespace:
        """Instantiate the classes in `config`, with `objects` in place of their settings."""
        config, data = config.clone(), objects.get("data")
        data_objects = {key[5:]: value for key, value in objects.items() if key[:5] == "data."}
        instances = {key: value for key, value in objects.items() if key[:5] != "data."}
        if isinstance(data, TorchDataset):
            del instances["data"]
        for key in instances.keys() & {"model", "data"}:
            config.pop(key)

        def create_data(data_class: type[Any], **arguments: Any) -> Any:
            if data is None:
                return data_class(**arguments | data_objects)
            return TorchDatasetModule(data, **arguments | data_objects)

        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                instantiators = [(create_data, LightningDataModule, True)]
                components: Namespace = self.instantiate(config, instantiators=instantiators)
        except ValueError as error:  # jsonargparse wraps what a class raises
            cause = error.__cause__
            raise cause if isinstance(cause, EvolensError) else UsageError(str(error)) from None
        for key, instance in instances.items():
            components[key] = instance
        return components


def validate_objects(config: Namespace, flags: Sequence[str], objects: Objects) -> None:
    """Raise unless `objects` suit `config`, and include those of the run that it inherits from."""
    names = {*objects, *get_flag_names(flags)}
    section_types = {"model": LightningModule, "data": LightningDataModule | TorchDataset}
    for key, value in objects.items():
        actual = f"a {type(value).__name__}"
        if key not in section_types:
            section, _, name = key.partition(".")
            is_known = f"data.init_args.{name}" in config if section == "data" else key in config
            is_allowed = section in ("data", "trainer", "optimizer", "lr_scheduler")
            require(is_known and is_allowed, key, "a known setting, given as plain data", actual)
            continue
        expected = "a LightningModule" if key == "model" else "a data module or a torch Dataset"
        require(isinstance(value, section_types[key]), key, expected, actual)
        arguments = sorted(name for name in names if name.startswith(f"{key}."))
        if arguments and not isinstance(value, TorchDataset):
            raise UsageError(
                f"{arguments[0]} cannot change the {key} object: pass it to {type(value).__name__}"
            )
    for key, description in (config.get(OBJECTS_KEY) or {}).items():
        replacements = {key, key.partition(".")[0], *["data.root"] * (key == "data")}
        if names.isdisjoint(replacements):
            raise UsageError(
                f"the stored settings had a Python object as {key}, {description:.80}: pass it "
                f"again from Python, or replace it with --{key}"
            )


def get_flag_names(flags: Sequence[str]) -> set[str]:
    """Return the names of the settings in `flags`, as in "model.lr"."""
    names = (flag.partition("=")[0][2:] for flag in flags if flag.startswith("--"))
    return {name.replace(".init_args.", ".") for name in names}


def get_run_options(config: Namespace, objects: Objects) -> dict[str, Any]:
    """Return those arguments of a `RunConfig` that come straight from the parsed `config`."""
    return {
        "output_directory": Path(config.out).expanduser() if config.out else None,
        "is_data_object": any(key[:4] == "data" and key != "data.transform" for key in objects),
        "max_escape": _get_max_escape(config),
        "max_overkill": config.max_overkill,
        "rescue": config.rescue,
        "wandb": config.wandb,
    }


def _get_max_escape(config: Namespace) -> float | None:
    return config.max_escape if isinstance(config.max_escape, float) else None


def _describe_object(value: Any) -> str:
    """Return `repr(value)` without what varies: addresses, and the state of imgaug's samplers."""
    return " ".join(re.sub(r" at 0x\w+|nb_prefetch=.*?other_param=", "", repr(value)).split())


def _refuse_hyperparameter(value: Any) -> None:
    raise UsageError(f"a Classifier's arguments must be plain data, got a {type(value).__name__}")
