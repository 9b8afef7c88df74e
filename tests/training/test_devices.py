"""Slurm, simulated by the variables that Slurm 22.05 sets, and the choice of DDP's backend."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from evolens.training.devices import configure_distributed_backend, select_cluster_plugins
from tests.runs import get_quick_fit_args, read_csv_rows

SBATCH = {
    "SLURM_JOB_ID": "1",
    "SLURM_JOB_NAME": "job.sh",
    "SLURM_NNODES": "1",
    "SLURM_NODEID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
PER_NODE = {"SLURM_NTASKS_PER_NODE": "2"}


@pytest.fixture
def set_variables(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


def get_cluster_environment(user_plugins=None):
    plugins = select_cluster_plugins(user_plugins)
    trainer = Trainer(accelerator="cpu", devices=2, barebones=True, plugins=plugins)
    return trainer.strategy.cluster_environment


def test_fit_test_and_export_run_in_a_batch_script(evolens, parts, tmp_path, set_variables):
    set_variables(SBATCH)
    evolens(*get_quick_fit_args(parts), "--out", "run")
    evolens("test", "run")
    evolens("export", "run")
    assert (tmp_path / "run/model.onnx").is_file()


@pytest.mark.parametrize("variables", [SBATCH, SRUN], ids=["sbatch", "srun"])
def test_candidates_train_under_slurm(
    evolens, parts, tmp_path, inline_jobs, set_variables, variables
):
    set_variables(variables)
    flags = "--generations 1 --population 2 --short_images 32 --final_epochs 1 --playoff 0"
    evolens("search", *flags.split(), "--strengths=[0]", "--data.root", parts, "--out", "run")
    assert read_csv_rows(tmp_path / "run/front.csv")
    assert '"failed"' not in (tmp_path / "run/journal.jsonl").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("variables", "is_external"),
    [
        (SBATCH, False),
        (SBATCH | PER_NODE, False),
        (SRUN | {"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}, False),
        (SRUN | {"SLURM_JOB_NAME": "bash"}, False),
        (SRUN, True),
        (SRUN | PER_NODE, True),
    ],
)
def test_ddp_starts_its_processes_unless_srun_has(set_variables, variables, is_external):
    set_variables(variables)
    assert get_cluster_environment().creates_processes_externally == is_external


def test_torchrun_and_the_users_environment_take_precedence(set_variables):
    set_variables(SRUN)
    user_environment = LightningEnvironment()
    assert get_cluster_environment(user_environment) is user_environment
    set_variables({"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"})
    assert isinstance(get_cluster_environment(), TorchElasticEnvironment)


def test_more_srun_tasks_than_devices_is_a_usage_error(evolens, parts, tmp_path, set_variables):
    set_variables(SRUN)
    captured = evolens(*get_quick_fit_args(parts), "--trainer.devices", 1, "--out", "run", code=2)
    assert "srun started 2 tasks" in captured.err
    assert not (tmp_path / "run/config.yaml").exists()


def test_cuda_ddp_uses_gloo_without_nccl(monkeypatch):
    monkeypatch.setitem(torch.distributed.Backend.default_device_backend_map, "cuda", "nccl")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    configure_distributed_backend()
    strategy = DDPStrategy(
        parallel_devices=[torch.device("cuda", 0)], cluster_environment=LightningEnvironment()
    )
    assert strategy._get_process_group_backend() == "gloo"
