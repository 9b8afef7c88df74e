"""The LightningModule for a backbone with a head: EfficientNet, or any timm model."""

from copy import copy
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from evolens.core.card import Card
from evolens.core.console import track_progress
from evolens.core.decision import Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import require
from evolens.nets.backbones.base import STAGE_COUNT
from evolens.nets.backbones.efficientnet import Variant, copy_for_inference
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import IMAGENET_MEAN, IMAGENET_STD, create_normalizer, get_input_shape
from evolens.nets.classifier import BackboneNet
from evolens.nets.head import PeakHead, PlainHead
from evolens.nets.probes import PeakMomentHead
from evolens.training.augment import vary_sensor_noise
from evolens.training.batches import Batch
from evolens.training.datamodule import ImageData
from evolens.training.feature_store import FeatureStore
from evolens.training.features import FeatureCache, create_view
from evolens.training.head_fitting import fit_moment_head
from evolens.training.inference import collect_predictions, iterate_input_batches, predict
from evolens.training.losses import flag_normal
from evolens.training.module import Classifier

_WHITENING_PIXELS = 12_000_000  # of training images, from which the head's whitening is estimated
_MOMENT_PENALTY = 0.002
_MIN_SIDE = 32  # pixels


class EfficientNetClassifier(Classifier):
    """Fine-tunes EfficientNet or a timm model, or trains it from scratch.

    Args:
        variant: The EfficientNet, from b0 to b7.
        pretrained: Start from pretrained weights.
        weights: A local file of those weights, which replaces the download.
        levels: The stages, from 1 to 7, that the head reads. Those after the last are dropped.
        frozen: The number of leading stages that are not trained.
        reuse: On a CPU, how often an augmented view's frozen features are used.
        head: peaks max-pools detectors on each level; blend adds a logistic regression on the
            channels' means and deviations, if all stages are frozen; plain averages stage 7.
        width: The number of detectors per level in the peaks head.
        noise: The standard deviation of the noise added to the peaks in training.
        overlay: The fraction of training images whose peaks are merged with a normal image's. It
            suits local faults, not those of the whole frame.
        fade: The largest fraction by which a fault's peaks are interpolated towards a normal
            image's in training.
        dropout: The fraction of the pooled features dropped in training.
        normalise: The input's mean and standard deviation as fractions of white; null uses each
            image's own. With the default, a timm model gets its pretraining's normalization.
        mirror: Average the logits of an image and its three reflections, at four times the cost.
        backbone: The name of a timm CNN or vision transformer, which replaces the EfficientNet.
    """

    net: BackboneNet

    def __init__(
        self,
        variant: Variant = "b3",
        pretrained: bool = True,
        weights: str | None = None,
        levels: list[int] = [3, 5, 7],  # noqa: B006
        frozen: int = 0,
        reuse: int = 1,
        head: Literal["peaks", "blend", "plain"] = "peaks",
        width: int = 64,
        noise: float = 0.0,
        overlay: float = 0.0,
        fade: float = 0.0,
        dropout: float = 0.3,
        normalise: list[float] | None = [IMAGENET_MEAN, IMAGENET_STD],  # noqa: B006
        mirror: bool = False,
        backbone: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        levels = sorted(set(levels))
        are_levels_valid = bool(levels) and levels[0] > 0 and levels[-1] <= STAGE_COUNT
        require(are_levels_valid, "model.levels", "1 to 7", levels)
        levels = sorted({*levels, STAGE_COUNT}) if head == "plain" else levels
        require(0 <= frozen <= STAGE_COUNT, "model.frozen", "0 to 7", frozen)
        require(pretrained or not frozen, "model.frozen", "0 without pretrained weights", frozen)
        require(pretrained or not weights, "model.pretrained", "true with --model.weights", "false")
        require(reuse >= 1, "model.reuse", ">= 1", reuse)
        require(width >= 1, "model.width", ">= 1", width)
        require(0 <= dropout < 1, "model.dropout", ">= 0 and < 1", dropout)
        require(noise >= 0, "model.noise", ">= 0", noise)
        require(0 <= overlay <= 1, "model.overlay", ">= 0 and <= 1", overlay)
        require(0 <= fade < 1, "model.fade", ">= 0 and < 1", fade)
        is_normalise_valid = normalise is None or (len(normalise) == 2 and normalise[1] > 0)
        require(is_normalise_valid, "model.normalise", "[mean, deviation > 0] or null", normalise)
        self.variant, self.backbone = variant, backbone
        self.pretrained, self.weights, self.normalise = pretrained, weights, normalise
        self.levels, self.frozen_count, self.reuse, self.mirror = levels, frozen, reuse, mirror
        self.head_type, self.width, self.dropout = head, width, dropout
        self.peak_regularization = {"noise": noise, "overlay": overlay, "fade": fade}
        self._feature_cache: FeatureCache | None = None

    def network(self, card: Card, fresh: bool) -> nn.Module:
        size = [card.preprocessing.height, card.preprocessing.width]
        require(min(size) >= _MIN_SIDE, "data.size", f"at least {_MIN_SIDE}", size)
        stages, neck, neck_channels = create_backbone(
            self.variant, self.backbone, card.preprocessing, fresh and self.pretrained, self.weights
        )
        head: nn.Module
        if self.head_type == "plain":
            head = PlainHead(neck, neck_channels, len(card.classes), self.dropout)
        else:
            channels = [stages[level - 1].channels for level in self.levels]
            head = (PeakMomentHead if self.head_type == "blend" else PeakHead)(
                channels, len(card.classes), self.width, self.dropout, **self.peak_regularization
            )
        normalizer = create_normalizer(self.normalise)
        return BackboneNet(normalizer, stages, head, self.levels, self.frozen_count, self.mirror)

    def on_fit_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.frozen_count:
            image_count = len(data.load().splits["train"]) if isinstance(data, ImageData) else 0
            # A subclass's own step, or a GPU, needs the augmented images in every batch.
            methods = ("training_step", "compute_loss", "compute_logits")
            is_deferred = self.device.type == "cpu" and all(
                getattr(type(self), name) is getattr(EfficientNetClassifier, name)
                for name in methods
            )
            augment = data.defer_augmentation(is_deferred) if image_count else None
            self._feature_cache = FeatureCache(self._create_store(image_count), self.reuse, augment)
        # The feature statistics of an untrained network do not predict those after training.
        if self.fresh and self.pretrained and isinstance(self.net.head, PeakHead):
            self._fit_whitening(self.net.head)
        if isinstance(self.net.head, PeakMomentHead):
            self._fit_moments(self.net.head)
        self.fresh = False  # a second fit must keep the whitening under the trained head

    def teardown(self, stage: str) -> None:
        self._feature_cache = None
        if isinstance(data := self.trainer.datamodule, ImageData):  # type: ignore[attr-defined]
            data.defer_augmentation(False)

    def compute_logits(self, batch: Batch) -> Tensor:
        if self._feature_cache:
            outputs = self._feature_cache.get_or_compute(batch.images, batch.indices, self.training)
        else:
            outputs = self.net.forward_frozen(batch.images)
        is_normal = flag_normal(self.card, batch.labels)
        return self.net.forward_head(self.net.forward_trainable(outputs), is_normal).logits

    def predict_frames(self, pixels: Pixels, needs_logits: bool = True) -> Predictions:
        net = copy(self.net).eval()
        net.mirror = net.mirror and needs_logits
        if self.frozen_count < self.levels[-1] or self.device.type != "cpu":
            return predict(net, pixels)
        store = self._create_store(len(pixels) * (4 if net.mirror else 1))
        return collect_predictions(partial(net, run_frozen=store.run_cached), pixels, self.device)

    def _create_store(self, image_count: int) -> FeatureStore:
        return FeatureStore(self.net.get_frozen_network(), get_input_shape(self.card), image_count)

    @torch.no_grad()
    def _fit_moments(self, head: PeakMomentHead) -> None:
        """Fit `head.moments`, or disable it if training will change the features."""
        if not self._feature_cache or self.frozen_count < self.levels[-1]:
            head.moments.clear()
            return
        train = self.trainer.datamodule.load().splits["train"]  # type: ignore[attr-defined]
        store, moments = self._feature_cache.store, []
        augment = self._feature_cache.augment or vary_sensor_noise
        # These are the first two views of the training, which then finds them on disk.
        for start in track_progress(range(0, len(train), store.batch_size), "Computing features"):
            frames = train.pixels[start : start + store.batch_size]
            views = [create_view(frame, augment, number) for frame in frames for number in (0, 1)]
            outputs = [x.to(self.device).float() for x in store.get_or_compute(np.stack(views))]
            moments.append(head.moments.compute_moments(self.net.forward_trainable(outputs)).cpu())
        targets, weight = torch.tensor(train.targets.repeat(2, axis=0)), self.other_fault_weight
        fit_moment_head(
            head.moments, torch.cat(moments), targets, self.card, _MOMENT_PENALTY, weight
        )

    @torch.no_grad()
    def _fit_whitening(self, head: PeakHead) -> None:
        pixels = self.trainer.datamodule.load().splits["train"].pixels  # type: ignore[attr-defined]
        image_count = min(len(pixels), 512, max(16, _WHITENING_PIXELS // pixels[0, ..., 0].size))
        net: Any = copy_for_inference(self.net)
        cache = self._feature_cache
        run_frozen = cache.store.run_cached if cache and cache.augment else net.forward_frozen
        sample = pixels[np.linspace(0, len(pixels) - 1, image_count).astype(int)]
        batches = iterate_input_batches(sample, self.device)
        samples = [net.forward_trainable(run_frozen(images)) for images in batches]
        for projection, features in zip(head.levels, zip(*samples, strict=True), strict=True):
            projection.fit_whitening(torch.cat(features))  # type: ignore[operator]
