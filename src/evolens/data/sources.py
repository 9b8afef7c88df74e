"""The location and the description of a data set, built-in ones included."""

import logging
from pathlib import Path

from evolens.core.files import get_cache_directory
from evolens.data.cache import create_cache_error, lock_cache_entry
from evolens.data.settings import DataSettings

logger = logging.getLogger(__name__)

MNIST = Path(__file__).parent / "mnist"
MARKER = ".synthetic"  # a file in each directory of synthetic frames
ORIGINS = {"mnist": "MNIST (built in)", "tabs": "synthetic tab frames (built in)"}
SYNTHETIC = "synthetic tab frames"


def resolve_root(settings: DataSettings) -> Path:
    """Return the data set's directory or label file. Built-in tab frames are drawn on first use."""
    if settings.root is not None:
        return Path(settings.root).expanduser()
    if settings.builtin == "mnist":
        return MNIST
    directory = get_cache_directory() / "synthetic-tabs-1"
    try:
        with lock_cache_entry(directory, "the synthetic tab frames"):
            if not (directory / MARKER).exists():
                from evolens.data.synthetic.generator import draw_dataset

                logger.info("Drawing the synthetic tab frames, once.")
                draw_dataset(directory)
    except OSError as error:
        raise create_cache_error("the synthetic tab frames", error) from None
    return directory


def is_synthetic(root: Path) -> bool:
    """Return whether `root` is a synthetic data set, or a split or a manifest in one."""
    return any((directory / MARKER).is_file() for directory in (root, root.absolute().parent))


def describe_origin(settings: DataSettings) -> str:
    """Return a description of the data set for reports, without its full path."""
    if settings.root is None:
        return ORIGINS[settings.builtin]
    root = resolve_root(settings)
    return SYNTHETIC if is_synthetic(root) else f"the images in {root.resolve().name}"
