"""Recursive listing of image files, without the metadata that operating systems and tools add."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from evolens.core.image_formats import IMAGE_SUFFIXES, SIGNATURE_LENGTH, identify_format

_IGNORED_NAMES = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"}
)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory called `name` is never data."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def is_image_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is an image, even in a format that cannot be decoded.

    The suffix decides. Only a file with no suffix, or a numeric one, is identified by content.
    """
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122
    if suffix and not suffix[1:].isdecimal():
        return suffix in IMAGE_SUFFIXES
    try:
        if not Path(path).is_file():  # opening a FIFO would block
            return False
        with Path(path).open("rb") as file:
            return identify_format(file.read(SIGNATURE_LENGTH)) is not None
    except OSError:
        return False


def find_images(
    directory: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[Path]:
    """Yield the image files below `directory` in name order, following acyclic symlinks.

    A directory that cannot be listed raises `OSError`, unless `on_error` receives the error.
    """
    return map(Path, find_image_paths(str(directory), on_error))


def find_image_paths(
    directory: str,
    on_error: Callable[[OSError], None] | None = None,
    _ancestors: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """Like `find_images`, with strings, which take a third of the time of `Path` objects."""
    real_path = os.path.realpath(directory)
    if real_path in _ancestors:
        return
    try:
        with os.scandir(directory) as entries:
            children = sorted((entry.name, entry.path, _is_directory(entry)) for entry in entries)
    except OSError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    for name, path, is_directory in children:
        if is_ignored_name(name):
            continue
        if is_directory:
            yield from find_image_paths(path, on_error, _ancestors | {real_path})
        elif is_image_file(path):
            yield path


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a symlink to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
