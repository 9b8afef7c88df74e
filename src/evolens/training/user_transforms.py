"""Applying a user's torchvision or imgaug transform to a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evolens.core.errors import EvolensError
from evolens.nets.base import convert_to_input

Transform = Callable[..., Any]


def apply_transform(transform: Transform, images: Tensor) -> Tensor:
    """Transform each of `images`, float NCHW in 0..255, with its own random parameters.

    An imgaug augmenter gets uint8 HWC arrays. Any other callable gets one uint8 CHW tensor.
    """
    pixels = images.to(torch.uint8)
    if hasattr(transform, "augment_images"):
        arrays = transform.augment_images(list(pixels.movedim(1, 3).cpu().numpy()))
        results = [torch.from_numpy(np.array(array)).movedim(2, 0) for array in arrays]
    else:
        try:
            results = [transform(image) for image in pixels]
        except TypeError as error:
            raise EvolensError(
                f"--data.transform must accept a uint8 CHW tensor ({error}): remove ToTensor and "
                "Normalize, since the network normalizes its own input"
            ) from error
    if len(shapes := {tuple(result.shape) for result in results}) > 1:
        raise EvolensError(f"--data.transform must return one shape, got {sorted(shapes)}")
    batch = convert_to_uint8(torch.stack(results), "--data.transform")
    return convert_to_input(batch.movedim(1, 3).contiguous().to(images.device))


def convert_to_uint8(images: Tensor, source: str) -> Tensor:
    """Scale float `images`, which torchvision keeps in 0..1. `source` names them in an error."""
    if not images.is_floating_point():
        return images
    low, high = map(float, images.aminmax())
    if not (low >= -0.01 and high <= 1.01):
        raise EvolensError(
            f"{source} must give uint8 images, or float images in 0..1, got values in "
            f"{low:.3g}..{high:.3g}: remove Normalize, since the network normalizes its own input"
        )
    return (255 * images.clamp(0, 1)).round().to(torch.uint8)
