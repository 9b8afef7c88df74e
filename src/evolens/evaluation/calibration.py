"""Fits the decision rule on validation. Bias and rescues must pass cross-validation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Flags, Floats, Ints, Predictions, Rule, apply_rescues, log_softmax
from evolens.core.errors import EvolensError
from evolens.core.targets import Targets, convert_to_matrix
from evolens.evaluation.escape_budget import apply_budget
from evolens.evaluation.multilabel import (
    MAX_LOG_TEMPERATURE,
    fit_multilabel_rule,
    fit_second_faults,
)
from evolens.evaluation.novelty import PerturbedEmbeddings, fit_novelty
from evolens.evaluation.rescue import fit_rescues, get_classic_rescues, score_rescues

RescueMode = Literal["auto", "classic", "off"]

FOLD_COUNT = 5
JACKKNIFE_BLOCK_COUNT = 20
MIN_GROUP_COUNT = 10  # for cross-validation


class RuleSettings(NamedTuple):
    """The user's choices for a decision rule. The field names are keys of config.yaml."""

    max_escape: float | None = None  # the budget for faulty frames that pass; or else
    max_overkill: float | None = None  # that for good frames that are rejected
    rescue: RescueMode = "auto"  # how the rescues of a multi-class model are chosen


def fit_rule(
    card: Card,
    train: Predictions,
    val: Predictions,
    val_targets: Targets,
    val_groups: Ints,
    settings: RuleSettings,
    perturbed: PerturbedEmbeddings | None = None,
) -> Rule:
    """Fit calibration, rescues, the novelty detector and, with a budget, the pass threshold.

    Args:
        card: Its task selects the kind of rule.
        train: Predictions on training images, for the novelty detector.
        val: Predictions on images that the network was not trained on.
        val_targets: `Frames.targets` of those images.
        val_groups: Equal for frames of one part.
        perturbed: Embeddings of images of `train` under harmless changes, which stay familiar.
    """
    outputs = (train.logits, train.embedding, val.logits, val.embedding)
    if not all(np.isfinite(output).all() for output in outputs):
        raise EvolensError(
            "the network's outputs are not finite, so training diverged: lower --model.lr"
        )
    rule = fit_confidence(card, val.logits, val_targets, val_groups, settings.rescue)
    novelty = fit_novelty(train.embedding, val.embedding, perturbed)
    fitted = replace(card, rule=replace(rule, novelty=novelty))
    budgets = settings.max_escape, settings.max_overkill
    return apply_budget(fitted, val, val_targets, val_groups, *budgets)


def fit_confidence(
    card: Card, logits: Floats, targets: Targets, groups: Ints, rescue: RescueMode = "auto"
) -> Rule:
    """Fit the parts of the rule that need only logits: scaling, rescues and label thresholds."""
    if card.task == "anomaly":  # `apply_budget` derives its scaling from the threshold
        return Rule()
    if card.task == "multilabel" and len(targets):
        label_matrix = convert_to_matrix(targets, len(card.classes))
        return fit_multilabel_rule(logits, label_matrix, groups, card.normal_index)
    rule = _fit_multiclass_rule(card, logits, targets, groups, rescue)
    if card.normal_index is None or rescue == "classic":
        return rule
    return fit_second_faults(rule, logits, targets, card.normal_index)


def _fit_multiclass_rule(
    card: Card, logits: Floats, labels: Ints, groups: Ints, rescue: RescueMode
) -> Rule:
    if rescue == "classic":  # the published limits are on the network's own confidences
        return Rule(rescues=get_classic_rescues(card))
    if not len(labels):
        return Rule()
    class_count, normal_index = len(card.classes), card.normal_index

    def fit_scaling(mask: Flags, use_bias: bool) -> Rule:
        return _fit_scaling(logits[mask], labels[mask], groups[mask], use_bias)

    def cross_validate_scaling(use_bias: bool) -> Floats:
        return _predict_out_of_fold(
            groups, lambda mask: fit_scaling(mask, use_bias).calibrate(logits[~mask])
        )

    def compute_gain(baseline: Ints, candidate: Ints, mask: Flags) -> float:
        old_score, new_score = (
            score_rescues(labels[mask], predicted[mask], class_count)
            for predicted in (baseline, candidate)
        )
        return new_score - old_score

    all_frames = np.ones(len(labels), dtype=bool)
    rule = fit_scaling(all_frames, use_bias=False)
    if len(np.unique(groups)) < MIN_GROUP_COUNT:
        return rule

    unbiased, biased = cross_validate_scaling(False), cross_validate_scaling(True)
    log_loss_gains = (biased - unbiased)[np.arange(len(labels)), labels]
    accuracy_gain = compute_gain(unbiased.argmax(axis=1), biased.argmax(axis=1), all_frames)
    if accuracy_gain >= 0 and _is_gain_significant(
        lambda mask: float(log_loss_gains[mask].mean()), groups
    ):
        rule = fit_scaling(all_frames, use_bias=True)
    if rescue == "off" or normal_index is None:
        return rule

    probabilities = np.exp(rule.calibrate(logits))

    def predict_with_rescues(mask: Flags) -> Ints:
        rescues = fit_rescues(probabilities[mask], labels[mask], groups[mask], normal_index)
        return apply_rescues(probabilities[~mask], normal_index, rescues)

    baseline = probabilities.argmax(axis=1)
    rescued = _predict_out_of_fold(groups, predict_with_rescues)
    if _is_gain_significant(lambda mask: compute_gain(baseline, rescued, mask), groups):
        return replace(rule, rescues=fit_rescues(probabilities, labels, groups, normal_index))
    return rule


def _fit_scaling(logits: Floats, labels: Ints, groups: Ints, use_bias: bool) -> Rule:
    """Minimize the log loss under unit normal priors on the log-temperature and on each bias."""
    from scipy.optimize import minimize  # slow to import

    frame_count, class_count = logits.shape
    group_count = len(np.unique(groups))
    # Platt's targets: n correct predictions support a confidence of (n + 1) / (n + 2). Label
    # smoothing adds the part of that error rate which the observed errors do not supply.
    smoothing = max(0.0, 1 / (group_count + 2) - (logits.argmax(axis=1) != labels).mean())
    targets = np.full((frame_count, class_count), smoothing / max(class_count - 1, 1))
    targets[np.arange(frame_count), labels] = 1 - smoothing

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        scaled = logits.astype(np.float64) * np.exp(-parameters[0])
        log_probabilities = log_softmax(scaled + (parameters[1:] if use_bias else 0))
        residuals = (np.exp(log_probabilities) - targets) / frame_count
        gradient = np.r_[-(residuals * scaled).sum(), residuals.sum(axis=0)][: len(parameters)]
        prior = parameters @ parameters / (2 * group_count)
        loss = prior - (targets * log_probabilities).sum() / frame_count
        return float(loss), gradient + parameters / group_count

    initial = np.zeros(1 + class_count * use_bias)
    bounds = [(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)] + [(None, None)] * (len(initial) - 1)
    optimum = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Rule(temperature=float(np.exp(optimum[0])), bias=tuple(optimum[1:].tolist()))


def _predict_out_of_fold[Outputs: (Floats, Ints)](
    groups: Ints, fit_predict: Callable[[Flags], Outputs]
) -> Outputs:
    """Cross-validate by group. `fit_predict` fits on the masked frames and predicts the others."""
    folds = np.unique(groups, return_inverse=True)[1] % FOLD_COUNT
    outputs = np.concatenate([fit_predict(folds != fold) for fold in range(FOLD_COUNT)])
    return outputs[np.argsort(np.argsort(folds, kind="stable"))]


def _is_gain_significant(compute_gain: Callable[[Flags], float], groups: Ints) -> bool:
    """Return whether the gain exceeds its standard error, by a jackknife over groups."""
    blocks = np.unique(groups, return_inverse=True)[1] % JACKKNIFE_BLOCK_COUNT
    gains = np.array([compute_gain(blocks != block) for block in np.unique(blocks)])
    return bool(gains.mean() > gains.std() * np.sqrt(len(gains) - 1))
