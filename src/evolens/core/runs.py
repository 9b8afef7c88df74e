"""The files of a run directory, and finding and reading config files."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from evolens.core.errors import EvolensError, UsageError
from evolens.core.files import write_text

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the presets inside the package; a checkout has them at its top.
PRESETS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)
OBJECTS_KEY = "objects"  # in config.yaml: a description of each setting that was a Python object


class RunLockedError(EvolensError):
    """Another process is writing to a run directory."""


class _RunFile:
    """A read-only attribute of `Run`: the path of the file `name` in its directory."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: Run | None, owner: type | None = None) -> Path:
        return Path(self._name) if run is None else run.directory / self._name


@dataclass(frozen=True)
class Run:
    """The files of one `fit` or `search`. None refers to the directory, so it can move."""

    directory: Path

    config = _RunFile("config.yaml")
    manifest = _RunFile("manifest.csv")
    listing_digest = _RunFile(".listing")  # of the data's file listing at the time of the split
    frames = _RunFile("frames.npz")  # data that was a Python object, which no setting can recreate
    out_of_fold = _RunFile("folds.npz")  # the out-of-fold predictions of a `fit --folds`
    best = _RunFile("best.ckpt")
    last = _RunFile("last.ckpt")
    unfinished = _RunFile(".unfinished")  # marks a started `fit`; only such a run is resumed
    # One row per epoch: epoch, train_loss, val_loss, val_top1, val_macro_f1, lr.
    history = _RunFile("history.csv")
    journal = _RunFile("journal.jsonl")
    front = _RunFile("front.csv")  # one row for each finalist of a search, the winner first
    model = _RunFile("model.onnx")
    wandb_id = _RunFile("wandb/run-id.txt")

    def __fspath__(self) -> str:
        return str(self.directory)

    __str__ = __fspath__

    def get_epoch_path(self, epoch: int) -> Path:
        return self.directory / f"epoch-{epoch:03}.ckpt"

    @property
    def is_free(self) -> bool:
        """Whether a new run here would overwrite nothing."""
        paths = (self.config, self.manifest, self.best, self.last, self.history, self.journal)
        return not any(path.exists() for path in paths)

    def write_config(self, settings: dict[str, Any]) -> None:
        """Record the settings, in a form that `--config` takes."""
        write_text(self.config, yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and hold its write lock; raise RunLockedError if it is held."""
        if self.directory.is_file():
            raise UsageError(f"{self.directory} is a file: --out must name a run directory")
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.directory / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise RunLockedError(
                f"{self.directory} is in use by another run: wait for it, or choose another --out"
            ) from None
        try:
            yield
        finally:
            lock.release()


def iterate_default_runs(name: str) -> Iterator[Run]:
    """Yield the default runs of a preset, in order: runs/NAME, runs/NAME-2 and so on.

    Each trial of a W&B sweep has its own, so that none resumes another's work.
    """
    if sweep_id := os.environ.get("WANDB_SWEEP_ID"):
        name = f"sweep-{sweep_id}/{os.environ.get('WANDB_RUN_ID', name)}"
    for number in count(1):
        yield Run(Path("runs") / (name if number == 1 else f"{name}-{number}"))


def get_class_path(class_type: type) -> str:
    """Return the import path of `class_type`, as in a config's `class_path`."""
    return f"{class_type.__module__}.{class_type.__qualname__}"


def import_class(class_path: str, required_by: str) -> Any:
    """Import the class at `class_path`. `required_by` names its user in the error message."""
    module_name, _, class_name = class_path.rpartition(".")
    try:
        return getattr(import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise EvolensError(
            f"{required_by} needs the class {class_path}: put its directory on PYTHONPATH"
        ) from error


def find_config(name: str) -> Path:
    """Look in the working directory, then `./configs/`, then among the packaged presets."""
    for directory in (Path(), Path("configs"), PRESETS):
        if (directory / name).is_file():
            return directory / name
    presets = ", ".join(sorted(path.name for path in PRESETS.glob("*.yaml")))
    raise UsageError(f"no config {name!r} here, in ./configs or among the presets: {presets}")


def read_config_text(path: Path) -> str:
    """Return the text of a UTF-8 or UTF-16 YAML config file; empty if it sets nothing."""
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
        settings: Any = yaml.safe_load(text)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} holds no settings: write them as `name: value` lines")
    return text if settings else ""
