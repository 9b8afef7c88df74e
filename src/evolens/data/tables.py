"""Label files as tables of text: CSV as spreadsheets write it, `path label` lists, and JSON."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from charset_normalizer import from_bytes

from evolens.core.errors import EvolensError
from evolens.core.files import unescape_csv_cell

MAX_BYTES = 500_000_000
IMAGE_NAME = re.compile(r".*\.(png|jpe?g|jfif|bmp|tiff?|webp|p[bgpn]m|gif|jp2|avif)", re.I)
# What Excel writes: "CSV UTF-8", "Unicode Text", and plain CSV on Chinese and Western Windows.
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINE_COUNT = 20
_COMMENT_LINE = re.compile(r"#\s+(?!\d)|#$")  # not "#,path,label", nor the file "# 1.png"
_LIST_LINE = re.compile(
    rf"\s*(?P<path>{IMAGE_NAME.pattern.replace('*', '*?')})(\s.*)?", re.I | re.S
)


@dataclass(frozen=True)
class Table:
    """The cells of a label file.

    Args:
        path: The file.
        header: The column names; empty if the file has no header.
        records: Each non-empty record's location, as "line 3", and its stripped cells.
    """

    path: Path
    header: Sequence[str]
    records: Sequence[tuple[str, Sequence[str]]]

    def get_column(self, index: int) -> list[str]:
        """Return the cells of column `index`, with "" where a record is too short."""
        return [cells[index] if index < len(cells) else "" for _, cells in self.records]


class ColumnError(EvolensError):
    """A table has no recognizable path column or label column."""

    def __init__(self, table: Table, message: str) -> None:
        super().__init__(f"{table.path}: {message}")
        self.table = table


def read_table(path: Path, score_header: Callable[[Sequence[str]], int]) -> Table:
    """Read a label file. `score_header` counts the known column names among a line's cells."""
    if path.stat().st_size > MAX_BYTES:
        raise EvolensError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a label file")
    text = str(from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0).best() or "")
    if path.suffix.lower() in (".json", ".jsonl"):
        return _parse_json(path, text)
    lines = io.StringIO(text, newline="").readlines()
    for index, _ in enumerate(takewhile(_COMMENT_LINE.match, lines)):
        lines[index] = "\n"  # keeps the line numbers
    try:
        return _parse_lines(path, lines, score_header)
    except csv.Error as error:
        raise EvolensError(f"{path}: a quotation mark is open or misplaced ({error})") from None


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter != " ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]
    if match := _LIST_LINE.fullmatch(line):  # a leading path may contain spaces
        return [match["path"], *line[match.end("path") :].split()]
    return line.split()


def _find_format(
    lines: Sequence[str], score_header: Callable[[Sequence[str]], int]
) -> tuple[int | None, str]:
    """Return the header's line index, or None, and the delimiter. A title may precede a header."""
    candidates = [
        (index, delimiter, _split_line(line, delimiter))
        for index, line in enumerate(lines[:_HEADER_SEARCH_LINE_COUNT])
        for delimiter in _DELIMITERS + " "
        if line.strip()
    ]
    records = [
        (index, delimiter, cells)
        for index, delimiter, cells in candidates
        if len(cells) > 1 and any(map(IMAGE_NAME.fullmatch, cells))
    ]
    first_index = records[0][0] if records else len(lines)
    headers = [
        (score_header(cells), delimiter != " ", len(cells), -index, delimiter)
        for index, delimiter, cells in candidates
        if index < first_index and (delimiter != " " or not re.search("[,;|]", lines[index]))
    ]
    if headers and (best_header := max(headers, key=lambda header: header[:4]))[0]:
        return -best_header[3], best_header[4]
    # No known column name: the header, if any, is the last line before the first image name.
    multi_column_lines = records or [line for line in candidates if len(line[2]) > 1]
    if not multi_column_lines:
        return None, " "
    index, delimiter, _ = multi_column_lines[0]
    if not records:
        return None if delimiter == " " else index, delimiter
    header_indices = [
        line_index
        for line_index, line_delimiter, cells in candidates
        if line_index < index and line_delimiter == delimiter and sum(map(bool, cells)) > 1
    ]
    return max(header_indices, default=None), delimiter


def _parse_lines(
    path: Path, lines: Sequence[str], score_header: Callable[[Sequence[str]], int]
) -> Table:
    header_index, delimiter = _find_format(lines, score_header)
    header = [] if header_index is None else _split_line(lines[header_index], delimiter)
    start = 0 if header_index is None else header_index + 1
    if delimiter == " ":
        numbered_cells = [
            (number, _split_line(line, delimiter))
            for number, line in enumerate(lines[start:], start + 1)
        ]
        if len(header) == 2:  # the label may contain spaces
            numbered_cells = [
                (number, [*cells[:1], " ".join(cells[1:])]) for number, cells in numbered_cells
            ]
    else:
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        numbered_cells = [(start + reader.line_num, cells) for cells in reader]
    records, header_keys = [], [name.casefold() for name in header]
    for number, raw_cells in numbered_cells:
        cells = [unescape_csv_cell(cell.strip()) for cell in raw_cells]
        if header and any(cells[len(header) :]):
            raise EvolensError(
                f"{path}: line {number} has more cells than the header: quote any cell that "
                f"contains {delimiter!r}"
            )
        # Concatenated files repeat their header.
        if any(cells) and [cell.casefold() for cell in cells] != header_keys:
            records.append((f"line {number}", cells))
    return Table(path, header, records)


def _format_json_cell(item: object) -> str | None:
    """Return a scalar, or a list of scalars joined by semicolons, as text; else None."""
    elements = item if isinstance(item, list) else [item]
    is_flat = all(isinstance(element, str | int | float) for element in elements)
    return ";".join(map(str, elements)) if is_flat else None


def _parse_json(path: Path, text: str) -> Table:
    """Parse JSON Lines, a list of objects, or an object that maps names to objects or labels."""
    try:
        is_json_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
        lines = filter(str.strip, text.split("\n"))
        value = list(map(json.loads, lines)) if is_json_lines else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EvolensError(f"{path} is not valid JSON: {error}") from None
    if isinstance(value, dict):
        value = [
            {"id": key} | (item if isinstance(item, dict) else {"label": item})
            for key, item in value.items()
        ]
    objects = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    scalars = [
        {key: cell for key, item in fields.items() if (cell := _format_json_cell(item)) is not None}
        for fields in objects
    ]
    header = list(dict.fromkeys(key for fields in scalars for key in fields))
    records = [
        (f"record {number}", [fields.get(key, "").strip() for key in header])
        for number, fields in enumerate(scalars, 1)
    ]
    return Table(path, header, records)
