"""Writes the results of a test: metrics.json, report.html, review.csv and predictions.npz."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from evolens.core.card import Card
from evolens.core.decision import Decisions, Flags, Ints, Predictions, compute_normal_odds
from evolens.core.files import write_atomically
from evolens.core.formatting import format_class_title
from evolens.core.targets import Targets, resolve_labels
from evolens.data.frames import Frames
from evolens.evaluation.label_review import encode_review, find_label_issues
from evolens.evaluation.metrics import FORMAT, Metrics, compute_metrics
from evolens.evaluation.robustness import Robustness
from evolens.evaluation.rule_text import format_rule
from evolens.reporting import figures
from evolens.reporting.gallery import build_gallery
from evolens.reporting.rendering import encode_text, write_page
from evolens.reporting.result_files import choose_unedited_path, write_result
from evolens.reporting.terminal import get_class_columns, get_overall_row


def score_frames(card: Card, predictions: Predictions, frames: Frames, origin: str) -> Metrics:
    """Return the metrics of `frames`, with their findings and `origin`, which describes them."""
    metrics = compute_metrics(card, predictions, frames.targets, frames.groups, frames.doubtful)
    findings = {finding.kind: tuple(finding.items) for finding in frames.findings}
    return replace(metrics, origin=origin, findings=findings)


def write_test_results(
    output_directory: Path,
    card: Card,
    predictions: Predictions,
    frames: Frames,
    origin: str,
    history_path: Path | None = None,
    extra_html: str = "",
    robustness: Robustness | None = None,
) -> Metrics:
    """Write the four result files, keeping any that were edited, and return the metrics.

    Args:
        output_directory: Created if missing. Its name is the report's title.
        card: The model's classes and decision rule.
        predictions: The network's outputs for `frames`.
        frames: The test frames.
        origin: A description of the test data.
        history_path: The run's history.csv, for the learning curves.
        extra_html: Trusted markup, inserted after the summary.
        robustness: The model's rates under harmless changes, if they were measured.
    """
    targets, groups = frames.targets, frames.groups
    metrics = replace(score_frames(card, predictions, frames, origin), robustness=robustness)
    metrics_json = json.dumps(metrics.to_dict(), indent=2, ensure_ascii=False) + "\n"
    # A lone surrogate from a non-UTF-8 file name becomes a valid JSON escape.
    write_result(output_directory / "metrics.json", encode_text(metrics_json))
    predictions_path = output_directory / "predictions.npz"
    with write_atomically(predictions_path) as temporary_path, temporary_path.open("wb") as file:
        outputs: dict[str, Any] = {"logits": predictions.logits, "embedding": predictions.embedding}
        np.savez(file, format=FORMAT, card=card.to_json(), labels=targets, groups=groups, **outputs)
    decisions = card.decide(predictions)
    paths = [encode_text(path).decode() for path in frames.paths]
    label_issues = find_label_issues(card, decisions, targets, paths)
    review_csv = encode_review(card, label_issues)
    review_path = choose_unedited_path(output_directory / "review.csv", review_csv)
    write_page(
        output_directory / "report.html",
        "report.html",
        paths,
        title=output_directory.resolve().name,
        card=card,
        metrics=metrics,
        findings=frames.findings,
        class_titles=list(map(format_class_title, card.classes, card.names, strict=True)),
        class_columns=get_class_columns(metrics),
        overall_row=get_overall_row(metrics),
        worst_labels=_find_worst_classes(metrics),
        rule=format_rule(card),
        matrix=figures.build_matrix_view(np.array(metrics.confusion)),
        learning_charts=figures.render_learning_charts(history_path),
        error_count=int((decisions.labels != resolve_labels(targets, decisions)).sum()),
        gallery=build_gallery(card, predictions, decisions, frames),
        label_issues=label_issues,
        review_name=review_path.name,
        extra_html=Markup(extra_html),
        **_build_binary_view(card, predictions, decisions, frames, metrics),
    )
    write_result(review_path, review_csv)  # last, since it fails while Excel has the file open
    return metrics


def read_predictions(directory: Path) -> tuple[Card, Predictions, Targets, Ints]:
    """Return the card, predictions, labels and groups that `write_test_results` stored."""
    with np.load(directory / "predictions.npz") as arrays:
        predictions = Predictions(arrays["logits"], arrays["embedding"])
        return Card.from_json(str(arrays["card"])), predictions, arrays["labels"], arrays["groups"]


def strip_thumbnails(html: str) -> str:
    """Remove every frame's image from a report, so that it can be uploaded."""
    return re.sub(r"<img\b[^>]*>", "", html)


def _find_worst_classes(metrics: Metrics) -> list[str]:
    """Return the labels with the lowest recall; none if all classes are equal."""
    rates = {label: row.recall for label, row in metrics.classes.items() if row.recall is not None}
    lowest, highest = min(rates.values()), max(rates.values())
    return [label for label, rate in rates.items() if rate == lowest < highest]


def _build_binary_view(
    card: Card, predictions: Predictions, decisions: Decisions, frames: Frames, metrics: Metrics
) -> dict[str, Any]:
    """Return the template variables for normal against faulty frames."""
    if (normal_index := card.normal_index) is None or decisions.passed is None:
        return {"counts": None, "trade_off_chart": Markup()}
    is_normal, chart = frames.labels == normal_index, Markup()
    if is_normal.any() and not is_normal.all():
        odds = compute_normal_odds(card.rule.calibrate(predictions.logits), normal_index)
        curve = figures.compute_trade_off(odds, is_normal, decisions.unfamiliar)
        chart = figures.render_trade_off_chart(curve, metrics)
    counts = {
        "escape_rate": _count_events(decisions.passed[~is_normal], frames.groups[~is_normal]),
        "overkill_rate": _count_events(~decisions.passed[is_normal], frames.groups[is_normal]),
    }
    return {"counts": counts, "trade_off_chart": chart}


def _count_events(events: Flags, groups: Ints) -> dict[str, int]:
    return {"events": int(events.sum()), "frames": len(events), "groups": len(np.unique(groups))}
