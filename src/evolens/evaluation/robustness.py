"""A model's error rates on perturbed copies of its test frames."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PerturbedRates:
    """The results on one version of the sample. Rates are fractions; None over zero frames."""

    description: str
    top1: float
    escape_rate: float | None
    overkill_rate: float | None
    unfamiliar_rate: float | None  # of the normal frames; of all without a normal class
    changed_count: int  # frames whose label differs from that of the unperturbed frame


@dataclass(frozen=True)
class Robustness:
    """The value of `robustness` in metrics.json."""

    count: int  # sampled test frames
    faulty_count: int | None  # None without a normal class
    changes: Mapping[str, PerturbedRates]  # "none", then each perturbation by name
