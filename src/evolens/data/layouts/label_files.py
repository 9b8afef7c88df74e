"""Label files: one that is given as the root, and those found in a data set's directory."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError, UsageError
from evolens.core.file_discovery import is_ignored_name
from evolens.data.class_names import get_class_key, split_words
from evolens.data.columns import Columns
from evolens.data.layouts.label_lists import merge_repeated_rows, split_label_lists
from evolens.data.layouts.masks import find_masks
from evolens.data.layouts.path_index import PathIndex, list_images
from evolens.data.layouts.tree import create_multiple_datasets_error
from evolens.data.manifest import SPLITS, Manifest, Row
from evolens.data.split_names import find_split_word, parse_split_name
from evolens.data.tables import IMAGE_NAME

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".json", ".jsonl")
_LABEL_WORD = re.compile(r"labels?|class|classes|annotations?|gt|truth|manifest|meta|splits?")
_IGNORED_STEM = re.compile(r"submission|prediction|result|verdict|report|readme|licen[cs]e", re.I)
_MAX_FILES_PER_DIRECTORY = 20  # more are annotations of single images
_MAX_SPLIT_OVERLAP = 0.1  # fraction of the images; more means alternative splits, such as folds


@dataclass
class LabelFiles:
    """The label files of a directory.

    Args:
        rows: The rows of each usable file, with paths relative to the directory.
        errors: Why each other file that lists images is unusable.
    """

    rows: dict[Path, list[Row]] = field(default_factory=dict)
    errors: dict[Path, EvolensError] = field(default_factory=dict)


def has_label_name(path: Path) -> bool:
    """Return whether `path` is named like a label file, as `labels.csv` or `train.txt`."""
    words = split_words(path.stem)
    return bool(find_split_word(path.stem)[0]) or any(map(_LABEL_WORD.fullmatch, words))


def read_label_file(path: Path, columns: Columns | None, classes: Collection[str] = ()) -> Manifest:
    """Read a label file that is a data set's root. `classes` are a model's, if there is one."""
    rows = unify_labels(split_label_lists(Manifest.read(path, columns).rows, classes))
    rows = merge_repeated_rows(rows)
    directory = path.absolute().parent
    base = max(
        (directory, directory / "images"),
        key=lambda base: sum(_find_file(base, row.path) is not None for row in rows[:20]),
    )
    paths = [_find_file(base, row.path) for row in rows]
    if 2 * paths.count(None) > len(rows):
        # The paths omit an extension or a directory, or they are from another machine.
        base, image_paths = directory, list_images(directory, on_error=lambda _: None)
        if not image_paths and _LABEL_WORD.fullmatch(directory.name.lower()):  # as annotations/
            base = directory.parent
            image_paths = list_images(base, on_error=lambda _: None)
        masks = find_masks(base, image_paths)
        index = PathIndex([image_path for image_path in image_paths if image_path not in masks])
        split = find_split_word(path.stem)[0]
        paths = index.resolve_paths([row._replace(split=row.split or split) for row in rows], path)
    rows = [row._replace(path=new or row.path) for row, new in zip(rows, paths, strict=True)]
    return Manifest(rows, base)


def _find_file(base: Path, path: str) -> str | None:
    """Return the spelling of `path` that exists; each component may be in NFC or NFD form."""
    if os.path.isfile(os.path.join(base, path)):  # noqa: PTH113, PTH118
        return path
    if path.isascii():
        return None
    names: list[str] = []
    for name in path.split("/"):
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        existing = (item for item in spellings if (base / "/".join([*names, item])).exists())
        names.append(next(existing, name))
    return "/".join(names) if (base / "/".join(names)).is_file() else None


def unify_labels(rows: Sequence[Row]) -> list[Row]:
    """Give labels that differ only in case, or as 1 and 1.0, their commonest spelling."""
    spellings: dict[str, str] = {}
    labels = {}
    for label, _ in Counter(label for row in rows for label in row.labels).most_common():
        key = re.sub(r"^(\d+)\.0+$", r"\1", get_class_key(label))
        is_letter = len(label) == 1 and label.isalpha()  # "a" and "A" are different classes
        labels[label] = label if is_letter else spellings.setdefault(key, label)
    return [row.replace_labels(labels[label] for label in row.labels) for row in rows]


def _list_candidates(directory: Path, is_top_level: bool = True) -> Iterator[Path]:
    """Yield possible label files down to the level of splits, not counting lone directories."""
    with os.scandir(directory) as entries:
        names = [
            (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())  # noqa: PTH112
            for entry in entries
            if not is_ignored_name(entry.name)
        ]
    paths = [
        directory / name
        for name, is_directory in names
        if not is_directory and name.lower().endswith(_SUFFIXES) and not _IGNORED_STEM.search(name)
    ]
    if len(paths) > _MAX_FILES_PER_DIRECTORY:
        paths = [path for path in paths if path.suffix.lower() == ".csv" or has_label_name(path)]
    yield from sorted(paths) if len(paths) <= _MAX_FILES_PER_DIRECTORY else ()
    subdirectories = sorted(directory / name for name, is_directory in names if is_directory)
    if len(subdirectories) == 1 and not subdirectories[0].is_symlink():
        yield from _list_candidates(subdirectories[0], is_top_level)
    elif is_top_level:
        for subdirectory in subdirectories:
            yield from _list_candidates(subdirectory, is_top_level=False)


def find_label_files(
    root: Path, paths: Sequence[str], columns: Columns | None, classes: Collection[str] = ()
) -> LabelFiles:
    """Read the files in `root` that list some of the images `paths`. `classes` are a model's."""
    label_files = LabelFiles()
    if not (candidates := list(_list_candidates(root))):
        return label_files
    index = PathIndex(paths)
    for path in candidates:
        if index.has_name(path.stem):
            continue  # the annotation of one image
        try:
            if rows := _read_rows(root, path, index, columns):
                label_files.rows[path] = rows
        except UsageError:
            raise
        except EvolensError as error:
            if _lists_images(path, index):
                label_files.errors[path] = error
    all_rows = [row for rows in label_files.rows.values() for row in rows]
    split_rows = iter(split_label_lists(all_rows, classes))
    for rows in label_files.rows.values():
        rows[:] = islice(split_rows, len(rows))
    return label_files


def _read_rows(root: Path, path: Path, index: PathIndex, columns: Columns | None) -> list[Row]:
    """Return the rows of `path` with resolved paths, or none if it lists no image in `index`."""
    directory = "/".join(path.parent.relative_to(root).parts)
    split = find_split_word(path.stem)[0]
    rows = Manifest.read(path, columns, requires_labels=False).rows
    if any(row.digest for row in rows):
        return []  # the manifest of a run that is stored inside the data set
    rows = [row._replace(split=row.split or split) for row in merge_repeated_rows(rows)]
    paths = index.resolve_paths(rows, path, directory)
    if not any(paths):
        if rows and IMAGE_NAME.fullmatch(rows[0].path):
            raise EvolensError(f"{path} lists no image under {root}; the first is {rows[0].path}")
        return []
    return [
        row._replace(path=resolved_path or posixpath.join(directory, row.path))
        for row, resolved_path in zip(rows, paths, strict=True)
    ]


def _lists_images(path: Path, index: PathIndex) -> bool:
    """Return whether the start of an unusable label file mentions images."""
    with path.open("rb") as file:
        text = file.read(4096).replace(b"\0", b"").decode("utf-8", "replace")
    words = re.split(r"[\s,;|\"/\\]+", text)
    return sum(bool(IMAGE_NAME.fullmatch(word)) or index.has_name(word) for word in words) > 1


def merge_label_files(root: Path, rows_by_file: dict[Path, list[Row]]) -> list[Row]:
    """Combine the rows of several files. An image in two splits keeps the held-out one."""
    label_sets: dict[Path, set[str]] = defaultdict(set)
    for path, rows in rows_by_file.items():
        prefix = "/".join(path.parent.relative_to(root).parts) + "/"
        if not parse_split_name(path.parent.name) and rows[0].path.startswith(prefix):
            label_sets[path.parent].update(
                get_class_key(label) for row in rows for label in row.labels if label
            )
    distinct_sets = {frozenset(labels) for labels in label_sets.values() if len(labels) > 1}
    if len(distinct_sets) > 1:
        names = (str(directory.relative_to(root)) for directory in label_sets)
        raise create_multiple_datasets_error(root, names)

    # trainval.txt adds nothing where train.txt and val.txt exist.
    has_val = any(find_split_word(path.stem)[0] == "val" for path in rows_by_file)
    merged: dict[str, tuple[Path, Row]] = {}
    repeated_rows, overlaps = [], []
    for path, rows in rows_by_file.items():
        is_union = has_val and "trainval" in "".join(split_words(path.stem))
        for row in rows:
            row = row._replace(split="") if is_union else row
            first_path, first_row = merged.setdefault(row.path, (path, row))
            if first_path == path:
                if first_row is not row:
                    repeated_rows.append(row)
                continue
            if len({get_class_key(first_row.label), get_class_key(row.label)} - {""}) > 1:
                raise _create_conflict_error(first_path, path, f"labels to {row.path}")
            splits = {first_row.split, row.split} - {""}
            if len(splits) > 1:
                overlaps.append(_create_conflict_error(first_path, path, f"splits to {row.path}"))
            values = Row(*(first or other for first, other in zip(first_row, row, strict=True)))
            split = max(splits, key=SPLITS.index, default="")
            merged[row.path] = (first_path, values._replace(split=split))
    if len(overlaps) > _MAX_SPLIT_OVERLAP * len(merged):
        raise overlaps[0]
    return unify_labels([*(row for _, row in merged.values()), *repeated_rows])


def _create_conflict_error(first_path: Path, second_path: Path, subject: str) -> EvolensError:
    return EvolensError(
        f"{first_path} and {second_path} give different {subject}. Move one of them away, or "
        f"choose one, as in --data.root {quote_argument(str(first_path))}"
    )
