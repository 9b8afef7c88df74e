"""`efficientnet_pytorch`'s network as a backbone, optimized for speed."""

from copy import deepcopy
from itertools import groupby
from typing import Any, Literal

import torch
from efficientnet_pytorch import EfficientNet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from evolens.nets.backbones.base import Backbone, Stage

Variant = Literal["b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7"]

_CONV_NORM_PAIRS = ("_expand_conv", "_bn0"), ("_depthwise_conv", "_bn1"), ("_project_conv", "_bn2")


def create_efficientnet(variant: Variant, size: tuple[int, int]) -> Any:
    """Create the library's network. Its padding is correct only for `size`, (height, width)."""
    # With its default batch-norm momentum, 0.01, the statistics do not converge in short runs.
    return EfficientNet.from_name(
        f"efficientnet-{variant}", image_size=size, batch_norm_momentum=0.9
    )


class EfficientNetStage(Stage):
    """The blocks that share one channel count, with the library's stochastic depth."""

    def __init__(self, blocks: list[Any], drop_rates: list[float], stem: nn.Module | None) -> None:
        super().__init__()
        self.stem = stem or nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.drop_rates = drop_rates
        self.channels = blocks[-1]._block_args.output_filters

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.stem(x)
        for block, drop_rate in zip(self.blocks, self.drop_rates, strict=True):
            output = block(output, drop_connect_rate=drop_rate)
        return output

    def create_fused_copy(self) -> EfficientNetStage:
        """Return a copy for inference, with each batch norm folded into its convolution."""
        stage = deepcopy(self).eval()
        pairs = [(block, *pair) for block in stage.blocks for pair in _CONV_NORM_PAIRS]
        for parent, conv_name, norm_name in [(stage.stem, "0", "1"), *pairs]:
            if hasattr(parent, conv_name):
                fused = fuse_conv_bn_eval(getattr(parent, conv_name), getattr(parent, norm_name))
                setattr(parent, conv_name, fused)
                setattr(parent, norm_name, nn.Identity())
        return stage


def split_efficientnet(net: Any, input_channels: int) -> Backbone:
    """Convert the library's `net`, in place, to a backbone for 1 or 3 `input_channels`."""
    for module in net.modules():
        if hasattr(module, "_swish"):
            module._swish = nn.SiLU(inplace=True)
        pad = getattr(module, "static_padding", None)
        if isinstance(pad, nn.ZeroPad2d) and pad.padding[::2] == pad.padding[1::2]:
            # Symmetric padding is free inside the convolution; a padding layer copies the map.
            module.padding, module.static_padding = pad.padding[2::-2], nn.Identity()
    if input_channels == 1:  # equivalent to three equal channels
        net._conv_stem.weight = nn.Parameter(net._conv_stem.weight.sum(dim=1, keepdim=True))
        net._conv_stem.in_channels = 1

    stem = nn.Sequential(net._conv_stem, net._bn0, net._swish)
    rate_step = net._global_params.drop_connect_rate / len(net._blocks)
    stages: list[Stage] = []
    for _, group in groupby(enumerate(net._blocks), lambda x: x[1]._block_args.output_filters):
        indices, blocks = zip(*group, strict=True)
        drop_rates = [rate_step * index for index in indices]
        stages.append(EfficientNetStage(list(blocks), drop_rates, None if stages else stem))
    neck = nn.Sequential(net._conv_head, net._bn1, nn.SiLU(inplace=True))
    return Backbone(stages, neck, net._conv_head.out_channels)


def copy_for_inference(net: nn.Module) -> nn.Module:
    """Return a channels-last copy of any `net` in eval mode, with EfficientNet stages fused."""
    stages = (module for module in net.modules() if isinstance(module, EfficientNetStage))
    fused_by_id = {id(stage): stage.create_fused_copy() for stage in stages}
    copy = deepcopy(net, fused_by_id).eval().requires_grad_(False)
    copy.to(memory_format=torch.channels_last)
    return copy
