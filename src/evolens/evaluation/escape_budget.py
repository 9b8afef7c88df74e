"""Escape and overkill budgets: a pass threshold by conformal risk control over groups."""

import math
from dataclasses import replace

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Floats, Ints, Predictions, Rule, compute_normal_odds
from evolens.core.errors import EvolensError, UsageError
from evolens.core.formatting import format_count
from evolens.core.targets import Targets, flag_class

# In log-odds; keeps float16 rounding from flipping the verdict of the frame that sets a threshold.
THRESHOLD_MARGIN = 0.02
_DEFAULT_OVERKILL_RANGE = 0.05, 0.2  # of an anomaly model
_OUTLIER_GROUP_COUNT = 2  # good groups that its default threshold rejects, if that range allows
MIN_ANOMALY_GROUP_COUNT = 2  # for a standard deviation
# An anomaly model's log-odds per standard deviation of the good parts' scores.
_ANOMALY_ODDS_SCALE = 2.0
_MIN_RELATIVE_DEVIATION = 1e-3  # keeps float32 rounding below THRESHOLD_MARGIN


def count_required_groups(max_rate: float) -> int:
    """Return the smallest number n of groups with 1 / (n + 1) <= `max_rate`."""
    return max(1, math.ceil(1 / max_rate - 1 - 1e-9))


def choose_max_overkill(group_count: int) -> float:
    """Return an anomaly model's default budget for `group_count` held-out good groups.

    A budget of 5% would put the threshold of a small set at its most unusual image. That one is
    often damaged or mislabelled, and most faults would then pass.
    """
    percent = math.ceil(100 * (_OUTLIER_GROUP_COUNT + 1) / (group_count + 1))
    return float(np.clip(percent / 100, *_DEFAULT_OVERKILL_RANGE))


def check_budget(
    card: Card,
    val_targets: Targets,
    val_groups: Ints,
    max_escape: float | None,
    max_overkill: float | None = None,
) -> None:
    """Raise if the validation split cannot support the budget. Needs no trained model."""
    budgets = {"escape": max_escape, "overkill": max_overkill}
    if None not in budgets.values():
        raise UsageError(
            f"--max_escape {max_escape:g} and --max_overkill {max_overkill:g} both set the pass "
            "threshold: give only one"
        )
    if card.task == "anomaly" and max_escape is not None:
        raise UsageError(
            "--max_escape needs faulty validation images, and an anomaly model has only good "
            "ones: use --max_overkill, or add faulty images to the training data"
        )
    is_normal = flag_class(val_targets, card.normal_index)
    for name, rate in budgets.items():
        if rate is None:
            continue
        if not 1e-9 < rate < 1:
            raise UsageError(
                f"--max_{name} must be a fraction in (0, 1), as 0.02 for 2%, got {rate:g}"
            )
        if card.normal is None:
            raise UsageError(f"--max_{name} needs a normal class: name it with --data.normal")
        if card.task != "anomaly":
            mask = is_normal if name == "overkill" else ~is_normal
            _check_group_count(name, rate, len(np.unique(val_groups[mask])))
    group_count = len(np.unique(val_groups[is_normal]))
    if card.task == "anomaly" and group_count < MIN_ANOMALY_GROUP_COUNT:
        raise EvolensError(
            f"an anomaly model's threshold needs at least {MIN_ANOMALY_GROUP_COUNT} groups of good "
            f"parts in validation, got {group_count}: add images of other parts, use --folds, "
            "or raise --data.val_fraction"
        )


def apply_budget(
    card: Card,
    val: Predictions,
    val_targets: Targets,
    val_groups: Ints,
    max_escape: float | None,
    max_overkill: float | None = None,
) -> Rule:
    """Return the card's rule with the pass threshold for `max_escape` or `max_overkill`.

    Without either, the threshold is removed; an anomaly model gets `choose_max_overkill`.
    """
    check_budget(card, val_targets, val_groups, max_escape, max_overkill)
    normal_index = card.normal_index
    rule = replace(card.rule, max_escape=max_escape, max_overkill=max_overkill, pass_above=None)
    if normal_index is None:
        return rule
    is_normal = flag_class(val_targets, normal_index)
    good, good_groups = val.take(is_normal), val_groups[is_normal]
    if card.task == "anomaly":
        max_overkill = max_overkill or choose_max_overkill(len(np.unique(good_groups)))
        return _fit_anomaly_rule(rule, good, good_groups, max_overkill)
    if max_overkill is not None:
        threshold = _compute_overkill_threshold(rule, good, good_groups, normal_index, max_overkill)
        return replace(rule, pass_above=-threshold)
    if max_escape is None:
        return rule
    odds = compute_normal_odds(rule.calibrate(val.logits), normal_index)
    threshold = _compute_lowest_threshold(odds[~is_normal], val_groups[~is_normal], max_escape)
    # Below log-odds 0, lower the threshold only as far as the normal frames require.
    useful_threshold = odds[is_normal].min(initial=THRESHOLD_MARGIN) - THRESHOLD_MARGIN
    return replace(rule, pass_above=max(threshold, float(useful_threshold)))


def _check_group_count(name: str, rate: float, group_count: int) -> None:
    if group_count >= (required_count := count_required_groups(rate)):
        return
    part_type = "faulty" if name == "escape" else "good"
    min_budget = math.ceil(10_000 / (group_count + 1)) / 10_000
    alternative = f", or use --max_{name} {min_budget:g} or more" if group_count else ""
    raise EvolensError(
        f"an {name} budget of {100 * rate:g}% needs "
        f"{format_count(required_count, f'{part_type} group')} in validation, and there "
        f"{'is' if group_count == 1 else 'are'} {group_count}: add {part_type} parts, "
        f"or train with a larger --data.val_fraction{alternative}"
    )


def _fit_anomaly_rule(rule: Rule, good: Predictions, groups: Ints, max_overkill: float) -> Rule:
    """Scale and shift the anomaly logit, so that its confidence is 50% at the threshold."""
    scores = good.logits[:, 1].astype(np.float64) - good.logits[:, 0]
    min_deviation = _MIN_RELATIVE_DEVIATION * np.abs(scores).max() + 1e-9
    temperature = float(max(scores.std(ddof=1), min_deviation)) / _ANOMALY_ODDS_SCALE
    rule = Rule(temperature, novelty=rule.novelty, max_overkill=max_overkill)
    threshold = _compute_overkill_threshold(rule, good, groups, 0, max_overkill)
    if (group_count := len(np.unique(groups))) < count_required_groups(max_overkill):
        from scipy.special import stdtrit  # slow to import, and rarely needed

        # Too few groups for a distribution-free bound: use the prediction bound of a normal
        # distribution, which the log-distances approximately follow.
        quantile = stdtrit(group_count - 1, 1 - max_overkill) * math.sqrt(1 + 1 / group_count)
        threshold = max(threshold, scores.mean() / temperature + quantile * _ANOMALY_ODDS_SCALE)
    return replace(rule, bias=(0.0, -float(threshold)), pass_above=0.0)


def _compute_overkill_threshold(
    rule: Rule, good: Predictions, groups: Ints, normal_index: int, max_overkill: float
) -> float:
    """Return the lowest threshold on the log-odds of a fault that satisfies `max_overkill`."""
    fault_odds = -compute_normal_odds(rule.calibrate(good.logits), normal_index)
    # An unfamiliar frame is rejected at any threshold, so it uses up the budget first.
    fault_odds[rule.decide(good, normal_index).unfamiliar] = fault_odds.max()
    return _compute_lowest_threshold(fault_odds, groups, max_overkill)


def _compute_lowest_threshold(odds: Floats, groups: Ints, max_rate: float) -> float:
    """Return the lowest threshold that at most `max_rate` of new frames' `odds` exceed.

    The rate includes one additional group that exceeds it entirely, which bounds the expected
    rate of a new group. The same bound is applied to the rate over frames, where the additional
    group has the size-weighted mean size.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(-odds)
    by_group = (np.cumsum(1 / sizes[group_indices[order]]) + 1) / (len(sizes) + 1)
    weighted_size = sizes[group_indices].mean()
    by_frame = (np.arange(1, len(odds) + 1) + weighted_size) / (len(odds) + weighted_size)
    allowed_count = int((np.maximum(by_group, by_frame) <= max_rate + 1e-12).sum())
    return float(odds[order[min(allowed_count, len(odds) - 1)]]) + THRESHOLD_MARGIN
