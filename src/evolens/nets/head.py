"""Classification heads. Each returns logits and, in eval mode, class activation maps."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_WHITENING_VALUES = 2**25  # 256 MB in double precision


class PlainHead(nn.Module):
    """The conventional head on the last level: `neck`, mean pooling, dropout and a linear layer."""

    def __init__(self, neck: nn.Module, channels: int, class_count: int, dropout: float) -> None:
        super().__init__()
        self.wide, self.dropout = neck, nn.Dropout(dropout)  # `wide` is a state_dict key
        self.output = nn.Linear(channels, class_count)

    def forward(
        self, features: Sequence[Tensor], is_normal: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        x = self.wide(features[-1])
        logits = self.output(self.dropout(x.mean(dim=(2, 3))))
        return logits, None if self.training else self.output(x.movedim(1, 3)).movedim(3, 1)


class WhitenedProjection(nn.Module):
    """A 1 x 1 convolution that is trained in whitened coordinates.

    Whitening gives the low-variance directions, in which faults lie, the same weight as the texture
    that every image shares. It is folded into the weights, so it has no cost per position.
    """

    mean: Tensor
    whiten: Tensor

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_channels, output_channels, bias=False)
        self.register_buffer("mean", torch.zeros(input_channels))
        self.register_buffer("whiten", torch.eye(input_channels))

    @torch.no_grad()
    def fit_whitening(self, features: Tensor) -> None:
        """Estimate the whitening transform from a sample of NCHW feature maps."""
        samples = features.transpose(0, 1).flatten(1)
        step = 2 * (samples.numel() // _MAX_WHITENING_VALUES) + 1  # odd, to visit every column
        mean, whiten = estimate_whitening(samples[:, ::step])
        self.mean.copy_(mean)
        self.whiten.copy_(whiten)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.linear.weight @ self.whiten
        if self.training:  # twice as fast on a CPU, for channels-last features
            return F.linear(features.movedim(1, 3), weight, -(weight @ self.mean)).movedim(3, 1)
        return F.conv2d(features, weight[..., None, None], -(weight @ self.mean))

    def compute_peaks(self, features: Tensor) -> Tensor:
        """Return each output's spatial maximum. Only those positions enter the backward pass."""
        with torch.no_grad():
            _, positions = F.max_pool2d(self(features), features.shape[2:], return_indices=True)
        rows = torch.arange(len(features), device=features.device)[:, None]
        patches = features.flatten(2).transpose(1, 2)[rows, positions.flatten(1)]
        return ((patches - self.mean) * (self.linear.weight @ self.whiten)).sum(dim=2)


def estimate_whitening(samples: Tensor, power: float = 0.5) -> tuple[Tensor, Tensor]:
    """Return the mean and the whitening matrix of `samples`, shape `(channels, sample_count)`.

    With a `power` below 0.5, the whitening is partial.
    """
    samples = samples.cpu().double()
    std = samples.std(dim=1, keepdim=True, correction=0) + 1e-3
    # The two floors limit the gain of channels and directions that are almost constant in the
    # sample, as many are after a ReLU.
    std = std.clamp(min=0.1 * std.median())
    eigenvalues, eigenvectors = torch.linalg.eigh(torch.cov(samples / std, correction=0))
    whiten = (eigenvectors * (eigenvalues + 0.01) ** -power) @ eigenvectors.T / std.T
    return samples.mean(dim=1), whiten


class PeakNorm(nn.BatchNorm1d):
    """Batch normalization whose running statistics are accurate after only a few steps too."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)
        self._step_count = 0  # reading `num_batches_tracked` would synchronize a GPU

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._step_count = 0

    def forward(self, peaks: Tensor) -> Tensor:
        self.momentum = max(0.1, 3 / (self._step_count + 3))
        self._step_count += self.training
        return super().forward(peaks)


class PeakHead(nn.Module):
    """Classifies by the spatial maximum of linear detectors. A mean would dilute a small fault.

    Args:
        level_channels: The channel count of each feature level.
        width: The number of detectors per level.
        noise: The standard deviation of the noise added to the normalized peaks in training.
        overlay: The probability that an image's peaks are replaced in training by their maximum
            with a normal image's, so that the appearance of one part does not predict its class.
        fade: The largest fraction by which a faulty image's peaks are interpolated towards a normal
            image's in training. Faint faults are the rarest, and the likeliest false accepts.
    """

    def __init__(
        self,
        level_channels: Sequence[int],
        class_count: int,
        width: int,
        dropout: float = 0.0,
        noise: float = 0.0,
        overlay: float = 0.0,
        fade: float = 0.0,
    ) -> None:
        super().__init__()
        self.noise, self.overlay, self.fade = noise, overlay, fade
        self.levels = nn.ModuleList(WhitenedProjection(count, width) for count in level_channels)
        self.norm = PeakNorm(len(level_channels) * width)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(len(level_channels) * width, class_count)
        nn.init.zeros_(self.output.weight)

    def forward(
        self, features: Sequence[Tensor], is_normal: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        pairs = zip(cast(Sequence[WhitenedProjection], self.levels), features, strict=True)
        if not self.training:
            responses = [level(x) for level, x in pairs]
            # The export needs the sizes as ints.
            pooled = [F.max_pool2d(x, [*map(int, x.shape[2:])]) for x in responses]
            peaks = torch.cat(pooled, dim=1).flatten(1)
            mean, variance = self.norm.running_mean, self.norm.running_var
            assert mean is not None and variance is not None
            std = (variance + self.norm.eps).sqrt()
            return self.output((peaks - mean) / std), self._compute_maps(responses, mean, std)
        peaks = torch.cat([level.compute_peaks(x) for level, x in pairs], dim=1)
        scores = self.norm(peaks if is_normal is None else self.mix_peaks(peaks, is_normal))
        return self.output(self.dropout(scores + self.noise * torch.randn_like(scores))), None

    def mix_peaks(self, peaks: Tensor, is_normal: Tensor) -> Tensor:
        """Apply `overlay` and `fade` to `peaks`, shape `(batch_size, detector_count)`.

        Each row's partner is a random row for which the mask `is_normal` is true.
        """
        uniform = torch.rand(len(peaks), len(peaks) + 1, device=peaks.device)
        partner_indices, overlay_draw = (uniform[:, 1:] * is_normal).argmax(dim=1), uniform[:, :1]
        partner_peaks, has_partner = peaks[partner_indices], is_normal[partner_indices, None]
        use_overlay = has_partner & (overlay_draw < self.overlay)
        peaks = torch.where(use_overlay, torch.maximum(peaks, partner_peaks), peaks)
        if not self.fade:
            return peaks
        fraction = self.fade * torch.rand_like(overlay_draw) * (has_partner & ~is_normal[:, None])
        return peaks + fraction * (partner_peaks - peaks)

    def _compute_maps(self, responses: Sequence[Tensor], mean: Tensor, std: Tensor) -> Tensor:
        """Sum, by each class's positive weights, the responses above 0.7 of their mean peak."""
        count, weights = len(responses), (self.output.weight / std).relu()
        size, maps = [*map(int, responses[count // 2].shape[2:])], responses[0].new_zeros(())
        levels = zip(responses, weights.chunk(count, 1), mean.chunk(count), strict=True)
        for x, weight, peak in levels:
            evidence = F.conv2d((x - 0.7 * peak[:, None, None]).relu(), weight[..., None, None])
            maps = maps + F.interpolate(evidence, size, mode="bilinear")
        return maps
