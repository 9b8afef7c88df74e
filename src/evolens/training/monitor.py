"""The logged metric that selects best.ckpt, and its direction."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from evolens.core.errors import UsageError

MonitorMode = Literal["min", "max"]
DEFAULT_MONITOR = "val_loss"

# Matched against each word of a metric's name.
_MODE_PATTERNS: dict[MonitorMode, str] = {
    "min": r"err(or)?|r?msl?e|mae|mape|nll|perplexity|ece|escape|overkill",
    "max": r"top\d+|acc(uracy)?|f1(score)?|auroc|auc|precision|recall|m?iou|dice|r2|psnr|ssim",
}
_NEGATIONS = {"neg", "negative", "minus", "inv", "inverse"}


@dataclass(frozen=True)
class Monitor:
    """A logged metric's name, and whether its minimum or its maximum is best."""

    name: str
    mode: MonitorMode

    def compute_cost(self, metrics: Mapping[str, float]) -> float:
        """Return the metric's value such that lower is better; infinity if absent or not finite."""
        value = metrics.get(self.name, math.nan)
        if not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


def create_monitor(name: str | None, mode: MonitorMode | None) -> Monitor | None:
    """Return the monitor of metric `name`. Without `mode`, the name must imply the direction."""
    if name is None:
        return None
    if mode is None and (mode := _infer_mode(name)) is None:
        raise UsageError(
            f"cannot infer whether --monitor {name} is best at its minimum or its maximum: add "
            "--monitor_mode min or --monitor_mode max"
        )
    return Monitor(name, mode)


def _infer_mode(name: str) -> MonitorMode | None:
    words = re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower())
    if not _NEGATIONS.isdisjoint(words):
        return None
    if any(word.endswith("loss") for word in words):  # also dice_loss
        return "min"
    modes = [
        mode
        for mode, pattern in _MODE_PATTERNS.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    return modes[0] if len(modes) == 1 else None
