"""Muon (Jordan et al., 2024): momentum with an orthogonalized update, for hidden weights.

torch.optim.Muon takes no convolutions, and computes in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from evolens.training.optim.adamw import AdamW

_MOMENTUM = 0.8
_UPDATE_RMS = 0.4  # an update's root mean square divided by lr, so that AdamW's rates apply
_MAX_PADDED_COLUMNS = 4096


class Muon(AdamW):
    """Muon for `hidden_weights`, and AdamW for the other parameters of `net`."""

    def __init__(
        self, net: nn.Module, hidden_weights: list[nn.Parameter], lr: float, weight_decay: float
    ) -> None:
        excluded = set(hidden_weights)
        others = [p for p in net.parameters() if p not in excluded]
        groups: list[dict[str, Any]] = [  # checkpoints depend on this order
            {"params": hidden_weights, "weight_decay": weight_decay},
            {"params": [p for p in others if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__(groups, lr)
        self._step_supports_amp_scaling = False  # so that GradScaler skips an overflowed step

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        group = self.param_groups[0]
        if weights := [weight for weight in group["params"] if weight.grad is not None]:
            self._update_hidden_weights(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def _update_hidden_weights(self, weights: list[Any], lr: Tensor, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        # The result is independent of the column order, and this one needs no copy.
        matrices = [gradient.movedim(1, -1).flatten(1) for gradient in gradients]
        for weight, update in zip(weights, orthogonalize_matrices(matrices, lr), strict=True):
            target = weight.movedim(1, -1)
            scale = _UPDATE_RMS * weight.numel() ** 0.5
            target.sub_(update.unflatten(1, target.shape[1:]), alpha=scale)
            weight.grad = None  # AdamW skips parameters without a gradient


def orthogonalize_matrices(matrices: Sequence[Tensor], norm: Tensor) -> list[Tensor]:
    """Return each matrix with its singular values equalized and a Frobenius norm of `norm`.

    Matrices of one shape are processed as a batch. On an accelerator, where a kernel launch costs
    more than the arithmetic, all small ones are: zero padding does not change the result.
    """
    is_tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    wide = [m.T if tall else m for m, tall in zip(matrices, is_tall, strict=True)]
    buckets = defaultdict(list)
    for index, matrix in enumerate(wide):
        is_padded = not matrix.is_cpu and matrix.shape[1] <= _MAX_PADDED_COLUMNS
        buckets[None if is_padded else matrix.shape].append(index)
    results = {}
    for indices in buckets.values():
        shapes = [wide[index].shape for index in indices]
        batch = norm.new_zeros(len(indices), *map(max, zip(*shapes, strict=True)))
        for padded, index, (rows, columns) in zip(batch, indices, shapes, strict=True):
            padded[:rows, :columns] = wide[index]
        batch = _normalize_batch(_iterate_newton_schulz(_normalize_batch(batch, 1.0)), norm)
        for padded, index, (rows, columns) in zip(batch, indices, shapes, strict=True):
            results[index] = padded[:rows, :columns]
    return [results[index].T if tall else results[index] for index, tall in enumerate(is_tall)]


def _normalize_batch(batch: Tensor, norm: Tensor | float) -> Tensor:
    return batch.mul_(norm / (torch.linalg.matrix_norm(batch, keepdim=True) + 1e-12))


def _iterate_newton_schulz(batch: Tensor) -> Tensor:
    """Move the singular values of wide, unit-norm matrices towards 1."""
    x = batch.half() if batch.is_cuda else batch
    for _ in range(3):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.to(batch.dtype)
