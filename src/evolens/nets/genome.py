"""The network that a genome describes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evolens.evolution.genome import (
    CONVOLUTIONS,
    EXPANSION_FACTOR,
    GLOBAL,
    SPATIAL,
    Gene,
    Genome,
    Padding,
    Shape,
    compute_padding,
    count_squeezed_channels,
    trace_shapes,
)
from evolens.nets.base import Outputs
from evolens.nets.head import PeakNorm
from evolens.nets.probes import MomentHead

_POOLING_NOISE = 0.8  # its standard deviation, on normalized statistics


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + super().forward(x)  # type: ignore[no-untyped-call]
        return output


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from all channels' spatial means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = count_squeezed_channels(channels)
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        gates: Tensor = self.gate(x.mean(dim=(2, 3)))
        return x * gates[..., None, None]


class _SpatialStatistics(torch.autograd.Function):
    """The statistics of `StatisticsPool`, with one pass over the map for their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        values = x.movedim(1, 3).flatten(1, 2).float()
        mean = values.mean(dim=1)
        std = (values.square().mean(dim=1) - mean.square()).clamp(min=0).add(1e-6).sqrt()
        peaks, positions = F.max_pool2d(x, x.shape[2:], return_indices=True)
        ctx.save_for_backward(values, mean, std, positions.flatten(1))
        ctx.size = x.shape[2:]
        return torch.cat([mean, std, peaks.flatten(1)], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values, mean, std, positions = ctx.saved_tensors
        mean_gradient, std_gradient, peak_gradient = gradient[:, None].chunk(3, dim=2)
        slope = std_gradient / (values.shape[1] * std[:, None])
        offset = mean_gradient / values.shape[1] - slope * mean[:, None]
        result: Tensor = torch.addcmul(offset, values, slope)
        result.scatter_add_(1, positions[:, None], peak_gradient)
        return torch.unflatten(result, 1, ctx.size).movedim(3, 1)


class StatisticsPool(nn.Module):
    """Pools each channel to its mean, standard deviation and maximum, and normalizes them.

    The moments respond to faults of the whole frame, and the maximum to small ones. Noise in
    training keeps the next layer from memorizing a few images.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = PeakNorm(3 * channels)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            statistics = _SpatialStatistics.apply(x)
            scores: Tensor = self.norm(statistics) + _POOLING_NOISE * torch.randn_like(statistics)
        else:  # the exporter fails on a batch norm without weights whose input size is unknown
            peaks = F.max_pool2d(x, [*map(int, x.shape[2:])]).flatten(1)  # ints, for export
            statistics = torch.cat([MomentHead.compute_moments([x]), peaks], dim=1)
            mean, variance = self.norm.running_mean, self.norm.running_var
            assert mean is not None and variance is not None
            scores = (statistics - mean) / (variance + self.norm.eps).sqrt()
        return scores[..., None, None]


class PaddedConv(nn.Conv2d):
    """A convolution that pads explicitly, and strides a 1 x 1 kernel by slicing.

    On few channels, oneDNN is up to ten times slower with large padding, and with AVX2 its
    strided 1 x 1 kernels write past their buffers.
    """

    def forward(self, x: Tensor) -> Tensor:
        row_padding, column_padding = map(int, self.padding)
        x = F.pad(x, (column_padding, column_padding, row_padding, row_padding))
        row_stride, column_stride = self.stride
        if self.kernel_size == (1, 1):
            x, row_stride, column_stride = x[:, :, ::row_stride, ::column_stride], 1, 1
        return F.conv2d(x, self.weight, self.bias, (row_stride, column_stride), groups=self.groups)


class GenomeNet(nn.Module):
    """A genome's layers, between `normalise` and the implicit output layer.

    `shape` is the output shape of `normalise`, which takes images in 0..255.
    """

    def __init__(
        self,
        genome: Genome,
        shape: Shape,
        class_count: int,
        normalise: nn.Module,
        padding: Padding = "half",
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.padding, self.batch_norm = padding, batch_norm
        self.normalise, self.features, self.hidden = normalise, nn.Sequential(), nn.Sequential()
        output_shape = shape
        for gene, input_shape, output_shape in trace_shapes(genome, shape, padding):
            container = self.features if gene.kind in (*SPATIAL, *GLOBAL) else self.hidden
            container.append(nn.Sequential(*self._create_layers(gene, input_shape, output_shape)))
        self.output = nn.Linear(output_shape.size, class_count)
        self.is_convolution = [gene.kind in CONVOLUTIONS for gene in genome[: len(self.features)]]

    def forward(self, images: Tensor) -> Outputs:
        maps, channel_means = self.normalise(images), []
        for layer, is_convolution in zip(self.features, self.is_convolution, strict=True):
            maps = layer(maps)
            # Early layers respond to blank or noisy frames, to which late ones are invariant.
            if is_convolution and not self.training:
                channel_means.append(maps.mean(dim=(2, 3)))
        # Channels-last maps flatten in this order without a copy.
        logits = self.output(self.hidden(maps.permute(0, 2, 3, 1).flatten(1)))
        embedding = torch.cat(channel_means, dim=1) if channel_means else logits.detach()
        return Outputs(logits, embedding)

    def _create_layers(
        self, gene: Gene, input_shape: Shape, output_shape: Shape
    ) -> list[nn.Module]:
        relu, inputs = nn.ReLU(inplace=True), input_shape.channels
        match gene:
            case ("C", (kernel, stride, channels)):
                return [*self._create_conv(input_shape, channels, kernel, stride), relu]
            case ("S", (kernel, stride, channels)):
                depthwise = self._create_conv(input_shape, inputs, kernel, stride, inputs)
                return [*depthwise, *self._create_conv(input_shape, channels, 1, 1), relu]
            case ("R", (kernel,)):
                return [Residual(*self._create_conv(input_shape, inputs, kernel, 1), relu)]
            case ("I", (kernel, stride, channels)):
                hidden = EXPANSION_FACTOR * inputs
                expanded = input_shape._replace(channels=hidden)
                layers = [
                    *self._create_conv(input_shape, hidden, 1, 1),
                    relu,
                    *self._create_conv(expanded, hidden, kernel, stride, hidden),
                    relu,
                    *self._create_conv(expanded, channels, 1, 1),
                ]
                return [Residual(*layers)] if input_shape == output_shape else layers
            case ("E", _):
                return [SqueezeExcitation(inputs)]
            case ("P", (kernel, stride)):
                return [nn.MaxPool2d(kernel, stride)]
            case ("G", _):
                return [nn.AvgPool2d((input_shape.height, input_shape.width))]
            case ("M", _):
                return [nn.MaxPool2d((input_shape.height, input_shape.width))]
            case ("A", _):
                return [StatisticsPool(inputs)]
            case ("D", (percent,)):
                return [nn.Dropout(percent / 100)]
        linear = nn.Linear(input_shape.size, output_shape.size, bias=not self.batch_norm)
        norms = [nn.BatchNorm1d(output_shape.size)] if self.batch_norm else []
        return [linear, *norms, relu]

    def _create_conv(
        self, input_shape: Shape, channels: int, kernel: int, stride: int, groups: int = 1
    ) -> list[nn.Module]:
        row_padding, column_padding = (
            compute_padding(side, kernel, stride, self.padding) for side in input_shape[1:]
        )
        # A stride larger than the map changes no result, but oneDNN's bfloat16 kernels then
        # compute a wrong weight gradient.
        row_stride, column_stride = (
            min(stride, side) if self.padding == "half" or side == 1 else stride
            for side in input_shape[1:]
        )
        has_large_padding = max(row_padding, column_padding) >= kernel and input_shape.channels <= 3
        conv = (PaddedConv if has_large_padding or (kernel == 1 and stride > 1) else nn.Conv2d)(
            input_shape.channels,
            channels,
            kernel,
            (row_stride, column_stride),
            (row_padding, column_padding),
            groups=groups,
            bias=not self.batch_norm,
        )
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        return [conv, nn.BatchNorm2d(channels)] if self.batch_norm else [conv]
