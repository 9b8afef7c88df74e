"""Describes a decision rule in sentences, for the console and the report."""

from dataclasses import replace

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Ints, Predictions, compute_sigmoid
from evolens.core.formatting import format_count, format_percent, format_score
from evolens.core.targets import Targets
from evolens.evaluation.escape_budget import apply_budget, count_required_groups
from evolens.evaluation.metrics import Metrics, compute_metrics


def format_rule(card: Card) -> list[str]:
    """Describe the stored rule, in one sentence for each part."""
    rule = card.rule
    sentences = [_format_calibration(card), *_format_pass_condition(card)]
    if card.task == "multilabel":
        thresholds = compute_sigmoid(np.array(rule.present_above or [0.0] * len(card.classes)))
        limits = ", ".join(
            f"{name} {threshold:.0%}"
            for index, (name, threshold) in enumerate(zip(card.names, thresholds, strict=True))
            if index != card.normal_index
        )
        sentences.append(f"A label is present above its own confidence: {limits}.")
    elif rule.present_above:
        sentences.append("A rejected frame also lists any other fault with strong evidence.")
    if rule.novelty is not None:
        suffix = "" if card.normal is None else " and never passes"
        sentences.append(f"A frame unlike anything in training is flagged as unfamiliar{suffix}.")
    return sentences


def describe_rule(card: Card, val: Predictions, val_targets: Targets, val_groups: Ints) -> str:
    """Describe the card's rule and its metrics on the validation split."""
    lines = format_rule(card)
    if not len(val_targets):
        return "\n".join(lines)
    metrics = compute_metrics(card, val, val_targets, val_groups)
    size = f"{format_count(metrics.count, 'frame')}, {format_count(metrics.groups, 'group')}"
    if card.task == "anomaly":
        overkill = format_percent(metrics.overkill_rate)
        lines.append(f"On validation ({size}): overkill {overkill}; escape needs faulty images.")
        return "\n".join(lines + _describe_support(metrics))
    figures = [
        f"top-1 {format_percent(metrics.top1)}",
        f"calibration error {format_percent(metrics.calibration_error)}",
    ]
    if metrics.mean_average_precision is not None:
        figures.insert(0, f"mean average precision {format_score(metrics.mean_average_precision)}")
    if card.normal is not None:
        figures.append(_format_error_rates(metrics))
    lines.append(f"On validation ({size}): {', '.join(figures)}.")
    if card.rule.max_escape or card.rule.max_overkill:
        unbudgeted = replace(card, rule=apply_budget(card, val, val_targets, val_groups, None))
        metrics = compute_metrics(unbudgeted, val, val_targets, val_groups)
        lines.append(f"Without the budget: {_format_error_rates(metrics)}.")
    return "\n".join(lines)


def _format_calibration(card: Card) -> str:
    rule = card.rule
    if card.task == "anomaly":
        return (
            "Confidences rank frames by their distance from the good parts. They are not "
            "probabilities, since no faulty image calibrated them."
        )
    if rule.temperature == 1 and not rule.bias:
        return "Confidences are the network's own, without calibration."
    bias = " and a bias for each class" if rule.bias else ""
    return f"Confidences are calibrated by a temperature of {rule.temperature:.2f}{bias}."


def _format_pass_condition(card: Card) -> list[str]:
    rule = card.rule
    if card.normal is None:
        return []
    if rule.pass_above is not None:
        threshold = format_percent(float(compute_sigmoid(np.array(rule.pass_above))))
        if rule.max_escape is None and rule.max_overkill is None:
            limit = float(compute_sigmoid(np.array(-rule.pass_above)))
            return [
                f"The threshold was set by hand: a frame passes only if its score is below "
                f"{limit:g}."
            ]
        name = "escape" if rule.max_escape else "overkill"
        rate = rule.max_escape or rule.max_overkill or 0
        return [
            f"To keep an {name} budget of {100 * rate:g}%, a frame passes only if its "
            f"confidence in being normal is above {threshold}."
        ]
    if card.task == "multilabel":
        return ["No escape budget is set: a frame passes if no fault is present."]
    sentences = ["No escape budget is set: a frame passes if normal is its likeliest class."]
    for rescue in rule.rescues:
        condition = f" and normal below {rescue.normal_below:.0%}" * (rescue.normal_below < 1)
        sentences.append(
            f"It is still rejected if {card.names[rescue.label]} is above "
            f"{rescue.fault_above:.0%}{condition}."
        )
    return sentences


def _describe_support(metrics: Metrics) -> list[str]:
    """State what too few validation groups guarantee about an anomaly model's overkill."""
    if not (rate := metrics.max_overkill) or metrics.groups >= count_required_groups(rate):
        return []
    return [
        f"{format_count(metrics.groups, 'held-out group')} only guarantee a mean overkill of "
        f"{format_percent(1 / (metrics.groups + 1))}, so the threshold is extrapolated from the "
        f"spread of their scores. {count_required_groups(rate)} groups would guarantee "
        f"{100 * rate:g}%: add good parts."
    ]


def _format_error_rates(metrics: Metrics) -> str:
    escape, overkill = map(format_percent, (metrics.escape_rate, metrics.overkill_rate))
    return f"escape {escape}, overkill {overkill}"
