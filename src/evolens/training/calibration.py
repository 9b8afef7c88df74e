"""The end of every training: fit the decision rule on held-out images, and store it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evolens.core.drift import fit_drift_reference
from evolens.data.folds import HeldOutPredictions
from evolens.data.frames import Dataset, Frames
from evolens.data.perturbations import embed_perturbed_copies
from evolens.evaluation.calibration import RuleSettings, fit_rule
from evolens.evaluation.quality_gate import ValidationSummary, summarize_validation
from evolens.evaluation.rule_text import describe_rule
from evolens.training import checkpoints
from evolens.training.module import Classifier
from evolens.training.run_config import RunConfig

NOVELTY_SAMPLE_COUNT = 3000  # training images on which the out-of-distribution detector is fitted


class CalibrationResult(NamedTuple):
    """The fitted rule as text, and its figures on the validation split."""

    description: str
    validation: ValidationSummary


def calibrate_module(
    module: Classifier,
    splits: Mapping[str, Frames],
    settings: RuleSettings,
    out_of_fold: HeldOutPredictions | None,
) -> CalibrationResult:
    """Fit a decision rule on the "train" and "val" `splits`, and set it on `module.card`.

    `out_of_fold` replaces the module's own predictions on "val".
    """
    train, val = splits["train"], splits["val"]
    sample = np.sort(np.random.default_rng(0).permutation(len(train))[:NOVELTY_SAMPLE_COUNT])
    train_predictions = module.predict_frames(train.take(sample).pixels, needs_logits=False)
    perturbed = embed_perturbed_copies(
        module.card, train, sample, lambda pixels: module.predict_frames(pixels, False).embedding
    )
    held_out = out_of_fold or (module.predict_frames(val.pixels), val.targets, val.groups)
    rule = fit_rule(module.card, train_predictions, *held_out, settings, perturbed)
    card, predictions = replace(module.card, rule=rule), held_out[0]
    is_one_class = card.task == "anomaly"
    drift = fit_drift_reference(val.pixels, card.decide(predictions), val.groups, is_one_class)
    module.card = replace(card, drift=drift)
    return CalibrationResult(
        describe_rule(card, *held_out),
        summarize_validation(card, predictions, val.targets, val.pixels),
    )


def calibrate_and_save(
    module: Classifier,
    dataset: Dataset,
    path: Path,
    config: RunConfig,
    out_of_fold: HeldOutPredictions | None,
    extra_entries: dict[str, Any] | None = None,
) -> CalibrationResult:
    """Calibrate `module`, and write it to `path` with its validation summary."""
    settings = RuleSettings(config.max_escape, config.max_overkill, config.rescue)
    result = calibrate_module(module, dataset.splits, settings, out_of_fold)
    summary_entry = {checkpoints.VALIDATION_KEY: asdict(result.validation)}
    checkpoints.save_module(module, path, (extra_entries or {}) | summary_entry)
    return result
