"""Verdicts on stdout, one line each, flushed at once so that a pipe or a log does not lag."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Literal

from rich.cells import cell_len

from evolens.core.card import Card
from evolens.core.files import escape_csv_cell
from evolens.runtime.verdicts import Choice, Failure, Verdict

Row = Verdict | Failure
Style = Literal["table", "json", "csv"]

_COLUMNS = ["time", "path", "label", "normal", "unfamiliar", "model", "error"]
_COLUMNS += [f"top{rank}_{key}" for rank in "123" for key in ("label", "name", "confidence")]
_COLUMNS += ["score", "novelty", "labels", "regions"]


def create_printer(
    card: Card, style: Style = "table", may_reload: bool = False
) -> Callable[[Row], None]:
    """Print the heading of `style`, and return the function that prints a row.

    With `may_reload`, rows may come from models other than `card`'s, and a table names the model.
    """
    if style == "json":
        return lambda row: print(json.dumps(asdict(row), ensure_ascii=False), flush=True)
    return _create_csv_printer() if style == "csv" else _create_table_printer(card, may_reload)


def get_outcome(row: Row) -> str:
    """Return pass, reject, unfamiliar, error, or classified if there is no normal class."""
    if isinstance(row, Failure):
        return "error"
    if row.unfamiliar:
        return "unfamiliar"
    return {True: "pass", False: "reject", None: "classified"}[row.normal]


def _create_csv_printer() -> Callable[[Row], None]:
    def print_row(row: Row) -> None:
        cells = asdict(row)
        for rank, choice in enumerate(cells.pop("top", ()), 1):
            cells |= {f"top{rank}_{key}": value for key, value in choice.items()}
        for key in cells.keys() & {"labels", "regions"}:
            cells[key] = json.dumps(cells[key], ensure_ascii=False)
        values = map(cells.get, _COLUMNS)
        line = io.StringIO()
        csv.writer(line).writerow(
            escape_csv_cell(value) if isinstance(value, str) else value for value in values
        )
        print(line.getvalue().removesuffix("\r\n"), flush=True)

    print("\ufeff" + ",".join(_COLUMNS), flush=True)  # without the BOM, Excel garbles Chinese
    return print_row


def _create_table_printer(card: Card, may_reload: bool) -> Callable[[Row], None]:
    def format_choice(choice: Choice) -> str:
        return f"{choice.confidence:6.1%} [{choice.index}] {choice.name}"

    def print_cells(*cells: str) -> None:
        padded = (
            text + " " * (width - cell_len(text))
            for text, width in zip(map(_escape_control_characters, cells), widths, strict=False)
        )
        print("  ".join(padded).rstrip(), flush=True)

    def print_row(row: Row) -> None:
        if isinstance(row, Failure):
            print_cells("error", f"{row.path}: {row.error}")
        else:
            choices = [*map(format_choice, row.top), "", ""][: len(ranks)]
            cells = [get_outcome(row), row.label, *choices, *[row.model] * may_reload]
            # A reloaded model may have longer class names.
            widths[:-1] = map(max, widths[:-1], map(cell_len, cells), strict=True)
            print_cells(*cells, row.path or "")

    # Widths come from the card, since rows are printed before the later ones are known.
    ranks = ["first", "second", "third"][: 3 if may_reload else len(card.classes)]
    choice_width = max(
        cell_len(format_choice(Choice(index, "", name, 1))) for index, name in enumerate(card.names)
    )
    label_width = max(map(cell_len, ["label", *card.classes]))
    widths = [10, label_width, *[choice_width] * len(ranks), *[12] * may_reload, 0]
    print_cells("verdict", "label", *ranks, *["model"] * may_reload, "path")
    return print_row


def _escape_control_characters(text: str) -> str:
    """Escape `text`, so that it cannot control the terminal or forge a row."""
    return "".join(
        char if char.isprintable() or char == "\u3000" else repr(char)[1:-1] for char in text
    )
