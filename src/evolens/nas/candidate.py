"""The LightningModule and the data module that train one candidate of a search."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from evolens.nas.importance import ImportanceBatches, ImportanceWeights
from evolens.training.batches import Batch, Batches
from evolens.training.datamodule import ImageData
from evolens.training.genome import GenomeClassifier
from evolens.training.losses import compute_distillation_loss
from evolens.training.micro_batches import MicroBatches

_DISTILLATION_TEMPERATURE = 2
_FADE_INTERVAL = 0.65, 0.92  # the training progress at which the fade starts and ends
_UNTIMED_STEPS = 3  # these select kernels and allocate memory


class Candidate(GenomeClassifier):
    """Logs nothing. Its schedule follows the steps or the time limit, whichever is further."""

    start_time, time_limit = 0.0, math.inf  # seconds, by `time.monotonic`
    teacher_logits: Tensor | None = None  # (image_count, class_count)
    importance: ImportanceWeights | None = None
    image_count = 0  # trained on so far
    seconds_per_image = math.nan  # measured when the training ends

    def setup(self, stage: str) -> None:
        """Skip the metrics."""

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.teacher_logits is not None:
            self.teacher_logits = self.teacher_logits.to(self.device)

    def compute_loss(self, batch: Batch) -> Tensor:
        logits, temperature = self.compute_logits(batch), _DISTILLATION_TEMPERATURE
        loss = self._compute_label_loss(logits, batch.labels)
        if self.teacher_logits is not None:
            teacher_logits = self.teacher_logits[batch.indices] / temperature
            soft_loss = compute_distillation_loss(logits / temperature, self.card, teacher_logits)
            loss = (temperature**2 * soft_loss + loss) / 2
        if self.importance:
            self.importance.observe_batch(batch.indices, logits, loss)
        return loss

    def get_progress(self) -> float:
        return max(super().get_progress(), (time.monotonic() - self.start_time) / self.time_limit)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.global_step in (0, _UNTIMED_STEPS):
            self._timer_start = self._read_clock(), self.image_count
        self.image_count += len(batch.labels)
        self.trainer.should_stop = self.get_progress() >= 1

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.compute_loss(batch)

    def on_train_epoch_end(self) -> None:
        """Skip the logging."""

    def on_train_end(self) -> None:
        start_time, start_count = self._timer_start
        seconds = self._read_clock() - start_time
        self.seconds_per_image = seconds / (self.image_count - start_count)

    def _read_clock(self) -> float:
        """Return `time.monotonic()` once the device has run all queued kernels."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.monotonic()


class FadingData(ImageData):
    """Fades the augmentation out, so that a training ends on unmodified images."""

    importance: ImportanceWeights | None = None  # enables importance sampling

    def train_dataloader(self) -> Batches | MicroBatches:
        batches = super().train_dataloader()
        if self.importance and isinstance(batches, Batches):
            return ImportanceBatches.from_batches(batches, self.importance)
        return batches

    def get_strength(self) -> float:
        progress = self.trainer.lightning_module.get_progress()  # type: ignore[union-attr, operator]
        return self.strength * float(np.interp(progress, _FADE_INTERVAL, (1, 0)))
