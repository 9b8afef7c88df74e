"""Cross-validates candidate heads on cached features, and blends them."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evolens.core.card import Card
from evolens.core.decision import Ints
from evolens.core.errors import EvolensError
from evolens.data.frames import Frames
from evolens.nets.base import convert_to_input, get_input_shape
from evolens.nets.blend import BlendNet, Branch, Extractor
from evolens.nets.latency import measure_latency_ms
from evolens.nets.recipe import MIRROR_AXES, NEIGHBOR_HEADS, BackboneRecipe, HeadRecipe
from evolens.training.blend import extract_features, extract_further_views, fit_branch
from evolens.training.feature_store import FeatureStore
from evolens.training.head_fitting import BATCH_SIZE, FeatureSet
from evolens.training.losses import compute_loss
from evolens.training.stacking import fit_weights

logger = logging.getLogger(__name__)

_MIN_SHARE = 0.04  # a head with less of the blend is dropped
_STEP_OVERHEAD = 1.2  # of augmentation, the optimizer and the Trainer
_MIRROR_TEST_COUNT = 120  # held-out images
_MIRROR_LOSS_FACTOR, _MIRROR_LOSS_MARGIN = 1.3, 0.02  # the most that a harmless reflection costs


class Candidate(NamedTuple):
    """A head, with its logits for the held-out images."""

    backbone: BackboneRecipe
    head: HeadRecipe
    logits: Tensor


@dataclass(frozen=True)
class CrossValidation:
    """Evaluates recipes on `frames`.

    Args:
        folds: Each frame's fold. Those of fold -1 are only trained on.
        held_out: The frames that are scored: all others, except oversampled copies.
    """

    card: Card
    frames: Frames
    folds: Ints
    held_out: Ints
    weight_files: Mapping[str, str]
    device: torch.device

    @property
    def targets(self) -> Tensor:
        return torch.tensor(self.frames.targets[self.held_out])

    def create_branch(self, recipe: BackboneRecipe) -> Branch:
        extractor = Extractor(recipe, self.card.preprocessing.channels, True, self.weight_files)
        return Branch(recipe, extractor, len(self.card.classes))

    def evaluate(self, recipe: BackboneRecipe, may_mirror: bool = False) -> list[Candidate]:
        """Fit the heads of `recipe` on each fold; with `may_mirror`, on a reflected view too."""
        branch, pixels = self.create_branch(recipe), self.frames.pixels
        branch.extractor.to(self.device)
        store = FeatureStore(branch.extractor, get_input_shape(self.card), len(pixels))
        views = [extract_features(store, pixels)]
        if may_mirror and (mirror := self._find_harmless_mirror(branch, store, views)):
            branch.recipe = recipe = replace(recipe, mirror=mirror)
        views += extract_further_views(store, pixels, recipe)
        logits = torch.zeros(len(recipe.heads), len(pixels), len(self.card.classes))
        for fold in np.unique(self.folds[self.held_out]):
            train, rows = self._split_fold(fold)
            fit_branch(branch, views, self.frames, train, self.card)
            logits[:, rows] = self._predict(branch, views[: 1 + bool(recipe.mirror)], rows)
        pairs = zip(recipe.heads, logits[:, self.held_out], strict=True)
        return [Candidate(recipe, *pair) for pair in pairs]

    def _split_fold(self, fold: int) -> tuple[Tensor, Tensor]:
        held_out = self.held_out[self.folds[self.held_out] == fold]
        return torch.tensor(np.flatnonzero(self.folds != fold)), torch.tensor(held_out)

    @torch.no_grad()
    def _predict(self, branch: Branch, views: list[list[Tensor]], rows: Tensor) -> Tensor:
        """Return each head's logits for `rows`."""
        data, batches = FeatureSet(views, self.frames, rows), []
        for chunk in data.iterate_chunks():
            features = [data.load(chunk, view) for view in range(len(views))]
            pairs = zip(branch.recipe.heads, branch.heads, strict=True)
            batches.append(torch.stack([branch.run_head(*pair, features)[0] for pair in pairs]))
        return torch.cat(batches, dim=1)

    def _find_harmless_mirror(
        self, branch: Branch, store: FeatureStore, views: list[list[Tensor]]
    ) -> str | None:
        """Return a reflection under which a linear head still recognizes held-out images."""
        recipe = replace(branch.recipe, heads=branch.recipe.heads[:1])
        probe = Branch(recipe, branch.extractor, len(self.card.classes))
        train, rows = self._split_fold(self.folds[self.held_out[0]])
        rows = rows[:: -(-len(rows) // _MIRROR_TEST_COUNT)]
        fit_branch(probe, views, self.frames, train, self.card)
        targets = torch.tensor(self.frames.targets)[rows]
        loss = compute_loss(self._predict(probe, views, rows)[0], self.card, targets)
        for mirror in MIRROR_AXES:
            reflected = [extract_features(store, self.frames.pixels[rows.numpy()], mirror)]
            logits = self._predict(probe, reflected, torch.arange(len(rows)))[0]
            max_loss = _MIRROR_LOSS_FACTOR * loss + _MIRROR_LOSS_MARGIN
            if compute_loss(logits, self.card, targets) <= max_loss:
                axes = "both axes" if mirror == "both" else f"the {mirror} direction"
                logger.info(f"Direction is no class: images reflected in {axes} are recognized.")
                return mirror
        logger.info("Direction matters: reflected images are not recognized, so none are used.")
        return None

    def time_training(self, recipe: BackboneRecipe) -> float:
        """Return the seconds that fine-tuning `recipe` takes for each image."""
        branch = self.create_branch(recipe).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = convert_to_input(torch.tensor(self.frames.pixels[:BATCH_SIZE], device=self.device))
        durations = []
        for _ in range(3):
            start = time.perf_counter()
            branch(images)[0][0][0].sum().backward()
            torch.get_device_module(self.device).synchronize()
            durations.append(time.perf_counter() - start)
        return _STEP_OVERHEAD * min(durations) / len(images)

    def fit_blend(self, candidates: Sequence[Candidate]) -> tuple[Tensor, Tensor, float]:
        """Return the result of `fit_weights` for `candidates`."""
        logits = torch.stack([candidate.logits for candidate in candidates])
        group_count = len(np.unique(self.frames.groups[self.held_out]))
        return fit_weights(logits, self.targets, self.card, group_count)

    def select(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates that contribute to the blend, with their weights."""
        if self.card.task == "anomaly":  # nothing can be validated
            return list(candidates)
        weights, shares, _ = self.fit_blend(candidates)
        shares = shares * (weights > 0)
        is_kept = (shares >= _MIN_SHARE * shares.sum()) | (shares == shares.max())
        kept = [candidate for candidate, flag in zip(candidates, is_kept, strict=True) if flag]
        weights = self.fit_blend(kept)[0].clamp(min=0.001)
        return [
            candidate._replace(head=replace(candidate.head, weight=round(float(weight), 3)))
            for candidate, weight in zip(kept, weights, strict=True)
        ]

    def limit_latency(self, candidates: Sequence[Candidate], limit_ms: float) -> list[Candidate]:
        """Select among `candidates`, dropping the least useful until the latency is met."""
        remaining, min_latency_ms = list(candidates), math.inf
        while remaining:
            selected = self.select(remaining)
            net = BlendNet(list(map(self.create_branch, collect_recipes(selected))))
            latency_ms = measure_latency_ms(net, get_input_shape(self.card))
            if latency_ms <= limit_ms:
                logger.info(f"The latency is {latency_ms:.1f} ms on one thread.")
                return selected
            min_latency_ms = min(min_latency_ms, latency_ms)
            if len(selected) > 1:
                remaining = self._drop_least_useful(selected)
            else:  # the backbone itself is too slow
                candidates = [c for c in candidates if c.backbone is not selected[0].backbone]
                remaining = candidates
        raise EvolensError(
            f"the fastest model takes {min_latency_ms:.1f} ms, above --max_latency_ms "
            f"{limit_ms:g}: raise it, pass --model.candidates [b0], or use `evolens search`"
        )

    def _drop_least_useful(self, selected: Sequence[Candidate]) -> list[Candidate]:
        """Return `selected` without one of its backbones; if it has only one, without one head."""
        backbone_ids = dict.fromkeys(id(candidate.backbone) for candidate in selected)
        if len(backbone_ids) > 1:
            options = [[c for c in selected if id(c.backbone) != key] for key in backbone_ids]
        else:
            options = [[c for c in selected if c is not dropped] for dropped in selected]
        if self.card.task == "anomaly":  # nothing can be validated
            return options[-1]
        return min(options, key=lambda kept: self.fit_blend(kept)[2])

    def describe(self, candidates: Sequence[Candidate], selected: Sequence[Candidate]) -> list[str]:
        """Return a table of each candidate's held-out loss and its weight, as lines."""
        weights = {id(candidate.logits): candidate.head.weight for candidate in selected}
        lines = [f"{'Backbone':<14}{'Input':<12}{'Head':<15}{'Log loss':>9}{'Weight':>8}"]
        for candidate in candidates:
            backbone, head, logits = candidate
            name = f"{head.type} {head.penalty:g}" if head.type == "linear" else head.type
            name += f" {head.levels[0]}" * (head.type in NEIGHBOR_HEADS)
            loss = "" if self.card.task == "anomaly" else f"{self.fit_blend([candidate])[2]:.3f}"
            size, weight = "{} x {}".format(*backbone.size), weights.get(id(logits), 0)
            lines.append(f"{backbone.name:<14.13}{size:<12}{name:<15}{loss:>9}{weight:>8.2f}")
        if self.card.task != "anomaly":
            lines.append(f"{'The blend':<41}{self.fit_blend(selected)[2]:>9.3f}")
        return lines


def collect_recipes(candidates: Sequence[Candidate]) -> list[BackboneRecipe]:
    """Return one recipe for each backbone among `candidates`, with only their heads."""
    backbones = {id(candidate.backbone): candidate.backbone for candidate in candidates}
    return [
        replace(backbone, heads=[c.head for c in candidates if c.backbone is backbone])
        for backbone in backbones.values()
    ]
