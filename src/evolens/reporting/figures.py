"""The test report's charts and confusion matrix."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from evolens.core.decision import Flags, Floats, Ints
from evolens.evaluation.metrics import Metrics, count_above_thresholds
from evolens.reporting.charts import Axis, Series, render_chart

MAX_MATRIX_CLASSES = 16  # more would exceed the width of a printed page


def compute_trade_off(odds: Floats, is_normal: Flags, unfamiliar: Flags) -> tuple[Floats, Floats]:
    """Return the escape and overkill rates at every threshold on `odds`, highest first."""
    # Unfamiliar frames are rejected at every threshold.
    passed_normal, passed_faulty = count_above_thresholds(odds[~unfamiliar], is_normal[~unfamiliar])
    escape_rates = passed_faulty / (~is_normal).sum()
    overkill_rates = 1 - passed_normal / is_normal.sum()
    return np.r_[0, escape_rates], np.r_[1, overkill_rates]


def render_trade_off_chart(curve: tuple[Floats, Floats], metrics: Metrics) -> Markup:
    """Render `curve` with the rule's operating point and budget."""
    escape, overkill = metrics.escape_rate or 0, metrics.overkill_rate or 0
    budget, limit = metrics.max_escape, metrics.max_overkill
    # Zoom in on the origin, where an accurate model's curve lies.
    axis_limit = min(1.0, max(0.1, 2.5 * max(escape, overkill, budget or limit or 0)))
    series = [Series("Every pass threshold", *curve)]
    if budget is not None:
        series.append(Series("Escape budget", [budget, budget], [0, 1], "dashed"))
    if limit is not None:
        series.append(Series("Overkill budget", [0, 1], [limit, limit], "dashed"))
    series.append(Series("The rule in use", [escape], [overkill], "mark"))
    return render_chart(
        series,
        Axis("Escape: faulty frames passed", percent=True, low=0, high=axis_limit),
        Axis("Overkill: good frames rejected", percent=True, low=0, high=axis_limit),
    )


def render_learning_charts(history_path: Path | None) -> list[Markup]:
    """Render the losses and validation metrics by epoch, for the columns that are present."""
    if history_path is None or not history_path.exists():
        return []
    with history_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    def parse_column(key: str) -> list[float]:
        return [float(row.get(key) or "nan") for row in rows]

    def render_curves(y_axis: Axis, **titles: str) -> Markup:
        epochs = parse_column("epoch")
        series = [Series(title, epochs, parse_column(key)) for key, title in titles.items()]
        return render_chart(series, Axis("Epoch", integer=True), y_axis)

    loss_axis, score_axis = Axis("Loss", low=0), Axis("On validation", percent=True)
    try:
        charts = [
            render_curves(loss_axis, train_loss="Training", val_loss="Validation"),
            render_curves(score_axis, val_top1="Top-1", val_macro_f1="Macro-F1"),
        ]
    except ValueError:  # a corrupt history must not prevent the report
        return []
    return [chart for chart in charts if chart]


def build_matrix_view(matrix: Ints) -> dict[str, Any]:
    """Truncate `matrix` to the classes with the most errors; the others share a last column."""
    error_counts = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_MATRIX_CLASSES])
    cells, totals = matrix[np.ix_(indices, indices)], matrix[indices].sum(axis=1)
    is_truncated = len(indices) < len(matrix)
    if is_truncated:
        cells = np.c_[cells, totals - cells.sum(axis=1)]
    rows = list(zip(indices.tolist(), cells.tolist(), totals.tolist(), strict=True))
    return {"classes": indices.tolist(), "rows": rows, "is_truncated": is_truncated}
