"""A checkpoint, with the interface that `Inspector` gives a model file."""

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evolens.core.card import CARD_KEY, Card
from evolens.core.decision import Predictions, Rule
from evolens.core.decoding import Pixels
from evolens.core.drift import fit_drift_reference
from evolens.core.errors import UsageError
from evolens.core.runs import Run
from evolens.data.folds import HeldOutPredictions, predict_validation
from evolens.data.frames import Frames
from evolens.data.stored import StoredData
from evolens.evaluation.calibration import RuleSettings
from evolens.evaluation.escape_budget import apply_budget
from evolens.evaluation.quality_gate import summarize_validation
from evolens.evaluation.rule_text import describe_rule
from evolens.training import checkpoints
from evolens.training.calibration import calibrate_module
from evolens.training.checkpoints import FIT_RECORD_KEY, VALIDATION_KEY
from evolens.training.devices import select_device
from evolens.training.inference import Predictor
from evolens.training.process import configure_process

logger = logging.getLogger(__name__)


class CheckpointModel:
    """A trained module, with its decision rule and its run's data.

    `validation` holds the rule's validation figures; None for a checkpoint that predates them.
    """

    def __init__(self, path: Path, data: StoredData, accelerator: str = "auto") -> None:
        configure_process()
        self.path, self.data = path, data
        checkpoint = checkpoints.read_checkpoint(path)
        self.module = checkpoints.restore_module(checkpoint, path).to(select_device(accelerator))
        self.predictor = Predictor(self.module.net)
        self.validation = checkpoints.get_validation_summary(checkpoint)
        if self.card.rule == Rule():  # only a finished run's best checkpoint has a rule
            splits = {split: data.load_frames(self.card, split) for split in ("train", "val")}
            # No stored predictions apply to it, so this raises if the run trained on "val".
            held_out = predict_validation(data, splits["val"], self.predict_frames, False)
            logger.info(
                f"{path} has no decision rule yet, so one is fitted on its run's validation."
            )
            stored = {key: data.config[key] for key in RuleSettings._fields if key in data.config}
            settings = RuleSettings(**stored)
            _, self.validation = calibrate_module(self.module, splits, settings, held_out)

    @property
    def card(self) -> Card:
        return self.module.card

    def predict_frames(self, pixels: Pixels) -> Predictions:
        """Return the network's outputs for frames that were preprocessed as the card specifies."""
        return self.predictor.predict_frames(pixels)

    def predict_held_out(self, val: Frames) -> HeldOutPredictions:
        """Return the predictions on `val`, or the out-of-fold ones if the run trained on it."""
        is_main_model = self.path == self.data.run.best
        return predict_validation(self.data, val, self.predict_frames, is_main_model)

    def set_budget(self, max_escape: float | None, max_overkill: float | None = None) -> None:
        """Store the pass threshold of another budget in the checkpoint; without one, remove it."""
        val = self.data.load_frames(self.card, "val")
        held_out = self.predict_held_out(val)
        rule = apply_budget(self.card, *held_out, max_escape, max_overkill)
        self._store_rule(rule, val, held_out)

    def set_threshold(self, threshold: float) -> None:
        """Store a rule that passes the frames whose score is below `threshold`, in (0, 1)."""
        if self.card.normal is None:
            raise UsageError(
                f"--threshold needs a model with a normal class, and {self.path} has none: "
                "train it with --data.normal"
            )
        pass_above = math.log1p(-threshold) - math.log(threshold)
        rule = replace(self.card.rule, max_escape=None, max_overkill=None, pass_above=pass_above)
        val = self.data.load_frames(self.card, "val")
        self._store_rule(rule, val, self.predict_held_out(val))

    def _store_rule(self, rule: Rule, val: Frames, held_out: HeldOutPredictions) -> None:
        """Write `rule` and its figures to the checkpoint, and its budget to the run's config."""
        self.module.card, run = _replace_rule(self.card, rule, held_out), Run(self.path.parent)
        predictions, targets, _ = held_out
        self.validation = summarize_validation(self.card, predictions, targets, val.pixels)
        budgets = {"max_escape": rule.max_escape, "max_overkill": rule.max_overkill}

        def update_budgets(settings: dict[str, Any]) -> dict[str, Any]:
            return settings | {
                key: rate for key, rate in budgets.items() if rate or key in settings
            }

        with run.acquire_lock():
            checkpoint = checkpoints.read_checkpoint(self.path)
            if record := checkpoint.get(FIT_RECORD_KEY):
                record["settings"] = update_budgets(record["settings"])
            checkpoint |= {CARD_KEY: self.card.to_json(), VALIDATION_KEY: asdict(self.validation)}
            checkpoints.write_checkpoint(checkpoint, self.path)
            if self.path == run.best and self.data.config:
                run.write_config(update_budgets(self.data.config))
        logger.info(describe_rule(self.card, *held_out))
        logger.info(f"Stored in {self.path}. Model files exported before keep their own rule.")
        if self.validation.failure:
            logger.warning(self.validation.failure)


def _replace_rule(card: Card, rule: Rule, held_out: HeldOutPredictions) -> Card:
    """Return `card` with `rule`, and with drift limits for the scores and labels that it gives."""
    card = replace(card, rule=rule)
    if card.drift is None:
        return card
    # Out-of-fold predictions come without their pixels, so the brightness limits are kept.
    decisions, is_one_class = card.decide(held_out.predictions), card.task == "anomaly"
    drift = fit_drift_reference(None, decisions, held_out.groups, is_one_class)
    return replace(card, drift=drift and replace(drift, brightness=card.drift.brightness))
