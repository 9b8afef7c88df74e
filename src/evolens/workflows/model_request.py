"""The settings that the commands on a trained model share: the model and its test data."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from evolens.core.card import Card
from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError, UsageError, require
from evolens.core.importing import pause_garbage_collection
from evolens.core.runs import Run
from evolens.data.frames import Frames
from evolens.data.held_out import load_held_out
from evolens.data.settings import DataSettings
from evolens.data.sources import describe_origin
from evolens.data.stored import StoredData
from evolens.workflows.cached_export import get_cached_export_path
from evolens.workflows.parsing import Parser, expand_boolean_flags

if TYPE_CHECKING:
    from evolens.runtime.inspector import Inspector
    from evolens.workflows.checkpoint_model import CheckpointModel

logger = logging.getLogger(__name__)

Grouping = Literal["auto", "copies", "off"]
Columns = dict[str, str | int]
Budget = float | Literal["off"]

# Type, default and help text, by flag.
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "paths": (str, None, "Images and directories. By default the run's test images."),
    "--data.root": (str | None, None, "Other images than the run's own."),
    "--data.group_by": (str | None, None, "A pattern on the path that marks shots of one part."),
    "--data.grouping": (Grouping | None, None, "How much is inferred from pixels; default auto."),
    "--data.columns": (Columns | None, None, "A label file's columns, as in {label: defect}."),
    "--out": (str | None, None, "The output path."),
    "--max_escape": (Budget | None, None, "Store another escape budget first."),
    "--max_overkill": (Budget | None, None, "Store another overkill budget first."),
    "--threshold": (float | None, None, "Store a rule first that passes the scores below this."),
    "--robustness_frames": (int | None, None, "Frames to test under harmless changes; 0 for none."),
    "--trainer.accelerator": (str, "auto", "The device type."),
    "--json": (bool, False, "Print JSON."),
}
_DATA_FLAGS = tuple(flag for flag in _FLAGS if flag.startswith("--data."))
_BUDGET_FLAGS = ("--max_escape", "--max_overkill")
# The summary and the flags of each command.
_COMMANDS = {
    "validate": (
        "Score a model on its validation images.",
        ("--data.root", *_BUDGET_FLAGS, "--threshold"),
    ),
    "test": (
        "Score a model on test images, and write metrics.json and report.html.",
        (*_DATA_FLAGS, *_BUDGET_FLAGS, "--robustness_frames", "--out"),
    ),
    "compare": (
        "Score two models on the images that are new to both, and write comparison.html.",
        (*_DATA_FLAGS, "--out", "--json"),
    ),
    "predict": (
        "Print each image's top three classes, with index, name and confidence.",
        ("paths", "--data.root", "--json"),
    ),
    "export": (
        "Write a model as one ONNX file, with its classes, preprocessing and decision rule.",
        ("--out", *_BUDGET_FLAGS, "--data.root"),
    ),
}


@dataclass(frozen=True)
class ModelRequest:
    """A model's path, and the parsed options of the command."""

    file: Path
    root: str | None = None
    group_by: str | None = None
    grouping: Grouping | None = None
    columns: Columns | None = None
    out: str | None = None
    max_escape: Budget | None = None
    max_overkill: Budget | None = None
    threshold: float | None = None
    robustness_frames: int | None = None  # None chooses the count from the input size
    accelerator: str = "auto"
    json: bool = False
    is_run_directory: bool = False  # the argument was a directory, resolved to its best.ckpt
    paths: Sequence[str] = ()

    def __post_init__(self) -> None:
        if (threshold := self.threshold) is not None:
            require(0 < threshold < 1, "threshold", "a score in (0, 1)", threshold)
            for flag, rate in zip(_BUDGET_FLAGS, self._budgets, strict=True):
                if rate not in (None, "off"):
                    raise UsageError(
                        f"--threshold {threshold:g} and {flag} {rate} both set the pass "
                        "threshold: give only one"
                    )
        frame_count = self.robustness_frames or 0
        require(frame_count >= 0, "robustness_frames", ">= 0", frame_count)

    @property
    def run(self) -> Run:
        return Run(self.file.parent)

    @property
    def is_main_model(self) -> bool:
        """Whether the file is its run's best checkpoint or model.onnx."""
        return self.file in (self.run.best, self.run.model)

    @property
    def output_directory(self) -> Path | None:
        """The value of --out, for a command that writes several files."""
        directory = Path(self.out).expanduser() if self.out else None
        if directory and directory.is_file():
            raise UsageError(f"--out must be a directory, got the file {directory}")
        return directory

    @property
    def _budgets(self) -> tuple[Budget | None, Budget | None]:
        return self.max_escape, self.max_overkill

    def load_checkpoint(self) -> CheckpointModel:
        """Load the model, which must be a checkpoint."""
        if self.file.suffix.lower() == ".onnx":
            raise UsageError(f"expected a run directory or a checkpoint, got {self.file}")
        with pause_garbage_collection():
            from evolens.workflows.checkpoint_model import CheckpointModel

        model = CheckpointModel(self.file, StoredData(self.run, self.root), self.accelerator)
        if self.threshold is not None:
            model.set_threshold(self.threshold)
        elif self._budgets != (None, None):
            model.set_budget(*(None if rate == "off" else rate for rate in self._budgets))
        return model

    def load_model(self) -> CheckpointModel | Inspector:
        """Load the model. A model file needs no torch, nor does a checkpoint's cached export."""
        if self.threshold is not None or self._budgets != (None, None):
            return self.load_checkpoint()
        from evolens.runtime.inspector import Inspector

        if self.file.suffix.lower() == ".onnx":
            return Inspector(self.file, low_latency=False)
        if self.accelerator == "auto":
            with suppress(EvolensError):  # it is missing or damaged
                return Inspector(get_cached_export_path(self.file), low_latency=False)
        return self.load_checkpoint()

    def find_run_data(self, card: Card, split: str) -> StoredData | None:
        """Return the run's data if the request refers to it, or None for other data."""
        data = StoredData(self.run)
        # A model file may have been copied next to another model's manifest.
        is_in_run = self.file.with_suffix(".ckpt").is_file() or self.file == self.run.model
        if not (is_in_run and (self.run.manifest.is_file() or data.custom_class_path)):
            return None
        if self.root is None or data.is_rooted_at(self.root):
            return data
        moved_data = StoredData(self.run, self.root)
        if not moved_data.is_rooted_at(self.root):  # the original root still exists
            return None
        return moved_data if split == "val" or moved_data.contains_training_images(card) else None

    def load_frames(self, card: Card, split: str) -> tuple[Frames, str]:
        """Load the images to evaluate on, and return them with a description of their origin."""
        if data := self.find_run_data(card, split):
            logger.info(f"Data: {card.origin}.")
            overrides = {self.group_by, self.grouping} - {None}
            if overrides - {data.settings.group_by, data.settings.grouping}:
                logger.info("The run's own split keeps the groups in its manifest.csv.")
            return data.load_frames(card, split), card.origin
        if split == "val":  # any other data could contain training images
            raise UsageError(
                "validate scores a model in its run directory, on that run's validation images: "
                "for other images, use `evolens test` with --data.root"
            )
        return self._load_held_out(card)

    def load_unseen_frames(self, card: Card) -> tuple[Frames, str]:
        """Like `load_frames` for "test", but with the images added to the run's own data since."""
        # A model that was trained on arrays recognizes no image, so its stored split must do.
        if self.root and not card.seen and (data := self.find_run_data(card, "test")):
            return data.load_frames(card, "test"), card.origin
        return self._load_held_out(card)

    def _load_held_out(self, card: Card) -> tuple[Frames, str]:
        settings = DataSettings(
            root=self.root,
            group_by=self.group_by,
            grouping=self.grouping or "auto",
            columns=self.columns,
        )
        root = Path(self.root).expanduser().absolute() if self.root else None
        origin = describe_origin(settings) if root else card.origin
        logger.info(f"Data: {origin}.")
        card = StoredData(self.run).restore_signatures(card)
        return load_held_out(root, card, settings), origin


def parse_model_request(command: str, args: Sequence[str]) -> ModelRequest:
    """Parse the `args` of `evolens COMMAND RUN ...`."""
    return parse_model_requests(command, args, ("run",))[0]


def parse_model_requests(
    command: str, args: Sequence[str], model_names: Sequence[str]
) -> list[ModelRequest]:
    """Return one request, with all options, for each positional argument in `model_names`."""
    summary, flags = _COMMANDS[command]
    parser = Parser(prog=f"evolens {command}", description=summary)
    for name in model_names:
        parser.add_argument(name, type=str, help="A run directory, a checkpoint or a model file.")
    for flag in (*flags, "--trainer.accelerator"):
        flag_type, default, help_text = _FLAGS[flag]
        options = {"default": default} if flag.startswith("-") else {"nargs": "*"}
        parser.add_argument(flag, type=flag_type, help=help_text, **options)
    parsed_args = parser.parse_args(expand_boolean_flags(parser, args))
    values = {
        key.rpartition(".")[2]: value for key, value in parsed_args.items() if value is not None
    }
    paths = [Path(values.pop(name)).expanduser() for name in model_names]
    return [
        ModelRequest(_find_model_file(path), is_run_directory=path.is_dir(), **values)
        for path in paths
    ]


def _find_model_file(path: Path) -> Path:
    if not path.exists():
        raise EvolensError(
            f"{path} does not exist: name a run directory, a checkpoint or a model file"
        )
    if path.is_dir() and not Run(path).best.exists():
        raise EvolensError(f"{path} has no best.ckpt: is it a finished run?")
    return Run(path).best if path.is_dir() else path


def format_export_refusal(run: Run, reason: str) -> str:
    """Return `reason`, followed by the command that exports the run's model regardless."""
    return (
        f"{reason}\n{run.directory} is not exported by default. To export it regardless, name "
        f"the checkpoint: evolens export {quote_argument(run.best.as_posix())}"
    )
