"""A backbone with a head. The frozen stages run separately, so that their output can be cached."""

from collections.abc import Callable, Iterable
from typing import Self, cast

import torch
from torch import Tensor, nn

from evolens.nets.backbones.base import Stage
from evolens.nets.base import Outputs

# The outputs of the stages run so far that the head reads. The last is the next stage's input.
StageOutputs = list[Tensor]


class BackboneNet(nn.Module):
    """A classifier on a backbone's feature maps.

    Args:
        normalizer: Converts images in 0..255 to the first stage's input.
        stages: The backbone's stages. Those after the last of `levels` are dropped.
        head: A `PeakHead` or a `PlainHead`.
        levels: The numbers of the stages whose feature maps the head reads, ascending from 1.
        frozen_count: The number of leading stages that are not trained.
        mirror: In eval mode, average the logits of each image and its three reflections.
    """

    def __init__(
        self,
        normalizer: nn.Module,
        stages: list[Stage],
        head: nn.Module,
        levels: list[int],
        frozen_count: int = 0,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.levels, self.frozen_count, self.mirror = levels, min(frozen_count, levels[-1]), mirror
        self.normalizer, self.stages = normalizer, nn.ModuleList(stages[: levels[-1]])
        self.head = head
        self.stages[:frozen_count].requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stages[: self.frozen_count].eval()
        return self

    def forward(
        self, images: Tensor, run_frozen: Callable[[Tensor], StageOutputs] | None = None
    ) -> Outputs:
        """Classify `images`. `run_frozen` substitutes for `forward_frozen`."""
        use_mirror = self.mirror and not self.training
        if use_mirror:
            images = torch.cat([images, *(images.flip(axes) for axes in ([2], [3], [2, 3]))])
            images = images.contiguous(memory_format=torch.channels_last)
        frozen_outputs = (run_frozen or self.forward_frozen)(images)
        outputs = self.forward_head(self.forward_trainable(frozen_outputs))
        if not use_mirror:
            return outputs
        logits, embedding, maps = (
            x.reshape(4, -1, *map(int, x.shape[1:])) for x in outputs if x is not None
        )
        return Outputs(logits.mean(dim=0), embedding[0], maps[0])

    def forward_frozen(self, images: Tensor) -> StageOutputs:
        """Run the frozen stages on `images`."""
        stages = self.stages[: self.frozen_count]
        return run_stages([self.normalizer(images)], stages, 0, self.levels)

    def get_frozen_network(self) -> FrozenStages:
        """Return `forward_frozen` as a module that shares these weights."""
        return FrozenStages(self.normalizer, self.stages[: self.frozen_count], self.levels)

    def forward_trainable(self, outputs: StageOutputs) -> list[Tensor]:
        """Continue from the `outputs` of `forward_frozen`. Return each level's NCHW feature map."""
        stages = self.stages[self.frozen_count :]
        outputs = run_stages(outputs, stages, self.frozen_count, self.levels)
        return [
            cast(Stage, self.stages[level - 1]).to_feature_map(output)
            for level, output in zip(self.levels, outputs, strict=True)
        ]

    def forward_head(self, features: list[Tensor], is_normal: Tensor | None = None) -> Outputs:
        """Run the head on `features`, the result of `forward_trainable`.

        In training, the mask `is_normal`, shape `(batch_size,)`, marks the normal class.
        """
        logits, maps = self.head(features, is_normal)
        # Early levels separate blank and noisy frames from parts far better than the last one.
        return Outputs(logits, torch.cat([x.mean(dim=(2, 3)) for x in features], dim=1), maps)


class FrozenStages(nn.Module):
    """A backbone's leading `stages`. It returns the outputs of `levels`, and the last stage's."""

    def __init__(self, normalizer: nn.Module, stages: Iterable[nn.Module], levels: list[int]):
        super().__init__()
        self.normalizer, self.stages = normalizer, nn.ModuleList(stages)
        self.levels = [level for level in levels if level < len(self.stages)]

    def forward(self, images: Tensor) -> StageOutputs:
        return run_stages([self.normalizer(images)], self.stages, 0, self.levels)

    def extra_repr(self) -> str:
        return f"levels={self.levels}"


def run_stages(
    outputs: StageOutputs, stages: Iterable[nn.Module], input_level: int, levels: list[int]
) -> StageOutputs:
    """Continue `outputs`, whose last is of `input_level`, through `stages`. Keep `levels`."""
    for level, stage in enumerate(stages, input_level):
        retained = outputs if level in levels else outputs[:-1]
        outputs = [*retained, stage(outputs[-1])]
    return outputs
