"""The interface of every network: float NCHW images in 0..255 in, `Outputs` out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from evolens.core.card import Card
from evolens.evolution.genome import Shape

IMAGENET_MEAN, IMAGENET_STD = 0.45, 0.225  # over all channels, as fractions of 255


class Outputs(NamedTuple):
    """The tensors of `Predictions`.

    Attributes:
        logits: Shape `(batch_size, class_count)`.
        embedding: Shape `(batch_size, feature_count)`, for out-of-distribution detection.
        maps: Class activation maps, shape `(batch_size, class_count, rows, columns)`.
    """

    logits: Tensor
    embedding: Tensor
    maps: Tensor | None = None


class Normalize(nn.Module):
    """Normalizes by a fixed `mean` and `std`, given as fractions of 255."""

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean, self.std = 255 * mean, 255 * std

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def extra_repr(self) -> str:
        return f"{self.mean}, {self.std}"


class Standardize(nn.Module):
    """Normalizes each image by its own mean and standard deviation, which removes exposure."""

    def forward(self, images: Tensor) -> Tensor:
        centered = images - images.mean(dim=(1, 2, 3), keepdim=True)
        # The added gray level prevents a division by zero on a blank frame.
        return centered / torch.sqrt(centered.square().mean(dim=(1, 2, 3), keepdim=True) + 1)


def create_normalizer(mean_and_std: list[float] | None) -> nn.Module:
    """Return `Normalize` for `mean_and_std`, or `Standardize` if it is None."""
    return Normalize(*mean_and_std) if mean_and_std else Standardize()


def get_input_shape(card: Card) -> Shape:
    """Return the shape of one input image of the network that `card` describes."""
    preprocessing = card.preprocessing
    return Shape(preprocessing.channels, preprocessing.height, preprocessing.width)


def convert_to_input(frames: Tensor) -> Tensor:
    """Convert uint8 NHWC `frames` to float NCHW images, channels-last in memory."""
    return frames.float().permute(0, 3, 1, 2)
