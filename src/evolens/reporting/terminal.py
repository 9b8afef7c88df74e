"""Console output of `test` and `validate`."""

from collections.abc import Mapping
from typing import Any

from rich.table import Column, Table

from evolens.core.console import stdout_console
from evolens.core.formatting import format_class_title, format_count, format_percent, format_score
from evolens.evaluation.metrics import Metrics
from evolens.evaluation.robustness import Robustness


def get_class_columns(metrics: Metrics) -> dict[str, str]:
    """Return the per-class table's column titles, by field name."""
    columns = {"top1": "Top-1"}
    if metrics.exact_match is not None:  # frames have several labels
        columns = {"recall": "Recall", "precision": "Precision", "average_precision": "AP"}
    elif len(metrics.classes) > 3:  # otherwise top-3 accuracy is always 100%
        columns["top3"] = "Top-3"
    if metrics.normal is not None:
        columns["anomaly_accuracy"] = "Normal/abnormal"
    return columns


def get_overall_row(metrics: Metrics) -> dict[str, float | None]:
    """Return the last row of the per-class table, by field name."""
    row = {key: getattr(metrics, key, None) for key in ("count", *get_class_columns(metrics))}
    return row | {"average_precision": metrics.mean_average_precision}


def print_metrics(metrics: Metrics) -> None:
    """Print the per-class table, the summary metrics, and any margins under harmless changes."""
    columns = get_class_columns(metrics)
    numeric_columns = (Column(title, justify="right") for title in ("Frames", *columns.values()))
    table = Table(Column("Class", overflow="fold"), *numeric_columns, box=None, pad_edge=False)
    titles = [format_class_title(label, row.name) for label, row in metrics.classes.items()]
    rows = [*map(vars, metrics.classes.values()), get_overall_row(metrics)]
    for title, row in zip([*titles, "Overall"], rows, strict=True):
        rates = (format_percent(row[key]) for key in columns)
        table.add_row(title, f"{row['count']:,}", *rates)
    stdout_console.print(table)

    lines = ["", *_format_summary(metrics)]
    doubtful_frames = format_count(metrics.doubtful_count, "doubtful frame")
    if subset := metrics.without_doubtful:
        lines.append(
            f"Without the {doubtful_frames}: top-1 {format_percent(subset.top1)} "
            f"on {format_count(subset.count, 'frame')}"
        )
        lines += [f"  {line}" for line in _format_summary(subset)]
    elif metrics.doubtful_count:
        lines.append("Every frame is doubtful, so there is no score without the doubtful frames")
    if metrics.origin:
        lines.append(f"Tested on {metrics.origin}")
    stdout_console.print("\n".join(lines), soft_wrap=True)
    if metrics.robustness:
        _print_robustness(metrics.robustness)


def _print_robustness(robustness: Robustness) -> None:
    """Print one row for each harmless change."""
    columns = {"top1": "Top-1", "unfamiliar_rate": "Unfamiliar"}
    sample = format_count(robustness.count, "frame")
    if robustness.faulty_count is not None:
        columns = {"escape_rate": "Escape", "overkill_rate": "Overkill"} | columns
        columns["unfamiliar_rate"] = "Good unfamiliar"
        sample += f", {robustness.faulty_count:,} faulty"
    numeric_columns = (Column(title, justify="right") for title in (*columns.values(), "Changed"))
    table = Table("Change", *numeric_columns, box=None, pad_edge=False)
    for name, rates in robustness.changes.items():
        cells = (format_percent(getattr(rates, key)) for key in columns)
        table.add_row(rates.description, *cells, f"{rates.changed_count:,}" * (name != "none"))
    stdout_console.print(f"\nMargins under harmless changes ({sample}):", table)


def format_error_rates(metrics: Mapping[str, Any]) -> list[str]:
    """Return a line each for escape and overkill, from the content of metrics.json."""
    lines = []
    for key, title in (
        ("escape_rate", "Escape (faulty frames passed)"),
        ("overkill_rate", "Overkill (normal frames rejected)"),
    ):
        if interval := metrics["intervals"].get(key):
            rate, low, high = map(format_percent, (metrics[key], *interval))
            lines.append(f"{title}: {rate}, 95% interval {low} to {high}")
    return lines


def _format_summary(metrics: Metrics) -> list[str]:
    lines = format_error_rates(vars(metrics))
    if metrics.exact_match is not None:
        lines.append(
            f"Mean average precision {format_score(metrics.mean_average_precision)}, "
            f"all labels right {format_percent(metrics.exact_match)}"
        )
    if metrics.auroc is not None:
        lines.append(
            f"Normal against faulty: AUROC {format_score(metrics.auroc)}, "
            f"average precision {format_score(metrics.average_precision)}"
        )
    lines.append(
        f"Macro-F1 {format_score(metrics.macro_f1)}, "
        f"calibration error {format_percent(metrics.calibration_error)}, "
        f"unfamiliar {format_percent(metrics.unfamiliar_rate)}, "
        f"on {format_count(metrics.groups, 'group')}"
    )
    return lines
