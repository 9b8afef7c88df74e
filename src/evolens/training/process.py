"""Process-wide setup for Lightning: log levels, warning filters, allocator and DDP backend."""

import logging
import warnings

from evolens.core.allocator import configure_allocator
from evolens.training.devices import configure_distributed_backend

_IGNORED_WARNINGS = (
    ".*isinstance\\(treespec, LeafSpec\\)",
    ".*module\\(s\\) in eval mode",  # frozen stages stay in eval mode
    ".*smaller than the logging interval",
    ".*this fit will run with no optimizer",  # a blend on frozen backbones needs none
    ".*`training_step` returned `None`",
    ".*GPU available but not used",
    ".*but have no logger configured",
    ".*callbacks used to create the checkpoint need to be provided",
    ".*The `srun` command is available",
)


def configure_process() -> None:
    """Prepare this process for training, and suppress the messages of a healthy run."""
    for logger_name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    configure_allocator()
    configure_distributed_backend()
