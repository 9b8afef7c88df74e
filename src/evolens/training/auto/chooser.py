"""Chooses a blend's recipe: plans the candidates, evaluates them in time, and selects."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evolens.data.folds import assign_folds, find_original_indices, pool_splits
from evolens.data.frames import Dataset
from evolens.data.settings import MAX_SIDE
from evolens.nets.base import get_input_shape
from evolens.nets.recipe import BackboneRecipe, HeadRecipe
from evolens.training.augment import MIN_NOISY_SIDE
from evolens.training.auto.invariance import Invariances, find_invariances
from evolens.training.auto.planning import (
    FEATURE_SHARE,
    LAST_DETECTOR_LEVEL,
    BackboneProfile,
    Planner,
    profile_backbone,
)
from evolens.training.auto.selection import Candidate, CrossValidation, collect_recipes
from evolens.training.auto.survey import survey_images
from evolens.training.blend import MAX_GOOD_IMAGE_COUNT, BlendClassifier
from evolens.training.datamodule import ImageData

logger = logging.getLogger(__name__)

_FOLD_COUNTS = {1500: 5, 5000: 3}  # by the maximum image count; more images need no folds
_SELECTION_SHARE = 0.7  # of the time, by which the last backbone's features must be computed
_NOISY_VIEW_SHARE = 0.15  # of the time, the most that a backbone's noisy view may take
_MIN_SECONDARY_AREA = 5000  # pixels; a further backbone with a smaller input is not worth its time
_MIN_HALVED_AREA = 100_000  # pixels; a larger input is also tried at half its size
_FINE_TUNING_LEVEL, _FINE_TUNING_AREA = 5, 6000  # the last stage; the least input, in pixels
_SHALLOW_LEVEL = 4  # in the same time, these stages read an input of over twice the area
_MIN_EPOCHS, _MAX_EPOCHS = 2, 30


class Choice(NamedTuple):
    """The result of `Chooser.choose`.

    Attributes:
        out_of_fold: The blend's out-of-fold logits; None without folds.
        max_seconds: The time limit of the epochs; None unless they fine-tune a backbone.
    """

    recipes: list[BackboneRecipe]
    invariances: Invariances
    fold_count: int
    epoch_count: int
    out_of_fold: Tensor | None
    max_seconds: float | None


@dataclass(frozen=True)
class Chooser:
    """Chooses the recipe for `module`, and sets the size of the frames in `data.settings`.

    Args:
        seconds: The time for the whole run, from `start_time` on the monotonic clock.
        fold_count: None chooses it by the number of images.
    """

    module: BlendClassifier
    data: ImageData
    device: torch.device
    seconds: float
    start_time: float
    max_latency_ms: float | None
    fold_count: int | None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time

    def choose(self, load: Callable[[int], Dataset]) -> Choice:
        """`load` loads and checks `data` for a run with the given number of folds."""
        survey = survey_images(self.data)
        count = survey.image_count
        fold_count = self.fold_count
        if fold_count is None:
            fold_count = next((k for limit, k in _FOLD_COUNTS.items() if count <= limit), 0)
            fold_count *= not (survey.is_anomaly and count > min(_FOLD_COUNTS))
        if survey.is_anomaly:
            count = min(count, MAX_GOOD_IMAGE_COUNT + count // 5)
        planner = Planner(survey.size, count, survey.is_anomaly, self.seconds, self.max_latency_ms)
        plans = self._plan_backbones(planner)
        if not survey.is_size_fixed:
            size = max((recipe.size for _, recipe in plans), key=math.prod)
            # Small images are enlarged in the network, which keeps the decoded frames small.
            size = survey.size if math.prod(size) > 1.5 * math.prod(survey.size) else size
            height, width = (min(side, MAX_SIDE) for side in size)
            letterbox = self.data.settings.letterbox or survey.has_varying_aspect
            self.data.settings = replace(
                self.data.settings, size=(height, width), letterbox=letterbox
            )

        validation = self._create_validation(load(fold_count), fold_count)
        invariances = find_invariances(validation.frames, validation.card)
        if not survey.is_anomaly:
            logger.info("\n".join(invariances.describe()))
        evaluation_start = time.monotonic()
        candidates = self._evaluate(planner, plans, validation, invariances, fold_count)
        if self.max_latency_ms:
            selected = validation.limit_latency(candidates, self.max_latency_ms)
        else:
            selected = validation.select(candidates)
        logger.info("\n".join(validation.describe(candidates, selected)))

        recipes, epoch_count, out_of_fold, max_seconds = collect_recipes(selected), 1, None, None
        if fold_count:
            out_of_fold = torch.stack([c.head.weight * c.logits for c in selected]).sum(dim=0)
        elif not (survey.is_anomaly or self.max_latency_ms) and count > max(_FOLD_COUNTS):
            # The run fits the heads again, and calibrates.
            seconds = (
                0.9 * self.seconds - self.elapsed - 0.3 * (time.monotonic() - evaluation_start)
            )
            if plan := self._plan_fine_tuning(planner, plans[0][0], validation, seconds):
                recipes.append(replace(plan[0], mirror=candidates[0].backbone.mirror))
                epoch_count, max_seconds = plan[1], seconds
        return Choice(recipes, invariances, fold_count, epoch_count, out_of_fold, max_seconds)

    def _plan_backbones(self, planner: Planner) -> list[tuple[BackboneProfile, BackboneRecipe]]:
        """Return the backbones and their input sizes, in the order of their evaluation."""
        plans: list[tuple[BackboneProfile, BackboneRecipe]] = []
        for profile in self._profile_backbones(planner):
            name, (area, cause) = profile.name, planner.choose_area(profile)
            if plans and area < _MIN_SECONDARY_AREA:
                logger.info(f"{name} is not tried: {cause} allows too small an input.")
                continue
            plans.append((profile, recipe := planner.create_recipe(profile, area)))
            tiles = f", in {math.prod(recipe.tiles)} tiles" * (math.prod(recipe.tiles) > 1)
            height, width = recipe.size
            logger.info(
                f"{name}, to stage {profile.levels[-1]}, gets {height} x {width} px{tiles}, "
                f"as set by {cause}."
            )
        profile, recipe = plans[0]
        if math.prod(recipe.size) >= _MIN_HALVED_AREA and not planner.is_anomaly:
            plans.append((profile, planner.create_recipe(profile, math.prod(recipe.size) / 4)))
        return plans

    def _profile_backbones(self, planner: Planner) -> Iterator[BackboneProfile]:
        """Yield each candidate, with fewer stages where that buys a larger input."""
        for name in self.module.candidates:
            arguments = name, planner, self.module.weight_files, self.device
            area, cause = planner.choose_area(profile := profile_backbone(*arguments))
            is_reduced = cause == "--minutes" and area < math.prod(planner.source_size)
            if is_reduced and profile.levels[-1] > LAST_DETECTOR_LEVEL:
                profile = profile_backbone(*arguments, last_level=LAST_DETECTOR_LEVEL)
            yield profile
            if cause == "--max_latency_ms" and not (profile.is_transformer or planner.is_anomaly):
                yield profile_backbone(*arguments, last_level=_SHALLOW_LEVEL)

    def _create_validation(self, dataset: Dataset, fold_count: int) -> CrossValidation:
        is_validated = fold_count or dataset.card.task != "anomaly"
        pooled = pool_splits(dataset) if is_validated else dataset  # pooling copies the frames
        train_count = len(dataset.splits["train"])
        frames = pooled.splits["train"]
        if fold_count:
            folds = assign_folds(frames, fold_count, self.data.settings.split_seed)
            held_out = find_original_indices(pooled)
        else:
            folds = np.where(np.arange(len(frames)) < train_count, -1, 0)
            held_out = np.arange(train_count, len(frames))
        files = self.module.weight_files
        return CrossValidation(dataset.card, frames, folds, held_out, files, self.device)

    def _evaluate(
        self,
        planner: Planner,
        plans: list[tuple[BackboneProfile, BackboneRecipe]],
        validation: CrossValidation,
        invariances: Invariances,
        fold_count: int,
    ) -> list[Candidate]:
        candidates: list[Candidate] = []
        card, fit_count = validation.card, max(1, fold_count) + 1
        is_exposure_noise = invariances.has_varying_exposure and not invariances.brightness_classes
        for index, (profile, planned) in enumerate(plans):
            recipe = self._shrink_to_time(planner, profile, planned) if index else planned
            if recipe is None:
                name = "{} at {} x {} px".format(planned.name, *planned.size)
                logger.info(f"No time is left for {name}: raise --minutes to try it.")
                continue
            is_main = index == 0 or profile is not plans[0][0]
            recipe = planner.add_heads(recipe, profile, card, invariances, fit_count, is_main)
            # Only the first backbone loses the exposure, in case it is informative after all.
            recipe = replace(recipe, standardize=is_exposure_noise and index == 0)
            if planner.is_anomaly and not fold_count:  # there is nothing to select or to predict
                candidates += [Candidate(recipe, head, torch.zeros(0)) for head in recipe.heads]
                continue
            seconds = planner.image_count * math.prod(recipe.size) * profile.seconds
            may_mirror = index == 0 and not (planner.is_anomaly or self.max_latency_ms)
            may_mirror &= seconds < FEATURE_SHARE * self.seconds / 2
            # A CNN's view costs a fifth of a transformer's.
            is_noisy = not (profile.is_transformer or planner.is_anomaly)
            is_noisy &= seconds < _NOISY_VIEW_SHARE * self.seconds
            is_noisy &= min(get_input_shape(card)[1:]) >= MIN_NOISY_SIDE
            candidates += validation.evaluate(replace(recipe, noisy_view=is_noisy), may_mirror)
        return candidates

    def _shrink_to_time(
        self, planner: Planner, profile: BackboneProfile, recipe: BackboneRecipe
    ) -> BackboneRecipe | None:
        """Return `recipe`, with a smaller input if time is short; None if too little is left."""
        seconds = _SELECTION_SHARE * self.seconds - self.elapsed
        area = seconds / (planner.image_count * profile.seconds)
        if area >= math.prod(recipe.size):
            return recipe
        return planner.create_recipe(profile, area) if area >= _MIN_SECONDARY_AREA else None

    def _plan_fine_tuning(
        self,
        planner: Planner,
        profile: BackboneProfile,
        validation: CrossValidation,
        seconds: float,
    ) -> tuple[BackboneRecipe, int] | None:
        """Return the least frozen recipe that gets enough epochs in `seconds`, and their number."""
        area = min(
            planner.choose_area(profile)[0], max(math.prod(planner.source_size), _FINE_TUNING_AREA)
        )
        image_count, levels = int((validation.folds < 0).sum()), [_FINE_TUNING_LEVEL]
        for frozen in (1, 3, 4):
            recipe = replace(
                planner.create_recipe(profile, area),
                levels=levels,
                heads=[HeadRecipe("mean", levels)],
                frozen=frozen,
            )
            epoch_count = int(seconds / (image_count * validation.time_training(recipe)))
            if epoch_count >= (_MIN_EPOCHS if frozen == 4 else 2 * _MIN_EPOCHS):
                epoch_count = min(epoch_count, _MAX_EPOCHS)
                logger.info(
                    f"With {image_count} training images, {recipe.name} is also fine-tuned after "
                    f"stage {frozen}, for {epoch_count} epochs. Validation then sets the weights."
                )
                return recipe, epoch_count
        logger.info("No time is left for fine-tuning: raise --minutes to try it.")
        return None
