"""Initial weights and a reparametrization with which a genome's network converges sooner."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from evolens.core.decoding import Pixels
from evolens.nets.base import convert_to_input
from evolens.nets.genome import GenomeNet

_IDENTITY_GAIN, _RANDOM_GAIN = 1.3, 0.3  # of a filter that starts near the identity
_WHITENING_PIXELS = 100_000  # about this many patches estimate the covariance
_WHITENING_EPSILON = 0.1  # relative to the mean eigenvalue; limits the gain of noise


@torch.no_grad()
def initialize_weights(net: GenomeNet) -> None:
    """Zero the output layer, and move convolutions towards the identity (Dirac initialization).

    The first convolution, depthwise ones and those in residual branches stay random.
    """
    net.output.weight.zero_()
    for block in list(net.features)[1:]:
        for layer in block.children():
            if isinstance(layer, nn.Conv2d) and layer.groups == 1:
                filters = layer.weight[: layer.in_channels]
                identity = nn.init.dirac_(torch.empty_like(filters))
                filters.mul_(_RANDOM_GAIN).add_(identity, alpha=_IDENTITY_GAIN)


class _WhitenedFilters(nn.Module):
    """Maps filters for whitened patches to the equivalent filters for raw patches."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Buffer(matrix)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            filters = (weight.flatten(1) @ self.matrix).view(weight.shape)
        # `contiguous` would not restride a one-channel weight, which then selects slower kernels.
        return filters.clone(memory_format=torch.channels_last)


@contextmanager
def whiten_first_convolution(net: GenomeNet, pixels: Pixels) -> Iterator[None]:
    """Within the block, train the first convolution on ZCA-whitened patches of `pixels`.

    Neighbouring pixels and colour channels are so correlated that raw filters learn edges and
    colours slowly. On exit, the whitening is folded into the weight, so it adds no cost.
    """
    conv = next(layer for layer in net.modules() if isinstance(layer, nn.Conv2d))
    image_count = min(len(pixels), 1 + _WHITENING_PIXELS // pixels[0, ..., 0].size)
    sample = pixels[np.linspace(0, len(pixels) - 1, image_count).astype(int)]
    images = net.normalise(convert_to_input(torch.tensor(sample)))
    patches = F.unfold(images, conv.kernel_size, padding=cast(tuple[int, int], conv.padding))
    covariance = torch.atleast_2d(patches.transpose(0, 1).flatten(1).cov(correction=0))
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
    gains = (eigenvalues / eigenvalues.mean().clamp(min=1e-8) + _WHITENING_EPSILON).rsqrt()
    matrix = ((eigenvectors * gains) @ eigenvectors.T).float()
    parametrize.register_parametrization(conv, "weight", _WhitenedFilters(matrix))
    yield
    parametrize.remove_parametrizations(conv, "weight")
