"""The output of `compare`: comparison.json, comparison.html and the console table."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.table import Column, Table

from evolens.core.console import stdout_console
from evolens.core.formatting import format_count, format_percent, format_score
from evolens.data.findings import Finding
from evolens.data.frames import Frames
from evolens.evaluation.paired import Comparison
from evolens.reporting.rendering import encode_text, write_page
from evolens.reporting.result_files import write_result
from evolens.runtime.heatmap import render_thumbnail

MAX_THUMBNAIL_COUNT = 200  # further changed verdicts are listed without an image
THUMBNAIL_SIDE = 320  # pixels
_RATE_TITLES = {
    "escape_rate": "Escape",
    "overkill_rate": "Overkill",
    "top1": "Top-1",
    "unfamiliar_rate": "Unfamiliar",
}
_SCORE_TITLES = {"auroc": "AUROC", "average_precision": "Average precision"}


class _SummaryRow(NamedTuple):
    title: str
    old: str
    new: str
    difference: str = ""
    interval: str = ""
    conclusion: str = ""


def format_comparison_json(comparison: Comparison) -> str:
    """Return the content of comparison.json."""
    return json.dumps(comparison.to_dict(), indent=2, ensure_ascii=False)


def write_comparison(
    comparison: Comparison,
    model_names: Sequence[str],
    old_findings: Sequence[Finding],
    frames: Frames,
) -> None:
    """Write `comparison.report`, and comparison.json in the same directory.

    Args:
        comparison: The results.
        model_names: Of the old and the new model.
        old_findings: From loading the data for the old model.
        frames: The compared frames, as the new model's input, with its findings.
    """
    content = encode_text(format_comparison_json(comparison) + "\n")
    write_result(comparison.report.with_suffix(".json"), content)
    indices = {path: index for index, path in enumerate(frames.paths)}
    write_page(
        comparison.report,
        "comparison.html",
        frames.paths,
        comparison=comparison,
        model_names=model_names,
        findings={"Old model": old_findings, "New model": frames.findings},
        rows=_build_summary_rows(comparison),
        change_summary=_format_change_summary(comparison),
        thumbnails=[
            render_thumbnail(frames.pixels[indices[change.path]], None, THUMBNAIL_SIDE)
            for change in comparison.changed[:MAX_THUMBNAIL_COUNT]
        ],
    )


def print_comparison(comparison: Comparison) -> None:
    """Print both models' rates, their differences and the number of changed verdicts."""
    titles = ("Old", "New", "Points", "95% interval")
    columns = (Column(title, justify="right") for title in titles)
    table = Table("", *columns, "", box=None, pad_edge=False)
    for row in _build_summary_rows(comparison):
        table.add_row(*row)
    stdout_console.print(table)
    size = f"{format_count(comparison.count, 'frame')} in "
    size += format_count(comparison.new.groups, "group")
    lines = ["", _format_change_summary(comparison), f"Compared on {size}, new to both models."]
    if doubtful_count := comparison.new.doubtful_count:
        lines.append(f"{doubtful_count:,} of them resemble a training image of either model.")
    stdout_console.print("\n".join(lines), soft_wrap=True)


def _build_summary_rows(comparison: Comparison) -> list[_SummaryRow]:
    rows, all_metrics = [], (comparison.old, comparison.new)
    for key, difference in comparison.differences.items():
        conclusion = "not significant"
        if difference.is_significant:
            conclusion = "better" if (difference.value > 0) == (key == "top1") else "worse"
        old, new = (format_percent(getattr(metrics, key)) for metrics in all_metrics)
        value, low, high = (f"{100 * x:+.1f}" for x in (difference.value, *difference.interval))
        rows.append(_SummaryRow(_RATE_TITLES[key], old, new, value, f"{low} to {high}", conclusion))
    for key, title in _SCORE_TITLES.items():
        if None not in (scores := [getattr(metrics, key) for metrics in all_metrics]):
            rows.append(_SummaryRow(title, *map(format_score, scores)))
    return rows


def _format_change_summary(comparison: Comparison) -> str:
    if not comparison.changed:
        return "No verdict changed."
    counts = Counter(change.outcome for change in comparison.changed)
    return (
        f"{format_count(len(comparison.changed), 'verdict')} changed: "
        f"{format_count(counts['improvement'], 'improvement')}, "
        f"{format_count(counts['regression'], 'regression')}, {counts['neutral']:,} neutral."
    )
