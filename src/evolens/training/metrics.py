"""The metrics that Lightning's validation and test loops log."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassF1Score, MultilabelF1Score

from evolens.core.card import Card
from evolens.training.losses import compute_losses


class ClassificationMetrics(nn.Module):
    """`<prefix>_loss`, `<prefix>_top1` and `<prefix>_macro_f1`, of the uncalibrated logits."""

    def __init__(self, prefix: str, card: Card) -> None:
        super().__init__()
        self.prefix, self.card = prefix, card
        # Metrics, since Lightning's own mean rounds the image count across processes.
        self.loss, self.top1 = (MeanMetric(nan_strategy="disable") for _ in range(2))
        f1_class = MultilabelF1Score if card.task == "multilabel" else MulticlassF1Score
        self.macro_f1 = f1_class(len(card.classes), validate_args=False)

    def update(self, logits: Tensor, targets: Tensor) -> dict[str, Metric]:
        """Accumulate a batch, and return the metrics by name, for `log_dict`."""
        logits = logits.float()
        self.loss.update(compute_losses(logits, self.card, targets))
        predicted = logits.argmax(dim=1)
        if targets.ndim == 2:  # the verdict is right if it is any of the image's classes
            is_right = targets.gather(1, predicted[:, None])[:, 0]
            labels = torch.where(is_right, predicted, targets.int().argmax(dim=1))
        else:
            labels = targets
        self.top1.update((predicted == labels).float())
        if self.card.task == "multilabel":
            self.macro_f1.update(self._predict_matrix(logits).int(), targets.int())
        else:
            self.macro_f1.update(logits, labels)
        metrics = {"loss": self.loss, "top1": self.top1, "macro_f1": self.macro_f1}
        return {f"{self.prefix}_{name}": metric for name, metric in metrics.items()}

    def _predict_matrix(self, logits: Tensor) -> Tensor:
        if (index := self.card.normal_index) is None:
            return logits > 0
        present = logits > logits[:, index, None]
        present[:, index] = ~present.any(dim=1)
        return present
