"""Drift detection: control limits from the validation split, and a CUSUM of the frames beyond them.

A frame is compared with the validation frames that got the same label, so that a change in the
mix of classes is not drift.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evolens.core.decision import Decisions, Flags, Floats, Ints
from evolens.core.decoding import Pixels

STATISTICS = ("score", "novelty", "brightness")

# Scores saturate, and their logit must stay finite. Brightness is the mean level, 0 to 255.
_MIN_VALUES, _MAX_VALUES = (1e-9, 1e-9, 0.0), (1 - 1e-9, 1e9, 255.0)
# The smallest shift that counts, in the units of `_transform`: log-odds, log and grey levels.
_MIN_SHIFTS = (0.25, 0.1, 2.0)
_MEAN_CONFIDENCE = 0.995  # one-sided, of the interval for a stratum's mean
_MIN_GROUPS = 3
_MIN_GROUPS_FOR_VARIANCE = 5  # a class with fewer uses the variance of all frames
_ALARM_COUNT_RANGE, _ALARM_GROUP_COUNT = (30, 120), 8

Interval = tuple[float, float]


@dataclass(frozen=True)
class DriftReference:
    """The control limits of a model. The fields are JSON keys.

    Each statistic has a `(low, high)` interval for each class, then one for unfamiliar frames.
    It has none if the model does not produce that statistic.
    """

    score: tuple[Interval, ...]
    novelty: tuple[Interval, ...]
    brightness: tuple[Interval, ...]
    alarm_count: int  # the CUSUM's decision threshold, in frames

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> DriftReference:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        intervals: dict[str, Any] = {name: tuple(map(tuple, fields[name])) for name in STATISTICS}
        return DriftReference(**fields | intervals)


class FrameStatistics(NamedTuple):
    """The inputs of drift detection for a batch."""

    values: Floats  # (frame_count, len(STATISTICS)); NaN for a statistic that the model lacks
    strata: Ints  # the label; the class count for an unfamiliar frame


class DriftEvent(NamedTuple):
    """A statistic has left its control limits, or has returned."""

    statistic: str
    is_drifting: bool
    value: float  # of the frame that caused the event
    limits: Interval  # of that frame's stratum


def compute_frame_statistics(pixels: Pixels | None, decisions: Decisions) -> FrameStatistics:
    """Measure preprocessed frames, shape `(frame_count, height, width, channels)`, if any."""
    missing = np.full(len(decisions.labels), np.nan)
    brightness = None if pixels is None else pixels.mean(axis=(1, 2, 3))
    columns = [decisions.scores, decisions.novelty, brightness]
    values = np.column_stack([missing if column is None else column for column in columns])
    strata = np.where(decisions.unfamiliar, decisions.probabilities.shape[1], decisions.labels)
    return FrameStatistics(values.clip(_MIN_VALUES, _MAX_VALUES), strata)


def fit_drift_reference(
    pixels: Pixels | None, decisions: Decisions, groups: Ints, is_one_class: bool = False
) -> DriftReference | None:
    """Fit control limits on the validation frames. Returns None with fewer than 3 groups.

    Args:
        pixels: None gives no brightness limits.
        groups: One integer a frame, equal for repeated shots of one part.
        is_one_class: The model has seen only normal frames. Any change of the camera can then
            appear as a run of rejects, whose scores count as drift.
    """
    statistics = compute_frame_statistics(pixels, decisions)
    return fit_control_limits(statistics, groups, decisions.probabilities.shape[1], is_one_class)


def fit_control_limits(
    statistics: FrameStatistics, groups: Ints, class_count: int, is_one_class: bool = False
) -> DriftReference | None:
    """Like `fit_drift_reference`, from the result of `compute_frame_statistics`."""
    if (group_count := len(np.unique(groups))) < _MIN_GROUPS:
        return None
    values = _transform(statistics.values)
    masks = [statistics.strata == label for label in range(class_count)]
    masks.append(np.zeros(len(groups), bool))  # unfamiliar frames are compared with all frames
    bounds = np.array([_compute_bounds(values, groups, mask) for mask in masks])
    limits = _invert_transform(bounds)  # (stratum_count, 2, len(STATISTICS))
    for label, mask in enumerate(masks[:class_count]):
        # Other classes predict a rare class's brightness, but neither its score nor its novelty.
        if len(np.unique(groups[mask])) < _MIN_GROUPS_FOR_VARIANCE and not is_one_class:
            limits[label, :, :2] = [[0], [1]]
    # Low novelty is harmless, and an unfamiliar frame is always beyond the limit.
    limits[:, 0, 1], limits[:, 1, 1] = 0, np.minimum(limits[:, 1, 1], 1)
    score, novelty, brightness = (
        () if np.isnan(intervals).any() else tuple(map(tuple, intervals.tolist()))
        for intervals in np.moveaxis(limits, 2, 0)
    )
    # Repeated shots are correlated, so an alarm requires several parts.
    alarm_count = np.clip(_ALARM_GROUP_COUNT * len(groups) / group_count, *_ALARM_COUNT_RANGE)
    return DriftReference(score, novelty, brightness, round(alarm_count))


def _compute_bounds(values: Floats, groups: Ints, mask: Flags) -> Floats:
    """Return the low and high limits of the frames in `mask`, or of all frames if it is empty.

    They are one standard deviation beyond the confidence interval of the mean, whose sample size
    is the number of groups. A stratum's median is therefore inside, even with few frames.
    """
    from scipy.special import stdtrit  # imported late: the runtime does not need it

    members = mask if mask.any() else np.ones_like(mask)
    group_count = len(np.unique(groups[members]))
    sample = members if group_count >= _MIN_GROUPS_FOR_VARIANCE else np.ones_like(mask)
    degrees_of_freedom = len(np.unique(groups[sample])) - 1
    deviation = values[sample].std(axis=0) * math.sqrt(1 + 1 / degrees_of_freedom)
    factor = 1 + stdtrit(degrees_of_freedom, _MEAN_CONFIDENCE) / math.sqrt(group_count)
    center, margin = values[members].mean(axis=0), np.maximum(factor * deviation, _MIN_SHIFTS)
    return np.array([center - margin, center + margin])


def _transform(values: Floats) -> Floats:
    """Map the last axis, `STATISTICS`, to scales on which each is roughly normal."""
    score, novelty, brightness = np.moveaxis(values, -1, 0)
    return np.stack([np.log(score / (1 - score)), np.log(novelty), brightness], axis=-1)


def _invert_transform(values: Floats) -> Floats:
    log_odds, log_novelty, brightness = np.moveaxis(values.clip(-500, 500), -1, 0)
    score = 1 / (1 + np.exp(-log_odds))
    return np.stack([score, np.exp(log_novelty), brightness.clip(0, 255)], axis=-1)


class DriftDetector:
    """A CUSUM for each statistic and direction. Not thread-safe.

    A frame beyond a limit adds 1 and any other subtracts 1, within 0 and `alarm_count`. Drift
    starts when a sum reaches `alarm_count`, and ends when it is back at 0.
    """

    def __init__(self, reference: DriftReference) -> None:
        self._reference = reference
        names = [name for name in STATISTICS if getattr(reference, name)]
        self._sums = {name: [0, 0] for name in names}  # below, above
        self._active_sides: dict[str, set[int]] = {name: set() for name in names}
        self._recent: dict[str, deque[float]] = {
            name: deque(maxlen=reference.alarm_count) for name in names
        }

    def update(self, statistics: FrameStatistics) -> list[DriftEvent]:
        """Add a batch of frames in order, and return the state changes that they cause."""
        return [
            event
            for values, stratum in zip(statistics.values.tolist(), statistics.strata, strict=True)
            for name, value in zip(STATISTICS, values, strict=True)
            if name in self._sums and (event := self._add_value(name, value, stratum))
        ]

    def get_states(self) -> dict[str, bool]:
        """Return whether each monitored statistic is drifting."""
        return {name: bool(sides) for name, sides in self._active_sides.items()}

    def compute_recent_median(self, statistic: str) -> float:
        """Return the median of the last `alarm_count` frames; NaN before the first."""
        return float(np.median(self._recent[statistic] or math.nan))

    def _add_value(self, name: str, value: float, stratum: int) -> DriftEvent | None:
        low, high = limits = getattr(self._reference, name)[stratum]
        sums, active_sides = self._sums[name], self._active_sides[name]
        was_drifting, alarm_count = bool(active_sides), self._reference.alarm_count
        self._recent[name].append(value)
        for side, is_beyond in enumerate((value < low, value > high)):
            sums[side] = min(max(sums[side] + (1 if is_beyond else -1), 0), alarm_count)
            if sums[side] == alarm_count:
                active_sides.add(side)
            elif sums[side] == 0:
                active_sides.discard(side)
        if bool(active_sides) == was_drifting:
            return None
        return DriftEvent(name, not was_drifting, value, limits)
