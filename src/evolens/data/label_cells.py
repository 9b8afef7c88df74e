"""The classes of each record of a label file, from its label cell or its one-hot cells."""

import re
from collections.abc import Sequence
from functools import lru_cache

from evolens.data.class_names import DEFAULT_NORMAL_CLASS, find_normal_classes
from evolens.data.tables import ColumnError, Table

LABEL_DELIMITER = ";"


def parse_label_cells(cells: Sequence[str], is_plural: bool) -> list[list[str]]:
    """Return the labels of each cell. `layouts.label_lists` splits at semicolons later.

    In a column of lists that names no normal class, an empty cell is a part without faults.

    Args:
        cells: The label column.
        is_plural: The column is named `labels`, so spaces and commas may separate classes too.
    """
    distinct_cells = set(cells)
    labels = {cell: [cell] for cell in distinct_cells}
    for cell in distinct_cells if is_plural else ():
        if distinct_cells.issuperset(names := re.split(r"[\s|;,]+", cell)):
            labels[cell] = names
    has_lists = any(len(labels[cell]) > 1 or LABEL_DELIMITER in cell for cell in distinct_cells)
    if has_lists and not find_normal_classes(distinct_cells - {""}):
        labels[""] = [DEFAULT_NORMAL_CLASS]
    return [labels[cell] for cell in cells]


def has_flags(cells: Sequence[str]) -> bool:
    """Return whether most of the non-empty `cells` are 0, 1, true or false."""
    flags = [_parse_flag(cell) for cell in cells if cell]
    return 2 * flags.count(None) < len(flags)


def decode_one_hot(table: Table, flag_indices: Sequence[int]) -> list[list[str]]:
    """Return the names of the columns, among `flag_indices`, that each record sets.

    A record that sets none is a part without faults, unless the normal class has a column.
    """
    record_names: list[list[str]] = [[] for _ in table.records]
    for index in flag_indices:
        name, cells = table.header[index], table.get_column(index)
        for (location, _), names, cell in zip(table.records, record_names, cells, strict=True):
            if (flag := _parse_flag(cell)) is None:
                message = f"{location} has {cell!r} in the one-hot column {name}: expected 0 or 1"
                raise ColumnError(table, message)
            if flag:
                names.append(name)
    if not any(record_names):  # a template, such as a competition's test.csv
        return record_names
    normal_names = find_normal_classes([table.header[index] for index in flag_indices])
    for (location, _), names in zip(table.records, record_names, strict=True):
        if normal_names and not names:
            raise ColumnError(
                table,
                f"{location} sets no class in the one-hot columns: set {normal_names[0]} or a "
                "fault, or remove the line",
            )
    return [names or [DEFAULT_NORMAL_CLASS] for names in record_names]


@lru_cache(maxsize=256)
def _parse_flag(cell: str) -> bool | None:
    """Return the value of a one-hot cell, or None if it is invalid. An empty cell is false."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell or 0))
    except ValueError:
        return {"false": False, "true": True}.get(cell.casefold())
