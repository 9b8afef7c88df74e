"""Heads for frozen features. Each returns logits and, if it can localize, activation maps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evolens.nets.head import PeakHead, PeakNorm, WhitenedProjection

_TOP_PATCH_FRACTION = 0.005  # of an image's patches, the farthest, whose mean distance is its score


class MomentHead(nn.Module):
    """A linear classifier on each channel's spatial mean and standard deviation."""

    mean: Tensor  # of the training images' moments

    def __init__(self, level_channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2 * sum(level_channels)))
        self.output = nn.Linear(2 * sum(level_channels), class_count)
        self.clear()

    def clear(self) -> None:
        """Make every logit 0."""
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    @staticmethod
    def compute_moments(features: Sequence[Tensor]) -> Tensor:
        """Return the classifier's input, shape `(batch_size, 2 * channel_count)`."""
        moments = []
        for x in features:
            mean = x.mean(dim=(2, 3), keepdim=True)
            moments += [mean.flatten(1), ((x - mean).square().mean(dim=(2, 3)) + 1e-6).sqrt()]
        return torch.cat(moments, dim=1)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, None]:
        return self.output(self.compute_moments(features) - self.mean), None


class PeakMomentHead(PeakHead):
    """Adds a `MomentHead`, for faults of the whole frame. It is fitted apart from the peaks."""

    def __init__(self, level_channels: Sequence[int], class_count: int, *args: Any, **kwargs: Any):
        super().__init__(level_channels, class_count, *args, **kwargs)
        self.moments = MomentHead(level_channels, class_count).requires_grad_(False)

    def forward(
        self, features: Sequence[Tensor], is_normal: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        logits, maps = super().forward(features, is_normal)
        return (logits if self.training else logits + self.moments(features)[0]), maps


class ConvHead(nn.Module):
    """Merges the levels, applies a small convolutional network, and pools each class's map.

    Unlike a linear detector, it responds to conjunctions of features and to their neighborhood.
    """

    def __init__(self, level_channels: Sequence[int], class_count: int, width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(WhitenedProjection(count, width) for count in level_channels)
        self.context = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.detectors = nn.Conv2d(width, width, 1, bias=False)
        self.norm = PeakNorm(width)
        self.output = nn.Linear(width, class_count)
        nn.init.zeros_(self.output.weight)

    def forward(
        self, features: Sequence[Tensor], is_normal: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        size = [*map(int, features[len(features) // 2].shape[2:])]
        merged = features[0].new_zeros(())
        for projection, x in zip(self.levels, features, strict=True):
            response = projection(x)
            if (stride := round(int(x.shape[2]) / size[0])) > 1:
                response = F.max_pool2d(response, stride, ceil_mode=True)
            is_aligned = [*map(int, response.shape[2:])] == size
            merged = merged + (response if is_aligned else F.interpolate(response, size))
        hidden = F.gelu(merged)
        responses = self.detectors(hidden + self.context(hidden))
        peaks = F.max_pool2d(responses, size).flatten(1)
        if self.training:
            scores = self.norm(peaks)
            return self.output(F.dropout(scores + 0.5 * torch.randn_like(scores), 0.2)), None
        mean, variance = self.norm.running_mean, self.norm.running_var
        assert mean is not None and variance is not None
        std = (variance + self.norm.eps).sqrt()
        weight = (self.output.weight / std).relu()
        maps = F.conv2d((responses - mean[:, None, None]).relu(), weight[..., None, None])
        return self.output((peaks - mean) / std), maps


class NeighborHead(nn.Module):
    """Scores an image by the distances from its patches to the nearest stored good patches.

    Args:
        capacity: The number of stored patches, which bounds the memory and the latency.
        is_cosine: Compare directions. Otherwise distances are Euclidean, after partial whitening.
        is_smoothed: Add each patch's 3 x 3 neighborhood to it, which a CNN's features need.
    """

    bank: Tensor  # (capacity, channels), in the space of `embed_patches`
    mean: Tensor
    whiten: Tensor
    floor: Tensor  # added to squared distances, so that a stored patch has a finite log-distance
    center: Tensor  # the mean and the standard deviation of good images' log-distances
    spread: Tensor
    slope: Tensor  # of each class's logit, in those standard deviations
    intercept: Tensor

    def __init__(
        self, channels: int, class_count: int, capacity: int, is_cosine: bool, is_smoothed: bool
    ) -> None:
        super().__init__()
        self.is_cosine, self.is_smoothed = is_cosine, is_smoothed
        shapes = {"bank": (capacity, channels), "mean": (channels,), "floor": (), "center": ()}
        shapes |= {"whiten": (0 if is_cosine else channels, channels), "spread": ()}
        for name, shape in (shapes | dict.fromkeys(("slope", "intercept"), (class_count,))).items():
            self.register_buffer(name, torch.ones(shape))

    def extract_patches(self, features: Tensor) -> Tensor:
        """Convert an NCHW map to shape `(batch_size, patch_count, channels)`."""
        if self.is_smoothed:
            padded = F.pad(features, [1, 1, 1, 1], mode="replicate")
            features = features + 2 * F.avg_pool2d(padded, 3, stride=1)
        return features.flatten(2).transpose(1, 2)

    def embed_patches(self, patches: Tensor) -> Tensor:
        """Map `patches` to the space in which distances are Euclidean."""
        if self.is_cosine:
            return patches / (patches.square().sum(dim=-1, keepdim=True) + 1e-12).sqrt()
        return (patches - self.mean) @ self.whiten

    def compute_distances(self, features: Tensor, penalty: Tensor | float = 0.0) -> Tensor:
        """Return each patch's distance. `penalty`, one for each stored patch, can exclude some."""
        patches = self.embed_patches(self.extract_patches(features))
        offsets = self.bank.square().sum(dim=1) + penalty
        nearest = F.linear(patches.flatten(0, 1), -2 * self.bank, offsets).amin(dim=1)
        squares = patches.square().sum(dim=2) + nearest.view(-1, int(patches.shape[1]))
        return (squares.relu() + self.floor).sqrt()

    @staticmethod
    def pool_distances(distances: Tensor) -> Tensor:
        """Return each image's log-distance."""
        count = max(1, round(_TOP_PATCH_FRACTION * int(distances.shape[1])))
        return distances.topk(count, dim=1).values.mean(dim=1).log()

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        distances = self.compute_distances(features[0])
        scores = (self.pool_distances(distances) - self.center) / self.spread
        excess = ((distances.log() - self.center) / self.spread + 1).relu()
        maps = excess.view(-1, 1, *map(int, features[0].shape[2:])) * self.slope[:, None, None]
        return scores[:, None] * self.slope + self.intercept, maps
