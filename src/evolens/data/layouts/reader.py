"""The entry point of the layout readers: a directory or a label file as one manifest."""

import sys
from collections.abc import Collection
from pathlib import Path

from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError
from evolens.core.file_discovery import is_ignored_name
from evolens.data.class_names import match_class, normalize_label
from evolens.data.columns import Columns
from evolens.data.findings import Finding
from evolens.data.layouts.directory import MANIFEST_NAME, read_directory
from evolens.data.layouts.idx import is_idx
from evolens.data.layouts.label_files import read_label_file
from evolens.data.manifest import Manifest, Row
from evolens.data.tasks import collect_labels

# Where `prepare` collects new files. A manifest in it means that they are being moved into place.
STAGING_NAME = ".preparing"
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_ARCHIVE_SUFFIXES = (".zip", *_TAR_SUFFIXES, ".7z", ".rar")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")


def read_layout(
    root: Path, classes: Collection[str] = (), columns: Columns | None = None
) -> tuple[Manifest, list[Finding]]:
    """List the labelled images at `root`, in an order independent of file system and file type.

    Args:
        root: A directory or a label file.
        classes: A model's classes, whose spelling the labels take.
        columns: The column names of label files, where they are unusual.
    """
    if not root.exists():
        raise EvolensError(f"{root} does not exist: give a directory of images or a CSV manifest")
    if any((path / STAGING_NAME / MANIFEST_NAME).exists() for path in (root, root.parent)):
        raise EvolensError(
            f"{root} is incomplete: run the same `evolens prepare` again to finish it"
        )
    findings: list[Finding] = []
    if root.is_dir():
        manifest, findings = read_directory(root.absolute(), classes, columns)
    elif remedy := _get_conversion_remedy(root):
        raise EvolensError(f"cannot read {root} as it is: {remedy}")
    else:
        manifest = read_label_file(root, columns, classes)
    if not manifest.rows:
        raise EvolensError(f"found no labelled images in {root}: {_get_empty_remedy(root)}")
    rows = manifest.rows
    if invalid_paths := [row.path for row in rows if not _is_utf8(manifest.resolve_path(row))]:
        raise EvolensError(
            f"{len(invalid_paths)} file names are not valid UTF-8, such as {invalid_paths[0]!a}: "
            "unpack the archive with its own encoding (unzip -O gbk), or rename them"
        )
    known_classes = classes or collect_labels(row for row in rows if row.split in ("", "train"))
    labels = collect_labels(rows)
    spellings = {label: match_class(label, known_classes) or label for label in labels}
    rows = [
        row.replace_labels(spellings[label] for label in row.labels)
        if row.is_list or spellings[row.label] != row.label
        else row
        for row in rows
    ]
    return Manifest(sorted(rows, key=_get_sort_key), manifest.base), findings


def _get_sort_key(row: Row) -> tuple[str, str, str]:
    return row.label, normalize_label(row.path).casefold().rpartition(".")[0], row.path


def _is_utf8(text: str) -> bool:
    return text.encode("utf-8", "ignore").decode("utf-8") == text


def _get_conversion_remedy(path: Path) -> str | None:
    """Return how to make an archive or a spreadsheet readable, or None for any other file."""
    name = path.name.lower()
    if name.endswith(_SPREADSHEET_SUFFIXES):
        return f"save {path.name} as CSV, and pass that file as --data.root"
    if (suffix := next(filter(name.endswith, _ARCHIVE_SUFFIXES), None)) is None:
        return None
    target = quote_argument(str(path.with_name(path.name[: -len(suffix)] or "unpacked")))
    if suffix in (".7z", ".rar"):
        return f"unpack the archive {path.name} into {target}, then pass --data.root {target}"
    module = "zipfile" if suffix == ".zip" else "tarfile"
    python, archive = quote_argument(sys.executable), quote_argument(str(path))
    command = f"{python} -m {module} -e {archive} {target}"
    return f"unpack the archive with `{command}`, then pass --data.root {target}"


def _get_empty_remedy(root: Path) -> str:
    """Return the remedy for a `root` without labelled images, from the other files near its top."""
    for path in sorted([*root.glob("*"), *root.glob("*/*/")]):
        if is_ignored_name(path.name):
            continue
        if remedy := _get_conversion_remedy(path):
            return remedy
        if path.is_dir() and is_idx(path):
            return f"for its IDX files, pass --data.root {quote_argument(str(path))}"
    return (
        "put the images in one directory for each class, or list them in a CSV file with the "
        "columns path,label"
    )
