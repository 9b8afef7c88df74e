"""`evolens search`."""

import csv
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Table

from evolens.commands.arguments import extract_configs
from evolens.core.console import quote_argument, stdout_console
from evolens.core.importing import pause_garbage_collection
from evolens.evaluation.comparison import COMPARISON_FILE
from evolens.reporting.terminal import format_error_rates
from evolens.workflows.model_request import format_export_refusal

if TYPE_CHECKING:
    from evolens.core.runs import Run
    from evolens.workflows.lifecycle import RunResult


def main(args: Sequence[str]) -> None:
    start_time = time.monotonic()  # --minutes covers importing torch too
    configs, flags = extract_configs(args)

    with pause_garbage_collection():
        from evolens.workflows.search import run_search
        from evolens.workflows.search_cli import parse_search_config

    run_search(parse_search_config(configs, flags), start_time, _print_front)


def _print_front(result: RunResult) -> None:
    """Print the front, the winner and what to run next."""
    run, validation = result
    with run.front.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    table = Table("Checkpoint", "Parameters", "Multiply-adds", "Validation", "Test", box=None)
    for row in rows:
        sizes = (f"{int(row[key]):,}" for key in ("parameters", "macs"))
        scores = (_format_accuracy(row[key]) for key in ("val_accuracy", "test_accuracy"))
        table.add_row(row["checkpoint"], *sizes, *scores)
    stdout_console.print(table)
    if (path := run.directory / COMPARISON_FILE).is_file():
        stdout_console.print(json.loads(path.read_text(encoding="utf-8"))["summary"])
    next_step = f"Next: evolens export {quote_argument(run.directory.as_posix())}"
    if validation and validation.failure:
        next_step = format_export_refusal(run, validation.failure)
    lines = (
        f"Winner: {rows[0]['genome']}",
        f"Test accuracy: {_format_accuracy(rows[0]['test_accuracy'])}",
        *_describe_error_rates(run),
        f"Report: {run.directory / 'report.html'}",
        next_step,
    )
    stdout_console.print("\n".join(lines), soft_wrap=True)


def _describe_error_rates(run: Run) -> list[str]:
    """Return the winner's escape and overkill on the test split, or else on validation."""
    from evolens.reporting.search_report import VALIDATION_FILE

    for name, prefix in ((VALIDATION_FILE, "On validation: "), ("metrics.json", "")):
        if (path := run.directory / name).is_file():
            metrics = json.loads(path.read_text(encoding="utf-8"))
            return [prefix + line for line in format_error_rates(metrics)]
    return []


def _format_accuracy(cell: str) -> str:
    return f"{float(cell):.2%}" if cell else "no test images"
