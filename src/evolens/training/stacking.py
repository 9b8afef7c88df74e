"""The weights of a blend, fitted to held-out logits."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from evolens.core.card import Card
from evolens.core.decision import Floats
from evolens.training.losses import compute_loss

_SHARE_STD = 0.25  # of the prior on a head's share of the blend, whose mean is an equal share
_SCALE_STD = 1.0  # of the prior on the factor that calibrates one head, whose mean is 1


def fit_weights(
    logits: Tensor, targets: Tensor, card: Card, group_count: int
) -> tuple[Tensor, Tensor, float]:
    """Fit a non-negative weight for each head. With few groups, their shares stay nearly equal.

    Args:
        logits: Shape `(head_count, image_count, class_count)`.
        targets: As `Batch.labels`.
        group_count: The number of independent images, which weighs the loss against the prior.

    Returns:
        The weights; each head's share, its weight over its own calibration factor; the log loss.
    """
    logits, count = logits.double(), len(logits)
    scales = torch.cat(
        [_fit_factors(x[None], targets, card, group_count, 1, _SCALE_STD)[0] for x in logits]
    )
    calibrated = logits * scales[:, None, None]
    shares, loss = _fit_factors(calibrated, targets, card, group_count, 1 / count, _SHARE_STD)
    return (shares * scales).float(), shares.float(), loss


def _fit_factors(
    logits: Tensor, targets: Tensor, card: Card, group_count: int, mean: float, std: float
) -> tuple[Tensor, float]:
    """Return the most probable factors under a normal prior, with a free bias, and their loss."""
    count, class_count = len(logits), logits.shape[2]
    loss = torch.zeros(())

    @torch.enable_grad()
    def compute_objective(values: Floats) -> tuple[float, Floats]:
        nonlocal loss
        factors, bias = (parameters := torch.tensor(values, requires_grad=True)).split(
            [count, class_count]
        )
        loss = compute_loss(torch.tensordot(factors, logits, 1) + bias, card, targets)
        prior = ((factors - mean) / std).square().sum() + (bias / 2).square().sum()
        objective = loss + prior / (2 * group_count)
        return objective.item(), torch.autograd.grad(objective, parameters)[0].numpy()

    initial = np.r_[np.full(count, float(mean)), np.zeros(class_count)]
    bounds = [(0, None)] * count + [(None, None)] * class_count
    optimum = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    return torch.tensor(optimum[:count]), loss.item()
