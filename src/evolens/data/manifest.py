"""The manifest: one row for each image, and its CSV form."""

import csv
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evolens.core.files import escape_csv_cell, write_atomically
from evolens.data.columns import Columns, read_columns
from evolens.data.label_cells import LABEL_DELIMITER

SPLITS = ("train", "val", "test")


class Row(NamedTuple):
    """One image. An empty string is an unknown value."""

    path: str  # with forward slashes; absolute, or relative to the manifest's base
    label: str
    group: str = ""
    split: str = ""
    source: str = ""  # for `prepare`: the file that this one was made from
    top_up: str = ""  # for `prepare`: the number of this oversampled copy of the source
    doubtful: str = ""  # for a run: "1" if a held-out image has an unverified match in training
    digest: str = ""  # for a run: `ImageMetadata.digest` at training time
    is_list: str = ""  # "1" if `label` joins several classes with `LABEL_DELIMITER`

    @property
    def labels(self) -> list[str]:
        """The image's classes."""
        return self.label.split(LABEL_DELIMITER) if self.is_list else [self.label]

    def replace_labels(self, labels: Iterable[str]) -> Row:
        """Return this row with the classes `labels`, sorted and without duplicates."""
        names = sorted(set(labels))
        return self._replace(label=LABEL_DELIMITER.join(names), is_list="1" * (len(names) > 1))


@dataclass(frozen=True)
class Manifest:
    """Rows, and the directory that their paths are relative to."""

    rows: Sequence[Row]
    base: Path | None = None

    def resolve_path(self, row: Row) -> str:
        """Return the file system path of the image of `row`."""
        path = row.path
        return path if self.base is None or os.path.isabs(path) else self._prefix + path  # noqa: PTH117

    @cached_property
    def _prefix(self) -> str:
        """`base` with a trailing separator. Joining it anew would dominate a cached load."""
        return os.path.join(self.base or "", "")  # noqa: PTH118

    def write(self, path: Path, sources: bool = False) -> None:
        """Write `path,label,group,split`, with `base` joined to each path.

        `sources` adds `source,top_up`. The later fields are written if any row has them.
        """
        fields = ["path", "label", "group", "split", *(("source", "top_up") if sources else ())]
        for field in ("doubtful", "digest", "is_list"):
            if any(getattr(row, field) for row in self.rows):
                fields.append(field)
        records = [
            [self.resolve_path(row), *(getattr(row, field) for field in fields[1:])]
            for row in self.rows
        ]
        # Excel needs the byte-order mark for non-ASCII text; scripts often do not expect one.
        is_ascii = all(cell.isascii() for record in records for cell in record)
        encoding = "utf-8" if is_ascii else "utf-8-sig"
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding=encoding, newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(fields)
            writer.writerows(map(escape_csv_cell, record) for record in records)

    @staticmethod
    def read(path: Path, columns: Columns | None = None, requires_labels: bool = True) -> Manifest:
        """Read a label file. See `read_columns` for the parameters."""
        values = read_columns(path, columns, requires_labels)
        records = zip(*(values[field] for field in Row._fields), strict=True)
        return Manifest([Row(*record) for record in records], path.absolute().parent)


def find_known_path(row: Row, known_paths: Container[str]) -> str | None:
    """Return the longest trailing part in `known_paths` of `row.path`, or else of `row.source`."""
    paths = row.path.split("/"), row.source.split("/")
    suffixes = ("/".join(names[start:]) for names in paths for start in range(len(names)))
    return next((suffix for suffix in suffixes if suffix in known_paths), None)
