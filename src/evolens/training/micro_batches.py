"""Splitting each training batch into micro-batches, whose gradients are accumulated."""

from collections.abc import Iterator

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from evolens.training.batches import Batch, Batches

MIN_MICRO_BATCH_SIZE = 2  # batch normalization needs two images


class MicroBatches:
    """Yields each of `batches` as `count` micro-batches, whose sizes differ by at most one."""

    def __init__(self, batches: Batches, count: int) -> None:
        self.batches, self.count = batches, count
        self.loss_weight = 1.0  # the current micro-batch's size over the mean size

    def __len__(self) -> int:
        return len(self.batches) * self.count

    def __iter__(self) -> Iterator[Batch]:
        for images, labels, indices in self.batches:
            # Only a batch that is too small for `count` micro-batches repeats an image.
            size = max(len(labels), MIN_MICRO_BATCH_SIZE * self.count)
            rows = torch.arange(size, device=labels.device) % len(labels)
            for micro_rows in rows.tensor_split(self.count):
                self.loss_weight = len(micro_rows) * self.count / size
                yield Batch(images[micro_rows], labels[micro_rows], indices[micro_rows])


class MicroBatchWeighting(Callback):
    """Gives every image the same weight; Lightning gives every micro-batch the same weight."""

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if isinstance(loader := trainer.train_dataloader, MicroBatches):
            loss.register_hook(lambda gradient: gradient * loader.loss_weight)
