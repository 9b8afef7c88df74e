"""`compare`: two models on the frames that are new to both. Model files need no torch."""

import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Decisions, Flags, Predictions
from evolens.core.errors import EvolensError, UsageError
from evolens.core.targets import resolve_labels
from evolens.data.class_names import get_class_key, get_display_name
from evolens.data.frames import Frames
from evolens.data.metadata import compute_digest
from evolens.data.stored import StoredData
from evolens.evaluation.paired import (
    ChangedVerdict,
    Comparison,
    Difference,
    FrameVerdict,
    Outcome,
    compute_paired_difference,
)
from evolens.reporting.comparison_report import write_comparison
from evolens.reporting.report import score_frames
from evolens.workflows.model_request import ModelRequest

logger = logging.getLogger(__name__)

_ABSENT_LOG_ODDS = 1000.0  # against a class that a model lacks; its probability underflows to 0


@dataclass(frozen=True)
class _Evaluation:
    """One model's outputs for the common frames. `card` has the other model's classes too."""

    card: Card
    frames: Frames
    predictions: Predictions

    @cached_property
    def decisions(self) -> Decisions:
        return self.card.decide(self.predictions)

    @cached_property
    def is_correct(self) -> Flags:
        labels = resolve_labels(self.frames.targets, self.decisions)
        return np.asarray(labels == self.decisions.labels)

    def get_verdict(self, index: int) -> FrameVerdict:
        classes, decisions = self.card.classes, self.decisions
        label = int(decisions.labels[index])
        present = np.flatnonzero(decisions.present[index]) if self.card.task == "multilabel" else ()
        return FrameVerdict(
            label=classes[label],
            labels=tuple(classes[item] for item in dict.fromkeys([label, *map(int, present)])),
            passed=None if decisions.passed is None else bool(decisions.passed[index]),
            score=None if decisions.scores is None else float(decisions.scores[index]),
            unfamiliar=bool(decisions.unfamiliar[index]),
        )


def run_comparison(old_request: ModelRequest, new_request: ModelRequest) -> Comparison:
    """Score both models on the same frames, and write comparison.json and comparison.html."""
    root = new_request.root or StoredData(new_request.run).settings.root
    requests = replace(old_request, root=root), replace(new_request, root=root)
    output_directory = _choose_output_directory(*requests)
    models = [request.load_model() for request in requests]
    old_card, new_card = (model.card for model in models)
    _check_normal_classes(old_card, new_card)
    cards = _add_classes(old_card, new_card), _add_classes(new_card, old_card)
    all_frames = []
    for request, card in zip(requests, cards, strict=True):
        logger.info(f"Selecting the images that are new to {request.file}.")
        frames, origin = request.load_unseen_frames(card)
        all_frames.append(frames)
    old, new = (
        _Evaluation(card, frames, _pad_logits(model.predict_frames(frames.pixels), card))
        for model, card, frames in zip(models, cards, _intersect_frames(*all_frames), strict=True)
    )
    # An anomaly model names no fault, so only its pass or reject is comparable with a classifier's.
    has_same_labels = (old.card.task == "anomaly") == (new.card.task == "anomaly")
    comparison = Comparison(
        count=len(new.frames),
        old=score_frames(old.card, old.predictions, old.frames, origin),
        new=score_frames(new.card, new.predictions, new.frames, origin),
        differences=_compute_differences(old, new, has_same_labels),
        changed=_find_changed_verdicts(old, new, has_same_labels),
        report=output_directory / "comparison.html",
    )
    # The names disclose no location.
    model_names = [f"{item.run.directory.resolve().name}/{item.file.name}" for item in requests]
    write_comparison(comparison, model_names, old.frames.findings, new.frames)
    logger.info(f"The report is {comparison.report}")
    return comparison


def _choose_output_directory(old: ModelRequest, new: ModelRequest) -> Path:
    """Return --out, or a subdirectory of the new run that is specific to the arguments."""
    if directory := new.output_directory:
        return directory
    root = Path(new.root).expanduser().resolve() if new.root else ""
    digest = compute_digest(*map(os.fsencode, (old.file.resolve(), new.file.name, root)))
    return new.run.directory / f"compare-{digest[:6]}"


def _check_normal_classes(old: Card, new: Card) -> None:
    if old.normal and new.normal and get_class_key(old.normal) != get_class_key(new.normal):
        raise UsageError(
            f"the models must have the same normal class, got {old.normal!r} and {new.normal!r}: "
            "score each with `evolens test`"
        )


def _add_classes(card: Card, other: Card) -> Card:
    """Return `card` with the classes that only `other` has, so that their frames are scored."""
    if "anomaly" in (card.task, other.task):
        return card
    keys = set(map(get_class_key, card.classes))
    added = tuple(label for label in other.classes if get_class_key(label) not in keys)
    rule = replace(
        card.rule,
        bias=card.rule.bias and card.rule.bias + (0.0,) * len(added),
        present_above=card.rule.present_above and card.rule.present_above + (np.inf,) * len(added),
    )
    names = card.names + tuple(map(get_display_name, added))
    return replace(card, classes=card.classes + added, names=names, rule=rule)


def _pad_logits(predictions: Predictions, card: Card) -> Predictions:
    """Give each class that `_add_classes` added to `card` a probability of 0."""
    logits = predictions.logits
    floor = logits.min(axis=1, keepdims=True, initial=0) - _ABSENT_LOG_ODDS * card.rule.temperature
    padding = np.repeat(floor, len(card.classes) - logits.shape[1], axis=1)
    return Predictions(np.hstack([logits, padding]), predictions.embedding)


def _intersect_frames(old: Frames, new: Frames) -> tuple[Frames, Frames]:
    """Return the frames that both have, in one order, with the same groups and doubtful flags."""
    _, old_indices, new_indices = np.intersect1d(old.paths, new.paths, return_indices=True)
    if not len(new_indices):
        raise EvolensError(
            f"no image is new to both models ({len(old)} to the old one, {len(new)} to the new "
            "one): give --data.root with images that neither was trained or validated on"
        )
    old, new = old.take(old_indices), new.take(new_indices)
    flags = [frames.doubtful for frames in (old, new) if frames.doubtful is not None]
    doubtful = np.any(flags, axis=0) if flags else None
    return replace(old, groups=new.groups, doubtful=doubtful), replace(new, doubtful=doubtful)


def _compute_differences(
    old: _Evaluation, new: _Evaluation, has_same_labels: bool
) -> dict[str, Difference]:
    all_frames, events = np.ones(len(new.frames), dtype=bool), {}
    old_passed, new_passed = old.decisions.passed, new.decisions.passed
    if old_passed is not None and new_passed is not None:
        is_normal = new.frames.labels == new.card.normal_index
        events["escape_rate"] = old_passed, new_passed, ~is_normal
        events["overkill_rate"] = ~old_passed, ~new_passed, is_normal
    if has_same_labels:
        events["top1"] = old.is_correct, new.is_correct, all_frames
    events["unfamiliar_rate"] = old.decisions.unfamiliar, new.decisions.unfamiliar, all_frames
    return {
        key: compute_paired_difference(old_event[mask], new_event[mask], new.frames.groups[mask])
        for key, (old_event, new_event, mask) in events.items()
        if mask.any()
    }


def _find_changed_verdicts(
    old: _Evaluation, new: _Evaluation, has_same_labels: bool
) -> list[ChangedVerdict]:
    """Return the frames with another verdict: regressions, then improvements, then the rest."""
    labelled = old if new.card.task == "anomaly" else new
    changed = []
    for index, path in enumerate(new.frames.paths):
        old_verdict, new_verdict = old.get_verdict(index), new.get_verdict(index)
        old_keys, new_keys = (set(map(get_class_key, v.labels)) for v in (old_verdict, new_verdict))
        label = labelled.card.classes[labelled.frames.labels[index]]
        outcome: Outcome = "neutral"
        if {old_verdict.passed, new_verdict.passed} == {True, False}:
            is_normal = label == labelled.card.normal
            outcome = "improvement" if new_verdict.passed == is_normal else "regression"
        elif not has_same_labels or old_keys == new_keys:
            continue
        elif old.is_correct[index] != new.is_correct[index]:
            outcome = "improvement" if new.is_correct[index] else "regression"
        changed.append(ChangedVerdict(path, label, old_verdict, new_verdict, outcome))
    order = ("regression", "improvement", "neutral")
    return sorted(changed, key=lambda change: order.index(change.outcome))
