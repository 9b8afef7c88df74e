"""Parsing the settings of `search`: its own, and `fit`'s `data`, `model` and `trainer` sections."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import NonNegativeInt, PositiveInt
from lightning.pytorch import Trainer

from evolens.core.errors import UsageError, require
from evolens.core.runs import PRESETS, find_config, get_class_path, read_config_text
from evolens.evolution.settings import SearchSettings
from evolens.nas.config import SearchConfig
from evolens.nas.teacher import get_teacher_settings
from evolens.nets.backbones.efficientnet import Variant
from evolens.training.datamodule import ImageData
from evolens.training.genome import GenomeClassifier
from evolens.workflows.parsing import get_flag_values
from evolens.workflows.run_parser import (
    Argument,
    Layer,
    Objects,
    RunParser,
    get_run_options,
    validate_objects,
)

_FIT_KEYS = {"monitor", "seed_everything", "checkpoint_every"}
_ARGUMENTS: list[Argument] = [
    ("workers", PositiveInt | None, None, "Candidates at once; default one a core, four a GPU."),
    ("cluster", str | None, None, "Train on the Dask cluster at this address, tcp://HOST:PORT."),
    ("teacher", str | None, None, "Learn from this finished `fit`, on its data and its split."),
    ("teacher_stages", PositiveInt | None, None, "The teacher's stages to reuse; usually 3."),
    ("pretrained", bool | None, None, "Grow on pretrained stages; the default on large images."),
    ("pretrained_variant", Variant | None, None, "Their EfficientNet: b3, or b0 under limits."),
    ("pretrained_weights", str | None, None, "A local file of its weights, for offline use."),
    ("folds", NonNegativeInt | None, None, "Cross-validate on them; the default on small sets."),
]
# The Trainer's other arguments are about logs, checkpoints, validation and several processes.
# A candidate has none of those.
_TRAINER_ARGUMENTS = {
    *("accelerator", "devices", "precision", "max_epochs", "limit_train_batches", "benchmark"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "deterministic"),
}
# With the three sections, these make a journal's results comparable.
_IDENTITY_FLAGS = {
    *("--seed", "--space", "--short_images", "--final_epochs", "--teacher_stages"),
    *("--max_params", "--max_macs", "--max_latency_ms", "--pretrained_variant"),
}
_LOCATION_FLAGS = {
    *("--data.root", "--data.builtin", "--data.earlier"),
    *("--trainer.accelerator", "--trainer.devices"),
}


def parse_search_config(
    config_paths: Sequence[Path], flags: Sequence[str], objects: Objects | None = None
) -> SearchConfig:
    """Parse the config files and then `flags`, and validate them before any data is read."""
    parser, objects = _create_parser(), objects or {}
    # Every config builds on the packaged preset, so it needs to name only what differs.
    paths = [PRESETS / "search.yaml", *(config_paths or [find_config("search.yaml")])]
    layers: list[Layer] = []
    for path in paths:
        layers.append(text := read_config_text(path))
        if _FIT_KEYS & set(yaml.safe_load(text) or ()):
            raise UsageError(
                f"{path.name} is for the other job: run `evolens fit --config {path.name}`"
            )
    config = parser.parse_layers(layers, flags)
    if config.teacher:
        require("data" not in objects, "data", "unset with --teacher", "a Python object")
        config = parser.parse_layers([*layers, get_teacher_settings(config.teacher)], flags)
        strengths = list(config.strengths)
        require(strengths == [1], "strengths", "[1] with --teacher", strengths)
        require(config.space == "extended", "space", "extended with --teacher", config.space)
    require(config.teacher or not config.teacher_stages, "teacher", "given with its stages")
    _resolve_pretrained_flags(config)
    epochs = config.trainer.max_epochs
    require(epochs is None or epochs > 0, "trainer.max_epochs", "> 0", epochs)
    settings = SearchSettings(**{f.name: config[f.name] for f in fields(SearchSettings)})
    validate_objects(config, flags, objects)
    data = parser.create_components(config, objects).data
    require(isinstance(data, ImageData), "data", "an ImageData", f"a {type(data).__name__}")
    serialized = parser.serialize(config, objects)
    GenomeClassifier("C3,1,32", **serialized["model"])  # validates the arguments
    if serialized["data"]["class_path"] == get_class_path(ImageData):
        serialized["data"] = serialized["data"]["init_args"]
    trainer = {key: value for key, value in serialized["trainer"].items() if value is not None}
    return SearchConfig(
        **get_run_options(config, objects),
        name=paths[-1].stem,
        data=data,
        is_budget_explicit=config.max_escape is not None or config.max_overkill is not None,
        serialized=serialized,
        settings=settings,
        model_arguments=serialized["model"],
        epochs=trainer.pop("max_epochs", None),
        devices=trainer.pop("devices"),
        trainer_arguments=trainer,
        worker_count=serialized["workers"],
        cluster=config.cluster,
        teacher=config.teacher,
        teacher_stages=serialized["teacher_stages"],
        pretrained=config.pretrained,
        pretrained_variant=config.pretrained_variant,
        pretrained_weights=config.pretrained_weights,
        fold_count=serialized["folds"],
        identity_flags=_get_identity_flags(serialized),
        default_identity_flags=_get_identity_flags(parser.serialize(parser.parse_layers([]))),
    )


def _resolve_pretrained_flags(config: Namespace) -> None:
    require(config.folds != 1, "folds", "0, or 2 or more", config.folds)
    if config.teacher or config.space == "classic":
        expected = "unset with --teacher or the classic space"
        require(not config.pretrained, "pretrained", expected, config.pretrained)
        require(not config.folds, "folds", expected, config.folds)
    if config.folds:  # only a search on pretrained stages cross-validates
        require(config.pretrained is not False, "folds", "0 with --pretrained false", config.folds)
        config.pretrained = True
    if config.pretrained_weights:
        config.pretrained_weights = str(Path(config.pretrained_weights).expanduser().absolute())


def _create_parser() -> RunParser:
    description = "Evolve a network. `--data.help ImageData` lists the --data.* settings."
    parser = RunParser(prog="evolens search", description=description, dump_header=None)
    parser.add_argument("-c", "--config", action="config", help="A preset or a file of settings.")
    parser.add_run_arguments(_ARGUMENTS)
    parser.add_class_arguments(SearchSettings)
    parser.add_subclass_arguments(ImageData, "data", fail_untyped=False)
    parser.add_class_arguments(GenomeClassifier, "model", skip={"genome", "ema"}, instantiate=False)
    skipped = {*signature(Trainer).parameters} - _TRAINER_ARGUMENTS
    parser.add_class_arguments(Trainer, "trainer", skip=skipped, instantiate=False)
    return parser


def _get_identity_flags(serialized: Mapping[str, Any]) -> dict[str, Any]:
    return {
        flag: value
        for flag, value in get_flag_values(serialized).items()
        if flag in _IDENTITY_FLAGS or ("." in flag and flag not in _LOCATION_FLAGS)
    }
