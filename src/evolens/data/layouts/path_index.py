"""Matching the paths and ids in a label file to image files."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from evolens.core.errors import EvolensError
from evolens.core.file_discovery import find_image_paths
from evolens.data.class_names import get_class_key
from evolens.data.manifest import Row
from evolens.data.split_names import find_split_word


def list_images(root: Path, on_error: Callable[[OSError], None] | None = None) -> list[str]:
    """Return the paths of the images under `root`, relative to it and with forward slashes."""
    start = len(os.path.join(root, ""))  # noqa: PTH118
    return [path[start:].replace(os.sep, "/") for path in find_image_paths(str(root), on_error)]


def _get_path_key(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


@cache
def _get_directory_splits(directory: str) -> frozenset[str]:
    return frozenset(find_split_word(name)[0] for name in directory.split("/"))


class PathIndex:
    """Image paths by name, ignoring case, Unicode normalization and a missing extension."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = set(paths)
        self._entries: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for path in paths:
            key = _get_path_key(path)
            for spelling in (key, key.rpartition(".")[0]):
                self._entries[spelling.rpartition("/")[2]].append((f"/{spelling}", path))

    def has_name(self, name: str) -> bool:
        """Return whether an image has the file name or stem `name`."""
        return _get_path_key(name) in self._entries

    def resolve_paths(
        self, rows: Sequence[Row], label_file: Path, directory: str = ""
    ) -> list[str | None]:
        """Return the indexed path that each row refers to, or None.

        Args:
            rows: A path may omit leading directories, or have more than the indexed path. The
                split and the label choose among several matches.
            label_file: The file that lists `rows`, for the error if a match is ambiguous.
            directory: The label file's directory, relative to the indexed root.
        """
        joined_paths = [posixpath.normpath(posixpath.join(directory, row.path)) for row in rows]
        # Where most paths are complete, a missing file must not match one in another directory.
        are_complete = 2 * sum(path in self._paths for path in joined_paths) > len(rows)
        return [
            path
            if path in self._paths
            else self._match_row(row, path, label_file, directory, are_complete)
            for row, path in zip(rows, joined_paths, strict=True)
        ]

    def _match_row(
        self, row: Row, joined_path: str, label_file: Path, directory: str, is_complete: bool
    ) -> str | None:
        joined_key = f"/{_get_path_key(joined_path)}"
        key = "/" + _get_path_key(posixpath.normpath(row.path)).lstrip("/")
        key = key.rpartition("/../")[2] if "/../" in key else key[1:]
        matches = [
            (spelling, path)
            for spelling, path in self._entries.get(key.rpartition("/")[2], ())
            if spelling.endswith(f"/{key}") or f"/{key}".endswith(spelling)
            if spelling == joined_key or not is_complete
        ]
        preferences: tuple[Callable[[str, str], bool], ...] = (
            lambda spelling, _: spelling == joined_key,
            lambda _, path: path.startswith(f"{directory}/"),
            lambda _, path: (
                bool(row.split) and row.split in _get_directory_splits(path.rpartition("/")[0])
            ),
            lambda _, path: get_class_key(row.label) in map(get_class_key, path.split("/")[:-1]),
            lambda spelling, _: spelling == f"/{key}",
            # Competitions publish labels for the training images only.
            lambda _, path: (
                "train" in _get_directory_splits(path.rpartition("/")[0]) and not row.split
            ),
        )
        for is_preferred in preferences:
            if len(matches) > 1:
                matches = [match for match in matches if is_preferred(*match)] or matches
        if len(matches) > 1:
            raise EvolensError(
                f"{label_file}: {row.path} could be {matches[0][1]} or {matches[1][1]}: give each "
                "path with its directory and extension"
            )
        return matches[0][1] if matches else None
