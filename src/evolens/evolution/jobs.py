"""The training of one candidate, and its result. Field names are the journal's JSON keys."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Stage = Literal["evolve", "playoff", "strength", "final"]
OVER_LATENCY = "it is over --max_latency_ms"  # the `error` of a refused job


@dataclass(frozen=True)
class Job:
    """A training ends after `images` or `seconds`, whichever comes first."""

    genome: str  # in the short notation
    stage: Stage
    seed: int
    images: int | None
    seconds: float | None = None
    strength: float = 1.0  # a multiple of the data's augmentation strength
    subset: int | None = None  # train on only this many distinct images
    measure_latency: bool = False
    max_latency_ms: float | None = None
    policy: str | None = None  # an augmentation in place of the data's own
    expected_images: int | None = None  # an estimate, where only `seconds` ends the training

    @cached_property
    def key(self) -> str:
        """A hash that is equal for jobs that train the same network at the same fidelity."""
        length = self.images or self.seconds
        is_final = self.stage == "final"
        identity = self.genome, is_final, self.seed, length, self.strength, self.subset
        return hashlib.sha256((repr(identity) + (self.policy or "")).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Result:
    """A job's scores on the validation split, or why it has none."""

    job: Job
    status: Literal["ok", "failed", "refused"] = "ok"  # refused: over a limit, so not trained
    error: str = ""
    loss: float = 0.0  # cross-entropy at its best temperature, with classes weighted equally
    accuracy: float = 0.0
    images: int = 0  # actually trained on
    seconds: float = 0.0  # of training alone
    latency_ms: float | None = None
    weights: bytes | None = field(default=None, repr=False, compare=False)  # of a final training
