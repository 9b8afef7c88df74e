"""The decision rule: from a network's outputs to verdicts, for testing and for deployment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolens.core.novelty import Novelty

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Predictions:
    """A network's outputs for a batch. The ONNX file has outputs of the same names."""

    logits: Floats  # images, classes
    embedding: Floats  # images, features
    maps: Floats | None = None  # images, classes, rows, columns: class activation maps

    @staticmethod
    def join(batches: Sequence[Predictions]) -> Predictions:
        """Concatenate `batches`."""
        maps = [batch.maps for batch in batches if batch.maps is not None]
        return Predictions(
            np.concatenate([batch.logits for batch in batches]),
            np.concatenate([batch.embedding for batch in batches]),
            np.concatenate(maps) if maps else None,
        )

    def take(self, indices: Ints | Flags) -> Predictions:
        """Return the predictions at `indices`."""
        maps = None if self.maps is None else self.maps[indices]
        return Predictions(self.logits[indices], self.embedding[indices], maps)


@dataclass(frozen=True)
class Decisions:
    """One verdict an image. The label is the normal class exactly where the image passed."""

    probabilities: Floats  # images, classes; calibrated; independent for a multi-label model
    labels: Ints
    unfamiliar: Flags
    passed: Flags | None  # None without a normal class
    scores: Floats | None  # the probability of any fault; None without a normal class
    novelty: Floats | None  # distance / limit, unfamiliar above 1; None without a detector
    present: Flags  # images, classes: the label and every other fault; none if the image passed

    def get_top_classes(self, count: int = 3) -> Ints:
        """Return `count` class indices for each image: its label, then by probability."""
        is_label = np.arange(self.probabilities.shape[1]) == self.labels[:, None]
        return np.argsort(-(self.probabilities + 2 * is_label), axis=1, kind="stable")[:, :count]


@dataclass(frozen=True)
class Rescue:
    """Relabels a frame predicted normal as `label` if both thresholds are crossed."""

    label: int
    normal_below: float
    fault_above: float


@dataclass(frozen=True)
class FaultCorrelation:
    """Fault `label` alone raises the log-odds of `other`, to `intercept + slope *` its own."""

    label: int
    other: int
    slope: float
    intercept: float


@dataclass(frozen=True)
class Rule:
    """The parameters fitted on validation. The defaults give the argmax of the logits."""

    temperature: float = 1.0
    bias: tuple[float, ...] = ()  # one a class, added after the temperature
    rescues: tuple[Rescue, ...] = ()
    max_escape: float | None = None
    # With a budget, this limit on the normal odds decides what passes, instead of the rescues.
    pass_above: float | None = None
    novelty: Novelty | None = None
    max_overkill: float | None = None
    # For each class, the value of `compute_fault_odds` above which it is present. If empty, that
    # is 0 for a multi-label model, and any other model reports only its label.
    present_above: tuple[float, ...] = ()
    correlations: tuple[FaultCorrelation, ...] = ()  # a second fault must exceed these too

    def calibrate(self, logits: Floats) -> Floats:
        """Return calibrated log-probabilities. Non-finite logits count as zeros."""
        return log_softmax(self._scale_logits(logits))

    def compute_fault_odds(self, logits: Floats, normal: int | None) -> Floats:
        """Return each class's calibrated log-odds against the class at index `normal`.

        Unlike a softmax probability, a fault's odds do not fall when another fault is present.
        The normal class's own column is -inf. Without one, these are the calibrated logits.
        """
        scaled = self._scale_logits(logits)
        if normal is None:
            return scaled
        return _mask_normal_class(scaled - scaled[:, [normal]], normal)

    def decide(
        self, predictions: Predictions, normal: int | None, multilabel: bool = False
    ) -> Decisions:
        """Apply the rule to `predictions`. `normal` is the index of the normal class."""
        log_probabilities = self.calibrate(predictions.logits)
        fault_odds = self.compute_fault_odds(predictions.logits, normal)
        probabilities = compute_sigmoid(fault_odds) if multilabel else np.exp(log_probabilities)
        present = fault_odds > np.array(self.present_above or (0.0 if multilabel else np.inf))
        unfamiliar: Flags = np.logical_not(np.isfinite(predictions.logits).all(axis=1))
        novelty = self._compute_novelty(predictions.embedding)
        if novelty is not None:
            unfamiliar |= novelty > 1
        labels = fault_odds.argmax(axis=1)
        if multilabel:  # thresholds differ by class, so the likeliest class may be absent
            likeliest_present = np.where(present, fault_odds, -np.inf).argmax(axis=1)
            labels = np.where(present.any(axis=1), likeliest_present, labels)
        passed = scores = None
        if normal is not None:
            normal_odds = compute_normal_odds(log_probabilities, normal)
            scores = compute_sigmoid(-normal_odds)
            if self.pass_above is not None:
                passed = normal_odds > self.pass_above
            elif multilabel:
                passed = ~present.any(axis=1)
            else:
                rescued = apply_rescues(probabilities, normal, self.rescues)
                passed = rescued == normal
                labels = np.where(passed, labels, rescued)
            passed &= ~unfamiliar
            # A script that reads only the label must not let a rejected frame through.
            labels = np.where(passed, normal, labels)
            if multilabel:
                probabilities[:, normal] = compute_sigmoid(normal_odds)
        for pair in self.correlations:
            limits = pair.intercept + pair.slope * fault_odds[:, pair.label]
            present[:, pair.other] &= (labels != pair.label) | (fault_odds[:, pair.other] > limits)
        present[np.arange(len(labels)), labels] = True
        if passed is not None:
            present[passed] = False
        return Decisions(probabilities, labels, unfamiliar, passed, scores, novelty, present)

    def _scale_logits(self, logits: Floats) -> Floats:
        finite = np.isfinite(logits).all(axis=1, keepdims=True)
        scaled = np.where(finite, logits, 0).astype(np.float64) / self.temperature
        biased: Floats = scaled + np.array(self.bias or 0.0)
        return biased

    def _compute_novelty(self, embedding: Floats) -> Floats | None:
        """Return each distance over the limit; inf for a non-finite embedding."""
        if self.novelty is None:
            return None
        with np.errstate(invalid="ignore"):
            distances = self.novelty.compute_distances(np.ascontiguousarray(embedding))
        return np.where(np.isfinite(distances), distances / self.novelty.limit, np.inf)

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Rule:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        novelty = fields.get("novelty")
        nested_fields: dict[str, Any] = {
            "bias": tuple(fields.get("bias", ())),
            "present_above": tuple(fields.get("present_above", ())),
            "rescues": tuple(Rescue(**rescue) for rescue in fields.get("rescues", ())),
            "correlations": tuple(FaultCorrelation(**x) for x in fields.get("correlations", ())),
            "novelty": novelty and Novelty(**novelty),
        }
        return Rule(**fields | nested_fields)


def log_softmax(logits: Floats) -> Floats:
    """Return log-probabilities, one row an image."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probabilities: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return log_probabilities


def compute_normal_odds(log_probabilities: Floats, normal: int) -> Floats:
    """Return the log-odds of the normal class, which unlike probabilities do not saturate."""
    odds: Floats = log_probabilities[:, normal] - np.logaddexp.reduce(
        _mask_normal_class(log_probabilities, normal), axis=1
    )
    return odds


def compute_sigmoid(log_odds: Floats) -> Floats:
    """Return the probabilities of `log_odds`, without overflow."""
    probabilities: Floats = np.exp(-np.logaddexp(0, -log_odds))
    return probabilities


def apply_rescues(probabilities: Floats, normal: int, rescues: Sequence[Rescue]) -> Ints:
    """Return the argmax labels after `rescues`; of several that apply, the most probable."""
    argmax_labels = probabilities.argmax(axis=1)
    rescue_probabilities = np.zeros_like(probabilities)
    for rescue in rescues:
        fault = probabilities[:, rescue.label]
        applies = (probabilities[:, normal] < rescue.normal_below) & (fault > rescue.fault_above)
        rescue_probabilities[:, rescue.label] = fault * applies
    return np.where(
        (argmax_labels == normal) & rescue_probabilities.any(axis=1),
        rescue_probabilities.argmax(axis=1),
        argmax_labels,
    )


def _mask_normal_class(log_probabilities: Floats, normal: int) -> Floats:
    return np.where(np.arange(log_probabilities.shape[1]) == normal, -np.inf, log_probabilities)
