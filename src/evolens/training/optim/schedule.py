"""Learning-rate schedules, as functions of a training's progress from 0 to 1."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Schedule = Literal["constant", "cosine", "one_cycle", "trapezoid"]
_WARMUP_FRACTION = 0.2
_TRAPEZOID_WARMUP_FRACTION, _TRAPEZOID_DECAY_FRACTION = 0.05, 0.7


def compute_lr_factor(schedule: Schedule, progress: float) -> float:
    """Return the fraction of the peak learning rate to use at `progress`."""
    if schedule == "constant":
        return 1.0
    if schedule == "trapezoid":
        warmup = 0.04 + progress / _TRAPEZOID_WARMUP_FRACTION
        return max(0, min(warmup, 1, (1 - progress) / _TRAPEZOID_DECAY_FRACTION))
    if schedule == "one_cycle":
        if progress < _WARMUP_FRACTION:
            return 0.04 + 0.96 * progress / _WARMUP_FRACTION
        progress = (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


class ProgressLR(LRScheduler):
    """Scales each group's initial learning rate by `schedule` at `get_progress()`.

    It stores no state, so the current settings always take precedence over a checkpoint's.
    """

    def __init__(
        self, optimizer: Optimizer, schedule: Schedule, get_progress: Callable[[], float]
    ) -> None:
        self.schedule, self.get_progress = schedule, get_progress
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        factor = compute_lr_factor(self.schedule, self.get_progress())
        self._last_lr = [factor * float(peak_lr) for peak_lr in self.base_lrs]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def state_dict(self) -> dict[str, Any]:
        return {}
