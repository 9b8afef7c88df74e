"""Which column of a label file holds the path, the label, the group and the split."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from evolens.core.errors import EvolensError, UsageError
from evolens.data.class_names import normalize_label, split_words
from evolens.data.label_cells import LABEL_DELIMITER, decode_one_hot, has_flags, parse_label_cells
from evolens.data.split_names import parse_split_name
from evolens.data.tables import IMAGE_NAME, ColumnError, Table, read_table

type Columns = Mapping[str, str | int]  # field to column name, or to column number from 1

# Each field's usual column names by priority, matched without case, spaces or punctuation.
_COLUMN_PATTERNS = {
    "path": (
        "path",
        "(image|img)?(file)?path|(image|img)?file(name)?|fname|路径|文件名",
        "(image|img)(name|id)?|图片|图像",
        "id|idcode|fileid",
    ),
    "label": ("label", "(class|label|category)(name)?|标签|类别", "labels|target|(class|label)id"),
    "group": ("group",),
    "split": ("split",),
    "source": ("source",),
    "top_up": ("topup",),
    "doubtful": ("doubtful",),
    "digest": ("digest",),
    "is_list": ("islist",),
}
_CONFIGURABLE_FIELDS = ("path", "label", "group", "split")
_MIN_UNIQUE_RECORD_COUNT = 20  # a column with this many cells, all different, holds no classes


def _get_column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", normalize_label(name).casefold())


def _find_column(header: Sequence[str], field: str, columns: Columns) -> list[int]:
    """Return the indices of the columns with the best name for `field`."""
    keys = [_get_column_key(name) for name in header]
    if field in columns:
        name = str(columns[field])
        if name in header:
            return [header.index(name)]
        return [index for index, key in enumerate(keys) if key and key == _get_column_key(name)]
    configured_keys = {_get_column_key(str(name)) for name in columns.values()}
    for pattern in _COLUMN_PATTERNS[field]:
        matches = [key for key in keys if re.fullmatch(pattern, key) and key not in configured_keys]
        if matches:
            return [index for index, key in enumerate(keys) if key == matches[0]]
    return []


def read_columns(
    path: Path, columns: Columns | None = None, requires_labels: bool = True
) -> dict[str, list[str]]:
    """Read a label file, and return the cells of each field of `Row`, in record order.

    Args:
        path: The label file.
        columns: Overrides the usual column names.
        requires_labels: If false, a file may give only paths, groups and splits.
    """
    columns = columns or {}
    if unknown_fields := sorted(set(columns) - set(_CONFIGURABLE_FIELDS)):
        raise UsageError(
            f"--data.columns takes the keys {', '.join(_CONFIGURABLE_FIELDS)}, "
            f"got {unknown_fields[0]!r}"
        )
    table = read_table(
        path,
        lambda cells: sum(bool(_find_column(cells, field, columns)) for field in ("path", "label")),
    )
    indices = _assign_columns(table, columns)
    values = {
        field: table.get_column(indices[field]) if field in indices else [""] * len(table.records)
        for field in _COLUMN_PATTERNS
    }
    if "label" in indices:
        is_plural = _get_column_key(_get_name(table, indices["label"])) == "labels"
        record_labels = parse_label_cells(values["label"], is_plural)
    else:
        record_labels = _infer_labels(table, indices)
    for index, labels in enumerate(record_labels):
        values["label"][index] = LABEL_DELIMITER.join(labels)
        if len(labels) > 1:
            values["is_list"][index] = "1"
    is_path_list = all(len(cells) == 1 for _, cells in table.records)
    is_labelled = any(values["label"]) or not table.records
    may_lack_labels = not requires_labels and (
        is_path_list or indices.keys() & {"label", "group", "split"}
    )
    if not is_labelled and "label" not in indices and not may_lack_labels:
        raise _create_column_error(table, "label", indices["path"])

    parse_split = cache(parse_split_name)
    for index, (location, _) in enumerate(table.records):
        if not values["path"][index] or not (
            values["label"][index] or (may_lack_labels and not is_labelled)
        ):
            raise EvolensError(
                f"{path}: {location} needs both a path and a label: fill it in or remove it"
            )
        if (split := values["split"][index]) and not parse_split(split):
            raise EvolensError(
                f"{path}: {location} has the split {split!r}: use train, val or test"
            )
    values["split"] = [parse_split(split) for split in values["split"]]
    values["label"] = [normalize_label(label) for label in values["label"]]
    values["path"] = [cell.replace("\\", "/").removeprefix("./") for cell in values["path"]]
    return values


def _get_name(table: Table, index: int) -> str:
    return table.header[index] if table.header else str(index + 1)


def _get_column_count(table: Table) -> int:
    return len(table.header) or max((len(cells) for _, cells in table.records), default=0)


def _assign_columns(table: Table, columns: Columns) -> dict[str, int]:
    """Return the column index of each field that `table` has. It must have a path column."""
    indices = {}
    for field in _COLUMN_PATTERNS:
        matches, name = _find_column(table.header, field, columns), str(columns.get(field, ""))
        if not matches and name.isdecimal() and 0 < int(name) <= _get_column_count(table):
            matches = [int(name) - 1]
        if len(matches) > 1:
            raise EvolensError(
                f"{table.path}: the column {table.header[matches[0]]} is there twice: remove one"
            )
        if matches:
            indices[field] = matches[0]
        elif field in columns:
            names = ", ".join(_get_name(table, index) for index in range(_get_column_count(table)))
            message = f"--data.columns gives {name!r} for {field}, but the columns are: {names}"
            raise ColumnError(table, message)

    first_cells = table.records[0][1] if table.records else ()
    image_indices = [index for index, cell in enumerate(first_cells) if IMAGE_NAME.fullmatch(cell)]
    is_id = "path" in indices and _get_column_key(_get_name(table, indices["path"])) == "id"
    if "path" not in indices or (is_id and "path" not in columns):
        if image_indices:
            indices["path"] = image_indices[0]
        elif not table.header and table.records:
            indices["path"] = 0
    if "path" not in indices:
        raise _create_column_error(table, "path", 0)
    for index, name in enumerate(table.header):
        if index in indices.values():
            continue
        if _get_column_key(name) in ("set", "subset", "partition", "usage") and all(
            map(parse_split_name, set(table.get_column(index)))
        ):
            indices.setdefault("split", index)
    suffixed_indices = [
        index
        for index, name in enumerate(table.header)
        if split_words(name)[-1:] in (["class"], ["label"]) and index not in indices.values()
    ]
    if len(suffixed_indices) == 1:  # as anomaly_class
        indices.setdefault("label", suffixed_indices[0])
    return indices


def _infer_labels(table: Table, indices: Mapping[str, int]) -> list[list[str]]:
    """Return each record's labels, from one-hot columns or a list without a header; else none."""
    no_labels: list[list[str]] = [[] for _ in table.records]
    other_indices = [
        index
        for index in range(_get_column_count(table))
        if index not in indices.values() and (not table.header or table.header[index])
    ]
    if table.header:
        flag_indices = [index for index in other_indices if has_flags(table.get_column(index))]
        return decode_one_hot(table, flag_indices) if len(flag_indices) > 1 else no_labels
    label_cells = [
        [cell for index, cell in enumerate(cells) if index != indices["path"] and cell]
        for _, cells in table.records
    ]
    labels = [" ".join(cells) for cells in label_cells]
    # Several cells in every record are further columns, not a label that contains a space.
    has_more_columns = all(len(cells) > 1 for cells in label_cells)
    has_several_numbers = any(len(cells) > 1 for cells in label_cells) and all(
        cell.isdecimal() for cells in label_cells for cell in cells
    )
    is_unique = len(set(labels)) == len(labels) >= _MIN_UNIQUE_RECORD_COUNT
    has_paths = all(re.search(r"\.[a-z]{3,4}$", label, re.I) for label in labels)
    is_ambiguous = has_more_columns or has_several_numbers or is_unique or has_paths
    return no_labels if is_ambiguous else [[label] for label in labels]


def _create_column_error(table: Table, field: str, path_index: int) -> ColumnError:
    column_count = _get_column_count(table)
    label_indices = [
        index
        for index in range(column_count)
        if index != path_index and 1 < len(set(table.get_column(index))) < len(table.records)
    ]
    if not label_indices and (not table.header or column_count < 2):
        return ColumnError(
            table,
            "found no header with a path and a label, and no column of classes. Write a CSV file "
            "that starts with path,label, and pass it as --data.root",
        )
    label_index = min(
        label_indices,
        key=lambda index: len(set(table.get_column(index))),
        default=int(path_index == 0),
    )
    names = ", ".join(_get_name(table, index) for index in range(column_count))
    path_name, label_name = _get_name(table, path_index), _get_name(table, label_index)
    return ColumnError(
        table,
        f"cannot tell which of the columns {names} holds the {field}. Name them, as in "
        f'--data.columns "{{path: {path_name}, label: {label_name}}}"',
    )
