"""Batches built by indexing decoded frames, without worker processes or collation."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evolens.core.decoding import Pixels
from evolens.data.frames import Frames
from evolens.nets.base import convert_to_input

_resident_pixels: dict[tuple[int, torch.device], Tensor] = {}


class Batch(NamedTuple):
    """The input of every step."""

    images: Tensor  # float, (batch_size, channels, height, width), in 0..255
    labels: Tensor  # class indices, (batch_size,); if multi-label, bool (batch_size, class_count)
    indices: Tensor  # each image's row in its split, (batch_size,)


@dataclass(frozen=True)
class Sampler:
    """Selects and orders the training images of an epoch, identically in every process."""

    labels: Tensor
    balance: float = 0.0
    fraction: float = 1.0
    seed: int = 0

    def __len__(self) -> int:
        return max(2, round(self.fraction * len(self.labels)))

    def sample_indices(
        self, epoch: int, weights: Tensor | None = None, count: int | None = None
    ) -> Tensor:
        """Draw by systematic sampling, so that each image's count is within 1 of its expectation.

        Args:
            epoch: Seeds the draw.
            weights: A factor on each image's probability, shape `(image_count,)`.
            count: The number of indices; by default `len(self)`.
        """
        count = count or len(self)
        generator = torch.Generator().manual_seed(self.seed * 100_003 + epoch)
        shuffled = torch.randperm(len(self.labels), generator=generator)
        if not self.balance and weights is None:
            return shuffled[:count]
        masses = self.labels.bincount()[self.labels].double() ** -self.balance
        edges = (masses if weights is None else masses * weights)[shuffled].cumsum(0)
        offsets = torch.randperm(count, generator=generator) + 0.5
        return shuffled[torch.searchsorted(edges, offsets * (edges[-1] / count))]


@dataclass
class Batches:
    """One process's shard of a split, as batches on `device`.

    With a sampler, all batches of all shards have the same size and count, since DDP and CUDA
    graphs need that; the first images of an epoch pad its end. Without one, the shards hold each
    image once, in order.

    Args:
        size: The maximum batch size.
        shard: This process's rank, and the world size.
        transform: Takes a batch's images, and the augmentation strength as a scalar tensor, which
            is None where the strength is 0.
    """

    frames: Frames
    size: int
    device: torch.device
    shard: tuple[int, int] = (0, 1)
    image_sampler: Sampler | None = None  # Lightning expects a torch Sampler in `sampler`
    get_epoch: Callable[[], int] = int
    transform: Callable[[Tensor, Tensor | None], Tensor] = lambda images, _: images
    get_strength: Callable[[], float] = float

    def __post_init__(self) -> None:
        targets = self.frames.targets
        dtype = torch.long if targets.ndim == 1 else torch.bool
        self._labels = torch.tensor(targets, dtype=dtype, device=self.device)
        self._strength = torch.zeros((), device=self.device)
        self._pixels = _get_resident_pixels(self.frames.pixels, self.device)

    def __len__(self) -> int:
        rank, world_size = self.shard
        if self.image_sampler is None:
            return ceil(len(range(rank, len(self.frames), world_size)) / self.size)
        image_count = ceil(len(self.image_sampler) / world_size)
        return max(1, min(ceil(image_count / self.size), image_count // 2))  # batch norm needs 2

    def __iter__(self) -> Iterator[Batch]:
        rank, world_size = self.shard
        if not len(self):
            return
        if self.image_sampler is None:
            order = torch.arange(len(self.frames))
        else:
            order = self.image_sampler.sample_indices(self.get_epoch())
            batch_count = len(self) * world_size
            order = order[torch.arange(ceil(len(order) / batch_count) * batch_count) % len(order)]
        yield from self._load_batches(order[rank::world_size], len(self))

    def _load_batches(self, order: Tensor, batch_count: int) -> Iterator[Batch]:
        if self._pixels is not None:
            order = order.to(self.device)
        for indices in order.tensor_split(batch_count):
            strength = self.get_strength()
            yield self._load_batch(indices, self._strength.fill_(strength) if strength else None)

    def _load_batch(self, indices: Tensor, strength: Tensor | None) -> Batch:
        if self._pixels is None:
            pixels = torch.from_numpy(np.asarray(self.frames.pixels[indices.numpy()]))
            pixels, indices = pixels.to(self.device), indices.to(self.device)
        else:
            pixels = self._pixels[indices]
        images = self.transform(convert_to_input(pixels), strength)
        return Batch(images, self._labels[indices], indices)


def _get_resident_pixels(pixels: Pixels, device: torch.device) -> Tensor | None:
    """Return the GPU's copy of `pixels`, uploaded once and kept for the array's lifetime."""
    key = id(pixels), device
    if key not in _resident_pixels:
        free_bytes = torch.accelerator.get_memory_info(device)[0] if device.type == "cuda" else 0
        if pixels.nbytes >= free_bytes / 4:
            return None
        _resident_pixels[key] = torch.tensor(pixels, device=device)
        weakref.finalize(pixels, _resident_pixels.pop, key)
    return _resident_pixels[key]
