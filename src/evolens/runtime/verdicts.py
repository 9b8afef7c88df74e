"""The result for one image, identical in Python, on the command line and over HTTP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from evolens.core.card import Card
from evolens.core.decision import Predictions
from evolens.runtime.regions import FrameGeometry, Region, compute_evidence, find_regions


@dataclass(frozen=True)
class Choice:
    """One class, and its calibrated confidence."""

    index: int
    label: str
    name: str
    confidence: float


@dataclass(frozen=True)
class Verdict:
    """The decision on one image. The rule may give a `label` other than the likeliest class."""

    path: str | None  # None for bytes and arrays
    label: str
    normal: bool | None  # pass or not; None if the model has no normal class
    unfamiliar: bool
    model: str
    time: str  # of the decision, in ISO 8601 with the local offset
    top: tuple[Choice, ...]  # the label, then the two likeliest other classes
    score: float | None  # the calibrated probability of any fault; None without a normal class
    novelty: float | None  # unfamiliar above 1; None without a detector, or if it is not finite
    labels: tuple[str, ...]  # `label`, then every other fault present; empty if the frame passed
    regions: tuple[Region, ...]  # in the order of `labels`; empty if the model has no maps


@dataclass(frozen=True)
class Failure:
    """An image that could not be classified."""

    path: str | None
    error: str


def create_verdicts(
    card: Card,
    predictions: Predictions,
    paths: Sequence[str] | None = None,
    model: str = "",
    geometries: Sequence[FrameGeometry] | None = None,
) -> list[Verdict]:
    """Apply the card's rule. `paths` and `model` are copied into the verdicts.

    `geometries` has one entry an image. Without it, the verdicts have no regions.
    """
    decisions = card.decide(predictions)
    probabilities, top_indices = decisions.probabilities.round(6), decisions.get_top_classes(3)
    fault_odds = card.rule.compute_fault_odds(predictions.logits, card.normal_index)
    time = datetime.now().astimezone().isoformat(timespec="milliseconds")

    def create_verdict(row: int) -> Verdict:
        label_indices = sorted(
            decisions.present[row].nonzero()[0],
            key=lambda index: (index != decisions.labels[row], -fault_odds[row, index]),
        )
        regions = []
        if label_indices and geometries and predictions.maps is not None:
            evidence = compute_evidence(predictions.maps[row], geometries[row])
            for index in label_indices:
                regions += find_regions(evidence[index], card.classes[index], geometries[row])
        novelty = math.nan if decisions.novelty is None else float(decisions.novelty[row])
        return Verdict(
            path=paths[row] if paths else None,
            label=card.classes[decisions.labels[row]],
            normal=None if decisions.passed is None else bool(decisions.passed[row]),
            unfamiliar=bool(decisions.unfamiliar[row]),
            model=model,
            time=time,
            top=tuple(
                Choice(i, card.classes[i], card.names[i], float(probabilities[row, i]))
                for i in top_indices[row].tolist()
            ),
            # Not rounded: confident scores would tie, and could no longer be ranked.
            score=None if decisions.scores is None else float(decisions.scores[row]),
            novelty=novelty if math.isfinite(novelty) else None,
            labels=tuple(card.classes[index] for index in label_indices),
            regions=tuple(regions),
        )

    return [create_verdict(row) for row in range(len(probabilities))]
