"""Drift of the frames that a running `Inspector` classifies, for the log and for `/metrics`."""

import logging
import threading

from evolens.core.drift import DriftDetector, DriftEvent, compute_frame_statistics
from evolens.runtime.examination import Examination
from evolens.runtime.inspector import Inspector

logger = logging.getLogger(__name__)


class DriftMonitor:
    """Logs once when any statistic drifts, and once when all are back. Thread-safe.

    It starts afresh when the model changes, and does nothing for a model without a reference.
    """

    def __init__(self, inspector: Inspector) -> None:
        self._inspector, self._lock = inspector, threading.Lock()
        self._digest = ""
        self._detector: DriftDetector | None = None

    def observe(self, examination: Examination) -> None:
        """Add one classified frame."""
        if examination.card.drift is None:
            return
        decisions = examination.card.decide(examination.predictions)
        statistics = compute_frame_statistics(examination.frame[None], decisions)
        with self._lock:
            detector = self._get_detector()
            if detector is None or examination.verdict.model != self._digest:
                return  # the frame was in progress during a reload
            was_drifting = any(detector.get_states().values())
            events = detector.update(statistics)
            is_drifting = any(detector.get_states().values())
            if is_drifting and not was_drifting:
                logger.warning(
                    "Drift: recent frames have shifted from validation's: %s. Check the lighting, "
                    "the camera and the product.",
                    "; ".join(map(_describe_event, events)),
                )
            elif was_drifting and not is_drifting:
                logger.info("Drift has ended: recent frames are back within validation's range.")

    def get_statuses(self) -> dict[str, tuple[bool, float]]:
        """Return for each monitored statistic whether it drifts, and its recent median."""
        with self._lock:
            if (detector := self._get_detector()) is None:
                return {}
            return {
                name: (is_drifting, detector.compute_recent_median(name))
                for name, is_drifting in detector.get_states().items()
            }

    def _get_detector(self) -> DriftDetector | None:
        model_file = self._inspector.model_file
        if model_file.digest != self._digest:
            reference = model_file.card.drift
            self._digest = model_file.digest
            self._detector = DriftDetector(reference) if reference else None
        return self._detector


def _describe_event(event: DriftEvent) -> str:
    low, high = event.limits
    direction = "lower" if event.value < low else "higher"
    return (
        f"{event.statistic} is {direction} "
        f"(latest {event.value:.3g}, expected {low:.3g} to {high:.3g})"
    )
