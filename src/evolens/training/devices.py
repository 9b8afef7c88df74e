"""Selection of the device, the precision and Lightning's cluster environment."""

import logging
import os
import shutil
import subprocess
from typing import Any, Literal, override

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from evolens.core.errors import UsageError

logger = logging.getLogger(__name__)


class _SrunEnvironment(SLURMEnvironment):
    """Also accepts `srun --ntasks N`. `validate_world_size` checks the task count instead."""

    @staticmethod
    @override
    def _validate_srun_variables() -> None:
        pass


def select_cluster_plugins(user_plugins: Any = None, *, distributed: bool = True) -> list[Any]:
    """Return the `plugins` argument for a Trainer, which every Trainer needs under Slurm.

    Lightning takes any process with SLURM_NTASKS for one rank of a DDP job, and raises or waits
    for the other ranks. That is true only for a task of a multi-task `srun` step: not for a batch
    script, a Dask worker or an evaluation.

    Args:
        user_plugins: None, one plugin or a list. A cluster environment among them is kept.
        distributed: Whether the Trainer may join processes that `srun` or `torchrun` started.
    """
    plugins = [*user_plugins] if isinstance(user_plugins, list) else [user_plugins]
    plugins = [plugin for plugin in plugins if plugin is not None]
    if any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return plugins
    if not distributed:
        return [*plugins, LightningEnvironment()]
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return plugins
    is_multi_task_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    return [*plugins, _SrunEnvironment() if is_multi_task_step else LightningEnvironment()]


def validate_world_size(trainer: Trainer) -> None:
    """Raise UsageError unless `srun` started exactly one task for each device of `trainer`."""
    environment = trainer._accelerator_connector.cluster_environment
    if not isinstance(environment, _SrunEnvironment):
        return
    if (task_count := environment.world_size()) != trainer.num_devices * trainer.num_nodes:
        raise UsageError(
            f"srun started {task_count} tasks, but --trainer.devices x --trainer.num_nodes is "
            f"{trainer.num_devices} x {trainer.num_nodes}: set --trainer.devices to the tasks "
            "per node and --trainer.num_nodes to the node count, or use `srun --ntasks 1`"
        )


def create_local_trainer(**options: Any) -> Trainer:
    """Create a Trainer that ignores the ranks of any `srun` or `torchrun` job around it."""
    plugins = select_cluster_plugins(options.pop("plugins", None), distributed=False)
    return Trainer(**options, plugins=plugins)


def select_device(accelerator: str = "auto") -> torch.device:
    """Return the first device that Lightning would train on for `--trainer.accelerator`."""
    try:
        trainer = create_local_trainer(accelerator=accelerator, devices=1, barebones=True)
    except (MisconfigurationException, ValueError) as error:
        raise UsageError(f"--trainer.accelerator {accelerator} cannot be used: {error}") from None
    return trainer.strategy.root_device


def get_process_rank() -> int:
    """Return this process's global DDP rank. Rank 0 writes the run directory."""
    rank: int = rank_zero_only.rank  # type: ignore[attr-defined]
    return rank


def select_precision(device: torch.device) -> Literal["32-true", "16-mixed", "bf16-mixed"]:
    """Return mixed precision on CUDA and on CPUs with native bfloat16; emulation is slower."""
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bf16-mixed"
    if device.type != "cuda":
        return "32-true"
    has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if has_native_bfloat16 else "16-mixed"


def configure_distributed_backend() -> None:
    """Make Gloo DDP's default backend for CUDA where torch has no NCCL, as on Windows."""
    if torch.distributed.is_available() and not torch.distributed.is_nccl_available():
        torch.distributed.Backend.default_device_backend_map["cuda"] = "gloo"


def warn_about_unusable_gpu() -> None:
    """Log a warning if the machine has an NVIDIA GPU that this build of torch cannot use."""
    if torch.accelerator.is_available() or not (nvidia_smi := shutil.which("nvidia-smi")):
        return
    if subprocess.run([nvidia_smi, "-L"], capture_output=True).stdout.startswith(b"GPU"):
        logger.warning(
            f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use. Install "
            "the build for its driver from https://pytorch.org/get-started/locally/"
        )
