"""The LightningModule that every network shares: step, metrics and optimizer."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, Timer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from evolens.core.card import CARD_KEY, Card, Task
from evolens.core.decision import Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import UsageError, require
from evolens.nets.base import Outputs
from evolens.training.batches import Batch
from evolens.training.datamodule import ImageData
from evolens.training.inference import predict
from evolens.training.losses import compute_losses
from evolens.training.metrics import ClassificationMetrics
from evolens.training.optim.adamw import AdamThenSGD, AdamW
from evolens.training.optim.schedule import ProgressLR, Schedule

_TASK_DESCRIPTIONS = {
    "multiclass": "has several classes",
    "multilabel": "has images with several labels",
    "anomaly": "has only good parts",
}


class Classifier(LightningModule):
    """Trains an image classifier. A subclass implements `network`.

    Args:
        lr: The peak learning rate.
        weight_decay: Decoupled weight decay. Biases and normalization layers have none.
        label_smoothing: The fraction of each label that is spread over all classes.
        schedule: The learning-rate schedule, which spans the whole training.
        sgd_after: The fraction of the training after which SGD replaces AdamW.
        ema: The decay of a moving average of the weights, which is then validated and saved.
        other_fault_weight: If set, each fault is learned against the normal class, and the faults
            that a faulty image is not labelled with, but may show, have this weight in the loss.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("multiclass", "multilabel")  # those it can learn
    card: Card
    net: nn.Module
    _last_lr: Tensor | float = 0.0

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        label_smoothing: float = 0.0,
        schedule: Schedule = "cosine",
        sgd_after: float | None = None,
        ema: float | None = None,
        other_fault_weight: float | None = None,
    ) -> None:
        super().__init__()
        require(lr > 0, "model.lr", "> 0", lr)
        require(weight_decay >= 0, "model.weight_decay", ">= 0", weight_decay)
        fractions = {"label_smoothing": label_smoothing, "sgd_after": sgd_after, "ema": ema}
        fractions["other_fault_weight"] = other_fault_weight
        for name, fraction in fractions.items():
            require(0 <= (fraction or 0) < 1, f"model.{name}", ">= 0 and < 1", fraction)
        # This also records the arguments of every subclass, which must be plain data.
        self.save_hyperparameters(logger=False)
        self.lr, self.weight_decay, self.label_smoothing = lr, weight_decay, label_smoothing
        self.schedule, self.sgd_after, self.ema = schedule, sgd_after, ema
        self.other_fault_weight = other_fault_weight

    def network(self, card: Card, fresh: bool) -> nn.Module:
        """Create the network. Download weights only if `fresh`: otherwise stored ones follow."""
        raise NotImplementedError

    @classmethod
    def check_task(cls, card: Card) -> None:
        """Raise `UsageError` unless the task of `card` is one of `tasks`."""
        if card.task not in cls.tasks:
            raise UsageError(
                f"the training data {_TASK_DESCRIPTIONS[card.task]}, and {cls.__name__} cannot "
                f"learn the task {card.task!r}: use `evolens fit --config auto.yaml`"
                + ", or add faulty images to the training data"
                * (card.task == "anomaly")
            )

    def build(self, card: Card, fresh: bool = True) -> None:
        """Create the network for the classes and the input size in `card`."""
        self.check_task(card)
        self.net, self.fresh = self.network(card, fresh), fresh
        self.net.to(memory_format=torch.channels_last)
        self.card = replace(card, parameters=sum(p.numel() for p in self.net.parameters()))

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(self, "net"):
            self.build(get_card(data))
        elif isinstance(data, ImageData) and stage != "predict":
            classes = get_card(data).classes
            if classes != self.card.classes:  # the label indices would mean other classes
                raise UsageError(
                    f"the data has the classes {classes}, expected {self.card.classes}"
                )
        self.train_loss = MeanMetric(nan_strategy="disable")  # the check would synchronize
        self.val_metrics = ClassificationMetrics("val", self.card)
        self.test_metrics = ClassificationMetrics("test", self.card)

    def forward(self, images: Tensor) -> Outputs:
        outputs: Outputs = self.net(images)
        return outputs

    def predict_frames(self, pixels: Pixels, needs_logits: bool = True) -> Predictions:
        """Return the outputs for calibration, for which cached features are precise enough.

        Without `needs_logits`, only the embedding is valid.
        """
        return predict(self.net, pixels)

    def compute_logits(self, batch: Batch) -> Tensor:
        """Return the logits of a training or validation step, `(batch_size, class_count)`."""
        return self.forward(batch.images).logits

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the scalar training loss."""
        return self._compute_label_loss(self.compute_logits(batch), batch.labels)

    def _compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        options = self.label_smoothing, self.other_fault_weight
        return compute_losses(logits, self.card, labels, *options).mean()

    def get_progress(self) -> float:
        """Return the completed fraction of the training, by steps or by `max_time`.

        Under DDP, every process must call it at the same point.
        """
        trainer = self.trainer
        progress = trainer.global_step / max(1, trainer.estimated_stepping_batches)
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
                elapsed = timer.time_elapsed()
                fraction = elapsed / max(1e-9, elapsed + remaining)
                progress = max(progress, trainer.strategy.broadcast(fraction))
        return progress

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.compute_loss(batch)
        self.train_loss.update(loss.detach(), torch.ones_like(loss))  # a float would be uploaded
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log_dict(self.val_metrics.update(self.compute_logits(batch), batch.labels))

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.log_dict(self.test_metrics.update(self(batch.images).logits, batch.labels))

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.forward(batch.images)

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ProgressLR):
                config.scheduler.step()  # a resumed training starts in the middle of its schedule

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        lr = optimizer.param_groups[0]["lr"]  # the scheduler changes it before the epoch's log
        self._last_lr = lr.clone() if isinstance(lr, Tensor) else lr

    def on_train_epoch_end(self) -> None:
        metrics = {"train_loss": self.train_loss.compute(), "lr": self._last_lr}
        self.log_dict(metrics, sync_dist=True)
        self.train_loss.reset()

    def create_optimizer(self) -> Optimizer:
        """Create the optimizer that `configure_optimizers` puts under the schedule."""
        trainable = [p for p in self.net.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        if (switch := self.sgd_after) is not None:
            return AdamThenSGD(groups, self.lr, lambda: self.get_progress() >= switch)
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        return AdamW(groups, self.lr, fused=not self.trainer.gradient_clip_val)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.create_optimizer()
        scheduler = ProgressLR(optimizer, self.schedule, self.get_progress)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def configure_callbacks(self) -> list[Callback]:
        return [EMAWeightAveraging(decay=self.ema)] if self.ema else []

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return the entries that, with the weights, make a checkpoint self-contained."""
        module_class = type(self)
        return {
            CARD_KEY: self.card.to_json(),
            "class_path": f"{module_class.__module__}.{module_class.__qualname__}",
            "hyper_parameters": {k: v for k, v in self.hparams.items() if not k.startswith("_")},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.get_checkpoint_metadata())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "net"):
            self.build(Card.from_json(checkpoint[CARD_KEY]), fresh=False)


def get_card(data: object) -> Card:
    """Return the card of the data module `data`."""
    if not isinstance(data, ImageData):
        raise UsageError(
            f"an Evolens model needs an ImageData as its data module, got {type(data).__name__}: "
            "derive yours from evolens.training.datamodule.ImageData and implement `read`, or "
            "wrap a torch Dataset in evolens.training.torch_dataset.TorchDatasetModule"
        )
    return replace(data.load().card, harmless_changes=data.get_harmless_changes())
