"""Two models' results on the same frames: paired differences and changed verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from evolens.core.decision import Flags, Ints
from evolens.evaluation.metrics import Z_SCORE, Interval, Metrics

FORMAT = 1
Outcome = Literal["regression", "improvement", "neutral"]


@dataclass(frozen=True)
class Difference:
    """The new model's rate minus the old model's, as fractions, with its 95% interval."""

    value: float
    interval: Interval

    @property
    def is_significant(self) -> bool:
        return not self.interval[0] <= 0 <= self.interval[1]


@dataclass(frozen=True)
class FrameVerdict:
    """One model's verdict on one frame."""

    label: str
    labels: tuple[str, ...]  # `label`, and for a multi-label model every other fault present
    passed: bool | None  # None without a normal class
    score: float | None
    unfamiliar: bool


@dataclass(frozen=True)
class ChangedVerdict:
    """A frame on which the models disagree. `label` is its true class."""

    path: str
    label: str
    old: FrameVerdict
    new: FrameVerdict
    outcome: Outcome


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. The fields but `report` are the keys of comparison.json."""

    count: int
    old: Metrics
    new: Metrics
    differences: Mapping[str, Difference]  # by the name of the rate in `Metrics`
    changed: Sequence[ChangedVerdict]  # regressions first
    report: Path

    def to_dict(self) -> dict[str, Any]:
        """Return the content of comparison.json."""
        return {
            "format": FORMAT,
            "count": self.count,
            "old": self.old.to_dict(),
            "new": self.new.to_dict(),
            "differences": {key: asdict(value) for key, value in self.differences.items()},
            "changed": list(map(asdict, self.changed)),
        }


def compute_paired_difference(old: Flags, new: Flags, groups: Ints) -> Difference:
    """Return the mean of the events `new` minus that of `old`, over at least one frame.

    The interval is Bonett and Price's for paired proportions, with a cluster-robust variance. Its
    two pseudo-observations are whole groups, one changed in each direction, so that two models
    which agree on a few groups do not get a zero-width interval.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.bincount(group_indices, weights=new.astype(float) - old)
    value, weighted_size = float(sums.sum() / len(groups)), sizes[group_indices].mean()
    sums = np.r_[sums, weighted_size, -weighted_size]
    weights = np.r_[sizes, weighted_size, weighted_size]
    center = sums.sum() / weights.sum()
    half_width = Z_SCORE * np.linalg.norm(sums - center * weights) / weights.sum()
    low, high = np.clip([min(value, center - half_width), max(value, center + half_width)], -1, 1)
    return Difference(value, (float(low), float(high)))
