"""The LightningModule of `auto.yaml`: a blend of heads on one or more backbones."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from evolens.core.card import Card
from evolens.core.console import track_progress
from evolens.core.decision import Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import UsageError, require
from evolens.data.frames import Frames
from evolens.data.perturbations import PERTURBATIONS
from evolens.nets.base import Outputs, get_input_shape
from evolens.nets.blend import BlendNet, Branch, Extractor, FeatureFunction
from evolens.nets.recipe import MIRROR_AXES, NEIGHBOR_HEADS, BackboneRecipe, parse_recipes
from evolens.training.augment import vary_sensor_noise
from evolens.training.batches import Batch
from evolens.training.feature_store import FeatureStore
from evolens.training.features import create_view
from evolens.training.head_fitting import FeatureSet, fit_head
from evolens.training.inference import collect_predictions
from evolens.training.module import Classifier
from evolens.training.stacking import fit_weights

DINOV2_SMALL = "vit_small_patch14_reg4_dinov2.lvd142m"
MAX_GOOD_IMAGE_COUNT = 3000  # from which an anomaly model samples its patches
_CHUNK_SIZE = 32  # images


class BlendClassifier(Classifier):
    """Blends heads on pretrained backbones. From good images only, it is an anomaly model.

    The heads on frozen backbones are fitted when training starts. The epochs train a fine-tuned
    backbone, if there is one; the blend's weights are then fitted at each validation.

    Args:
        backbones: The recipe; see docs/auto.md. By default `fit` chooses it from the data.
        candidates: The backbones to choose from: b0 to b7, or timm models. The first is preferred.
        weights: Local files of pretrained weights, by backbone, which replace the downloads.
        harmless: The changes that alter no label. By default the augmentation policy implies them.
    """

    tasks = ("multiclass", "multilabel", "anomaly")
    net: BlendNet

    def __init__(
        self,
        backbones: list[dict[str, Any]] | None = None,
        candidates: list[str] = ["b3", DINOV2_SMALL],  # noqa: B006
        weights: dict[str, str] | None = None,
        harmless: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(bool(candidates), "model.candidates", "at least one backbone", candidates)
        self.candidates, self.weight_files = candidates, weights or {}
        self.set_recipe(backbones, harmless)
        self._extractors: list[FeatureFunction | None] | None = None  # cached, during a fit
        self._validation_logits: list[Tensor] = []

    def set_recipe(
        self, backbones: list[dict[str, Any]] | None, harmless: list[str] | None
    ) -> None:
        """Replace these two arguments, before the network is built."""
        is_known = set(harmless or ()) <= set(PERTURBATIONS)
        require(is_known, "model.harmless", f"among {', '.join(PERTURBATIONS)}", harmless)
        self.recipes = [] if backbones is None else parse_recipes(backbones)
        self.harmless = harmless
        self.is_fine_tuned = any(recipe.is_fine_tuned for recipe in self.recipes)
        self.hparams.update(backbones=backbones, harmless=harmless)

    def network(self, card: Card, fresh: bool) -> nn.Module:
        if not self.recipes:
            raise UsageError(
                "this BlendClassifier has no `backbones`: give them, or train it with "
                '`evolens.fit("auto.yaml", ...)`, which chooses them'
            )
        types = {head.type for recipe in self.recipes for head in recipe.heads}
        if card.task == "anomaly" and types - {*NEIGHBOR_HEADS}:
            raise UsageError(
                f"good images alone cannot train a {min(types - {*NEIGHBOR_HEADS})} head"
            )
        if card.normal is None and types & {*NEIGHBOR_HEADS}:
            raise UsageError("a cosine or euclidean head needs a normal class: set --data.normal")
        channels, class_count = card.preprocessing.channels, len(card.classes)
        return BlendNet(
            [
                Branch(recipe, Extractor(recipe, channels, fresh, self.weight_files), class_count)
                for recipe in self.recipes
            ]
        )

    def build(self, card: Card, fresh: bool = True) -> None:
        changes = tuple(self.harmless or card.harmless_changes)
        super().build(replace(card, harmless_changes=changes), fresh)

    def on_fit_start(self) -> None:
        world_size = self.trainer.world_size
        require(world_size == 1, "trainer.devices", "1 for a blend", world_size)
        train = self.trainer.datamodule.load().splits["train"]  # type: ignore[attr-defined]
        if self.card.task == "anomaly":
            train = sample_good_images(train)
        for branch in self.net.get_branches():
            if not branch.recipe.is_fine_tuned:
                store = FeatureStore(branch.extractor, get_input_shape(self.card), len(train))
                views = [extract_features(store, train.pixels)]
                views += extract_further_views(store, train.pixels, branch.recipe)
                fit_branch(branch, views, train, torch.arange(len(train)), self.card)
        self.net.to(self.device)
        self._extractors = self._create_extractors(len(train) // 4)

    def teardown(self, stage: str) -> None:
        self._extractors = None

    def compute_logits(self, batch: Batch) -> Tensor:
        if self.training and self.is_fine_tuned:
            branches = (b for b in self.net.get_branches() if b.recipe.is_fine_tuned)
            logits = [x for branch in branches for x, _ in branch(batch.images)[0]]
            return torch.stack(logits).mean(dim=0)
        with torch.autocast(self.device.type, enabled=False):
            outputs, _ = self.net.run_heads(batch.images, self._extractors)
            by_head = torch.stack([x for x, _ in outputs])
            if self.is_fine_tuned and self.trainer.state.fn == "fit":
                self._validation_logits.append(by_head.cpu())
            return by_head.movedim(0, 2) @ self.net.weights

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        loss = super().training_step(batch, batch_idx)
        return loss if self.is_fine_tuned else None

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.trainer.should_stop:  # by `max_time`; the weights need a last validation
            self.trainer.check_val_every_n_epoch = 1

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.is_fine_tuned:
            super().on_before_optimizer_step(optimizer)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return super().configure_optimizers() if self.is_fine_tuned else None

    def on_validation_epoch_end(self) -> None:
        if batches := self._validation_logits:
            val = self.trainer.datamodule.load().splits["val"]  # type: ignore[attr-defined]
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                logits = torch.cat(batches, dim=1).clone()
                targets = torch.tensor(val.targets[: logits.shape[1]])
                group_count = len(np.unique(val.groups[: len(targets)]))
                self.net.weights.copy_(fit_weights(logits, targets, self.card, group_count)[0])
            batches.clear()

    def predict_frames(self, pixels: Pixels, needs_logits: bool = True) -> Predictions:
        branch, extractors = self.net.eval().get_branches()[0], self._create_extractors(len(pixels))

        def compute_embedding(images: Tensor) -> Outputs:
            embedding = branch.compute_embedding((extractors[0] or branch.extractor)(images))
            return Outputs(images.new_zeros(len(images), len(self.card.classes)), embedding)

        forward = partial(self.net, extractors=extractors) if needs_logits else compute_embedding
        return collect_predictions(forward, pixels, self.device)

    def _create_extractors(self, image_count: int) -> list[FeatureFunction | None]:
        shape = get_input_shape(self.card)
        return [
            None
            if branch.recipe.is_fine_tuned
            else FeatureStore(branch.extractor, shape, image_count).run_cached
            for branch in self.net.get_branches()
        ]


def sample_good_images(frames: Frames) -> Frames:
    """Return at most `MAX_GOOD_IMAGE_COUNT` of `frames`, evenly spaced."""
    if len(frames) <= MAX_GOOD_IMAGE_COUNT:
        return frames
    return frames.take(np.linspace(0, len(frames) - 1, MAX_GOOD_IMAGE_COUNT).astype(int))


def extract_further_views(
    store: FeatureStore, pixels: Pixels, recipe: BackboneRecipe
) -> list[list[Tensor]]:
    """Return the features of the reflected view and of the noisy view, if `recipe` has them."""
    views = [extract_features(store, pixels, recipe.mirror)] if recipe.mirror else []
    return views + ([extract_features(store, pixels, is_noisy=True)] if recipe.noisy_view else [])


def extract_features(
    store: FeatureStore, pixels: Pixels, mirror: str | None = None, is_noisy: bool = False
) -> list[Tensor]:
    """Return each level's half-precision NCHW maps for `pixels`, reflected by `mirror`."""
    axes = tuple(axis - 1 for axis in MIRROR_AXES[mirror]) if mirror else ()
    levels: list[Tensor] = []
    for start in track_progress(range(0, len(pixels), _CHUNK_SIZE), "Computing features"):
        frames = np.flip(pixels[start : start + _CHUNK_SIZE], axes)
        if is_noisy:
            frames = np.stack([create_view(frame, vary_sensor_noise, 1) for frame in frames])
        chunk = store.get_or_compute(frames)
        levels = levels or [
            x.new_empty(len(pixels), *x.shape[2:], x.shape[1]).movedim(-1, 1) for x in chunk
        ]
        for level, x in zip(levels, chunk, strict=True):
            level[start : start + _CHUNK_SIZE] = x
    return levels


def fit_branch(
    branch: Branch, views: list[list[Tensor]], frames: Frames, indices: Tensor, card: Card
) -> None:
    """Fit the heads of a frozen `branch`, on the CPU, to the rows `indices` of `views`."""
    for recipe, head in zip(branch.recipe.heads, branch.heads.cpu(), strict=True):
        features = FeatureSet(branch.select_features(recipe, views), frames, indices)
        fit_head(head, recipe, features, card)
