"""Gradient accumulation, where a batch's activations would not fit in memory."""

import logging
from copy import deepcopy
from math import ceil

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from evolens.training.datamodule import ImageData
from evolens.training.micro_batches import MIN_MICRO_BATCH_SIZE
from evolens.training.module import Classifier

logger = logging.getLogger(__name__)

_HOST_ACTIVATION_BYTES = 3 * 2**30  # larger micro-batches are no faster on a CPU


def configure_accumulation(trainer: Trainer, module: Classifier, data: ImageData) -> None:
    """Split `data`'s batches to fit in memory. The images per optimizer step stay the same."""
    if type(data).train_dataloader is not ImageData.train_dataloader:
        return  # a user's loader would ignore `micro_batch_count`
    batch_size = min(data.batch_size, len(data.load().splits["train"]))
    max_size = estimate_max_batch_size(module, trainer.strategy.root_device)
    data.micro_batch_count = count = compute_micro_batch_count(batch_size, max_size)
    trainer.accumulate_grad_batches *= count
    if count > 1:
        logger.info(
            f"To fit in memory, each batch of {batch_size} is accumulated over {count} "
            f"micro-batches of at most {ceil(batch_size / count)} images."
        )


def compute_micro_batch_count(batch_size: int, max_size: int) -> int:
    """Return the fewest micro-batches of at most `max_size` images that make up a batch."""
    return max(1, min(ceil(batch_size / max(1, max_size)), batch_size // MIN_MICRO_BATCH_SIZE))


def estimate_max_batch_size(module: Classifier, device: torch.device) -> int:
    """Return how many images' activations fit in the memory budget of `device`."""
    budget_bytes = _HOST_ACTIVATION_BYTES
    if device.type == "cuda":
        # Half of the total memory, not the free memory: all DDP processes must get one result.
        budget_bytes = torch.accelerator.get_memory_info(device)[1] // 2
    return budget_bytes // max(1, _measure_bytes_per_image(module))


def _measure_bytes_per_image(module: Classifier) -> int:
    """Return the size of the activations that a forward pass saves for the backward pass."""
    net, preprocessing = deepcopy(module.net).train(), module.card.preprocessing
    saved_tensors: dict[int, Tensor] = {}  # by storage address

    def record_tensor(tensor: Tensor) -> None:
        saved_tensors[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: _)
    with torch.random.fork_rng([]), hooks:
        net(torch.zeros(2, preprocessing.channels, preprocessing.height, preprocessing.width))
    for weight in net.parameters():
        saved_tensors.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values()) // 2
