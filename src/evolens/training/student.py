"""The LightningModule for a genome on top of a backbone's frozen first stages."""

from typing import Any

import torch
from torch import nn

from evolens.core.card import Card
from evolens.evolution.genome import Shape
from evolens.nets.backbones.efficientnet import Variant
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import create_normalizer, get_input_shape
from evolens.nets.genome import GenomeNet
from evolens.nets.stem import Stem
from evolens.training.genome import GenomeClassifier


class Student(GenomeClassifier):
    """The result of a search on pretrained or a teacher's stages, whose weights it supplies.

    Args:
        variant: The backbone's EfficientNet variant.
        stages: The number of the backbone's stages before the genome's layers.
        normalise: The input's mean and standard deviation; None standardizes each image.
        backbone: A timm model, which replaces `variant`.
    """

    net: GenomeNet

    def __init__(
        self,
        variant: Variant,
        stages: int,
        normalise: list[float] | None,
        backbone: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.variant, self.backbone = variant, backbone
        self.stage_count, self.normalise = stages, normalise

    def network(self, card: Card, fresh: bool) -> nn.Module:
        stages = create_backbone(self.variant, self.backbone, card.preprocessing).stages
        stem = Stem(create_normalizer(self.normalise), stages[: self.stage_count])
        feature_shape = Shape(*stem(torch.zeros(1, *get_input_shape(card))).shape[1:])
        return self._create_net(card, stem, feature_shape)
