"""The loss of every task. `targets` is `Batch.labels`: class indices, or a label matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from evolens.core.card import Card


def compute_losses(
    logits: Tensor,
    card: Card,
    targets: Tensor,
    label_smoothing: float = 0.0,
    other_fault_weight: float | None = None,
) -> Tensor:
    """Return each image's loss, shape `(batch_size,)`.

    Args:
        logits: Shape `(batch_size, class_count)`.
        card: Supplies the normal class.
        targets: Class indices, for the cross-entropy; or booleans in the shape of `logits`, for
            the sum over the faults of the binary cross-entropy against the normal class.
        label_smoothing: The fraction of each label that is spread uniformly.
        other_fault_weight: If set, class indices with a normal class get the binary loss too,
            with this weight on the faults that a faulty image is not labelled with, and may show.
    """
    index, class_count = card.normal_index, logits.shape[1]
    weights, spread = torch.ones_like(logits, dtype=torch.float), label_smoothing / 2
    if targets.ndim == 1:
        if other_fault_weight is None or index is None:
            return F.cross_entropy(
                logits, targets, reduction="none", label_smoothing=label_smoothing
            )
        targets = targets[:, None] == torch.arange(class_count, device=targets.device)
        weights = weights.masked_fill(~(targets | targets[:, index, None]), other_fault_weight)
        spread = label_smoothing / class_count
    logits = logits.float()
    if index is not None:
        logits = logits - logits[:, index, None]
        weights[:, index].zero_()
    smoothed = targets.float() * (1 - label_smoothing) + spread
    losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
    return (weights * losses).sum(dim=1)


def compute_loss(logits: Tensor, card: Card, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean of `compute_losses`."""
    return compute_losses(logits, card, targets, smoothing).mean()


def compute_distillation_loss(logits: Tensor, card: Card, teacher_logits: Tensor) -> Tensor:
    """Return the mean cross-entropy of `logits` against the teacher's probabilities."""
    if card.task != "multilabel":
        return F.cross_entropy(logits, teacher_logits.softmax(dim=1))
    if (index := card.normal_index) is not None:
        teacher_logits = teacher_logits - teacher_logits[:, index, None]
    return compute_loss(logits, card, teacher_logits.sigmoid())


def flag_normal(card: Card, targets: Tensor) -> Tensor | None:
    """Return True for each image of the normal class; None if `card` has no such class."""
    if (index := card.normal_index) is None:
        return None
    return targets[:, index] if targets.ndim == 2 else targets == index
