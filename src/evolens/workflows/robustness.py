"""Scores a model on perturbed copies of a sample of its test frames."""

from collections.abc import Callable
from itertools import batched

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Decisions, Flags, Ints, Predictions
from evolens.core.decoding import Pixels
from evolens.core.targets import resolve_labels
from evolens.data.frames import Frames
from evolens.data.perturbations import PERTURBATIONS, get_harmless_changes, perturb_frames
from evolens.evaluation.robustness import PerturbedRates, Robustness

# The default sample has this many input pixels, within these frame counts.
_SAMPLE_PIXELS, _SAMPLE_COUNT_RANGE = 6_000_000, (24, 200)
_BATCH_BYTES = 256_000_000  # of perturbed frames in memory


def measure_robustness(
    card: Card,
    predict_frames: Callable[[Pixels], Predictions],
    frames: Frames,
    predictions: Predictions,
    max_count: int | None = None,
) -> Robustness:
    """Return the error rates under each of the harmless changes of `card`.

    Args:
        card: The model's decision rule and preprocessing.
        predict_frames: Runs the model's network.
        frames: The test frames.
        predictions: The network's outputs for `frames`.
        max_count: The sample size, at least 1. By default it depends on the input size.
    """
    _, height, width, channels = frames.pixels.shape
    max_count = max_count or int(np.clip(_SAMPLE_PIXELS // (height * width), *_SAMPLE_COUNT_RANGE))
    is_normal = frames.labels == card.normal_index
    indices = select_sample(is_normal, frames.groups, max_count)
    changes = [(name, 1.0) for name in get_harmless_changes(card)]
    batch_size = max(1, _BATCH_BYTES // (len(changes) * height * width * channels))
    outputs = Predictions.join(
        [
            predict_frames(
                perturb_frames(frames, batch, [changes] * len(batch), card.preprocessing)
            )
            for batch in batched(indices.tolist(), batch_size, strict=False)
        ]
    )
    baseline, is_normal = card.decide(predictions.take(indices)), is_normal[indices]
    targets = frames.targets[indices]

    def compute_rates(description: str, decisions: Decisions) -> PerturbedRates:
        passed, unfamiliar = decisions.passed, decisions.unfamiliar
        return PerturbedRates(
            description,
            top1=float(np.mean(resolve_labels(targets, decisions) == decisions.labels)),
            escape_rate=None if passed is None else _compute_rate(passed[~is_normal]),
            overkill_rate=None if passed is None else _compute_rate(~passed[is_normal]),
            unfamiliar_rate=_compute_rate(unfamiliar if passed is None else unfamiliar[is_normal]),
            changed_count=int((decisions.labels != baseline.labels).sum()),
        )

    rates = {"none": compute_rates("Unchanged", baseline)}
    for offset, (name, _) in enumerate(changes):
        decisions = card.decide(outputs.take(np.arange(len(indices)) * len(changes) + offset))
        rates[name] = compute_rates(PERTURBATIONS[name].description, decisions)
    faulty_count = None if card.normal is None else int((~is_normal).sum())
    return Robustness(len(indices), faulty_count, rates)


def select_sample(is_normal: Flags, groups: Ints, max_count: int) -> Ints:
    """Return up to `max_count` sorted indices: half normal, and from distinct groups first."""
    order = np.random.default_rng(0).permutation(len(groups))
    is_repeat = np.ones(len(order), dtype=bool)
    is_repeat[np.unique((2 * groups + is_normal)[order], return_index=True)[1]] = False
    order = order[np.argsort(is_repeat, kind="stable")]
    ranks = np.where(is_normal[order], np.cumsum(is_normal[order]), np.cumsum(~is_normal[order]))
    return np.sort(order[np.argsort(ranks, kind="stable")[:max_count]])


def _compute_rate(events: Flags) -> float | None:
    return float(events.mean()) if len(events) else None
