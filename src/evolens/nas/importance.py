"""Importance sampling: a final training draws the images with large gradients more often."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from math import ceil

import torch
from torch import Tensor

from evolens.training.batches import Batch, Batches

_MIN_WEIGHT, _MAX_WEIGHT = 0.3, 4  # sampling rates, relative to uniform sampling
# 1 would make the gradient unbiased; a remaining bias towards hard images converges sooner.
_CORRECTION_EXPONENT = 0.5


class ImportanceWeights:
    """Each training image's latest gradient magnitude, and its current sampling weight."""

    def __init__(self, image_count: int, device: torch.device) -> None:
        self.magnitudes = torch.ones(image_count, device=device)
        self.weights = torch.ones(image_count, device=device)

    def observe_batch(self, indices: Tensor, logits: Tensor, loss: Tensor) -> None:
        """Record each image's gradient of `loss` at `logits`, and correct it for its weight."""
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        self.magnitudes[indices] = len(indices) * gradient.float().abs().amax(dim=1).nan_to_num()
        factors = self.weights[indices, None] ** -_CORRECTION_EXPONENT
        factors = (factors / factors.mean()).to(logits.dtype)
        logits.register_hook(lambda gradient: gradient * factors)

    def update_weights(self) -> Tensor:
        """Recompute the sampling weights from the magnitudes, and return them on the CPU."""
        ratios = self.magnitudes / self.magnitudes.mean().clamp(min=1e-12)
        self.weights = (_MIN_WEIGHT + (1 - _MIN_WEIGHT) * ratios).clamp(max=_MAX_WEIGHT)
        return self.weights.cpu()


@dataclass(kw_only=True)
class ImportanceBatches(Batches):
    """Training batches for one process. The first epoch is sampled as usual, to score the images.

    A later epoch has `_MAX_WEIGHT` rounds with fresh weights, so a round rarely repeats an image.
    """

    importance: ImportanceWeights

    @classmethod
    def from_batches(cls, batches: Batches, importance: ImportanceWeights) -> ImportanceBatches:
        arguments = {field.name: getattr(batches, field.name) for field in fields(batches)}
        return cls(**arguments, importance=importance)

    def __iter__(self) -> Iterator[Batch]:
        sampler, epoch = self.image_sampler, self.get_epoch()
        if sampler is None or epoch == 0:
            yield from super().__iter__()
            return
        batch_size = ceil(len(sampler) / len(self))
        for round_index, batch_indices in enumerate(torch.arange(len(self)).chunk(_MAX_WEIGHT)):
            order = sampler.sample_indices(
                _MAX_WEIGHT * epoch + round_index,
                self.importance.update_weights(),
                batch_size * len(batch_indices),
            )
            yield from self._load_batches(order, len(batch_indices))
