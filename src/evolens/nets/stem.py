"""The frozen first stages of a trained backbone, which compute the input of a genome's layers."""

from collections.abc import Iterable
from typing import Any, Self, cast

from torch import Tensor, nn

from evolens.nets.backbones.base import Stage
from evolens.nets.head import WhitenedProjection


class Stem(nn.Module):
    """Maps images in 0..255 to the whitened feature map of the last of `stages`."""

    def __init__(self, normalizer: nn.Module, stages: list[Stage]) -> None:
        super().__init__()
        self.normalizer, self.stages = normalizer, nn.Sequential(*stages)
        self.whiten = WhitenedProjection(stages[-1].channels, stages[-1].channels)
        nn.init.eye_(self.whiten.linear.weight)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def load_stage_weights(self, sources: Iterable[Any]) -> None:
        """Copy the weights of `sources`, the same backbone's stages for any input size."""
        for stage, source in zip(self.stages, sources, strict=False):
            cast(Stage, stage).load_weights_from(source)

    def forward(self, images: Tensor) -> Tensor:
        maps = cast(Stage, self.stages[-1]).to_feature_map(self.stages(self.normalizer(images)))
        features: Tensor = self.whiten(maps)
        return features
