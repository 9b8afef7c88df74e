"""Augmentation policies. Each takes a whole float NCHW batch in 0..255, on its device."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

Policy = Literal["digits", "objects", "tabs", "defects", "classic", "none"]
Strength = Tensor | float

_MAX_NOISE = 3  # grey levels
MIN_NOISY_SIDE = 64  # pixels; the reduction to a smaller input averages a sensor's noise away


def augment_batch(images: Tensor, policy: Policy, strength: Strength | None = 1.0) -> Tensor:
    """Transform each image at random. `strength` scales the policy; None or 0.0 disables it."""
    if policy == "none" or strength is None or not (isinstance(strength, Tensor) or strength):
        return images
    return _POLICIES[policy](images, strength).contiguous(memory_format=torch.channels_last)


def vary_sensor_noise(images: Tensor, strength: Strength = 1.0) -> Tensor:
    """Add noise to half of the images, and remove it from the others without blurring edges.

    A pretrained CNN responds strongly to noise. Without this, a head on its features fails when
    the camera's gain or the files' compression changes.
    """
    if min(images.shape[2:]) < MIN_NOISY_SIDE:
        return images
    level = _MAX_NOISE * strength * _sample_uniform(images, 1).view(-1, 1, 1, 1)
    # Shifted sums are three times as fast as `avg_pool2d` on so few channels.
    padded = F.pad(images, [1, 1, 1, 1], mode="replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    detail = images - (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    exponent = -(detail / (2 * (-level).relu() + 1e-3)).square()
    noise = detail * exponent.clamp(min=-20).exp()  # an underflow is seven times as slow
    return (images - noise + level.relu() * _sample_normal(images)).clamp(0, 255)


def _augment_digits(images: Tensor, strength: Strength) -> Tensor:
    """Rotate by up to 10 degrees, scale by up to 10% and translate by up to 1/14 of the side."""
    angle, scale, right, down = strength * _sample_uniform(images, 4)
    angle, scale = angle * math.radians(10), 1 + 0.1 * scale
    cos, sin = scale * angle.cos(), scale * angle.sin()
    return _warp_affine(images, [cos, -sin, right / 7, sin, cos, down / 7])


def _augment_objects(images: Tensor, strength: Strength) -> Tensor:
    """Flip horizontally, and translate by whole pixels, up to 1/28 of the side."""
    mirror, right, down = _sample_uniform(images, 3)
    zero, shift = torch.zeros_like(mirror), strength / 14
    matrix = [(zero + 1).copysign(mirror), zero, shift * right, zero, zero + 1, shift * down]
    return _warp_affine(images, matrix, mode="nearest")


def _augment_tabs(images: Tensor, strength: Strength) -> Tensor:
    """Vary the noise, and translate vertically by whole pixels, only into empty rows.

    Brightness, sharpness, direction, length and the position along the tab are the labels.
    """
    height = images.shape[2]
    peaks = images.amax(dim=(1, 3))
    low, high = peaks.aminmax(dim=1, keepdim=True)
    empty = (peaks < low + 0.15 * (high - low)).float()
    above, below = (rows.cumprod(dim=1).sum(dim=1) for rows in (empty, empty.flip(1)))
    up = (0.04 * strength * height * _sample_uniform(images, 1)[0]).round().clamp(-below, above)
    up *= (above > 0) & (below > 0)  # a part that touches an edge would be stretched
    rows = (torch.arange(height, device=images.device) + up.long()[:, None]).clamp(0, height - 1)
    return vary_sensor_noise(images.gather(2, rows[:, None, :, None].expand_as(images)), strength)


def _augment_defects(images: Tensor, strength: Strength) -> Tensor:
    """Flip, shrink, translate and relight, without cropping: a fault may lie at the edge."""
    flips, shifts, shrinks = _sample_uniform(images, 6).view(3, 2, -1)
    zooms = 1 + 0.25 * strength * shrinks.square()
    (x_scale, y_scale), (right, down) = zooms.copysign(flips), (zooms - 1) * shifts
    zero = torch.zeros_like(x_scale)
    images = _warp_affine(images, [x_scale, zero, right, zero, y_scale, down], "zeros")
    gamma, gain = _sample_uniform(images, 2)[..., None, None, None]
    relit: Tensor = (images / 255) ** (0.3 * strength * gamma).exp() * (0.2 * strength * gain).exp()
    return 255 * relit.clamp(max=1)


def _augment_classic(images: Tensor, strength: Strength) -> Tensor:
    """At 512 px: pad by 32, crop 448, and add noise of up to 20 grey levels to a fifth."""
    count, _, height, width = images.shape
    padded = vision.pad(images, [width // 16, height // 16])
    size = height * 7 // 8, width * 7 // 8
    rows, columns = (
        torch.randint(padded_side - side + 1, (count, 1), device=images.device)
        + torch.arange(side, device=images.device)
        for padded_side, side in zip(padded.shape[2:], size, strict=True)
    )
    image_indices = torch.arange(count, device=images.device)[:, None, None]
    crops: Tensor = padded.movedim(1, 3)[image_indices, rows[:, :, None], columns[:, None]]
    crops = crops.movedim(3, 1)
    noise_draw, deviation = torch.rand(2, count, 1, 1, 1, device=images.device)
    noise: Tensor = (noise_draw < 0.2) * 20 * strength * deviation * _sample_normal(crops)
    return (crops + noise).clamp(0, 255)


def _sample_uniform(images: Tensor, count: int) -> Tensor:
    """Return uniform samples in -1..1, with shape `(count, batch_size)`."""
    return 2 * torch.rand(count, len(images), device=images.device) - 1


def _sample_normal(images: Tensor) -> Tensor:
    """Like `randn_like`, which on a CPU is ten times as slow for channels-last images."""
    return torch.randn(images.movedim(1, 3).shape, device=images.device).movedim(3, 1)


def _warp_affine(
    images: Tensor, matrix: list[Tensor], padding: str = "border", mode: str = "bilinear"
) -> Tensor:
    """Resample `images` by the 6 entries of `F.affine_grid`'s matrix, each `(batch_size,)`."""
    count, _, height, width = images.shape
    x, y = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
        for side in (width, height)
    )
    # Broadcasting over planar coordinates is faster than the matrix product in `F.affine_grid`.
    x_gain, y_gain, offset = torch.stack(matrix, dim=1).view(count, 2, 3, 1, 1).unbind(2)
    grid = ((x_gain * x + offset) + y_gain * y[:, None]).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, mode, padding, align_corners=False)


_POLICIES: dict[Policy, Callable[[Tensor, Strength], Tensor]] = {
    "digits": _augment_digits,
    "objects": _augment_objects,
    "tabs": _augment_tabs,
    "defects": _augment_defects,
    "classic": _augment_classic,
}
