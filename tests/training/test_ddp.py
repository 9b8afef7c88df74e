"""Two CPU processes, through each entry point."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from evolens.core.runs import Run
from evolens.data.stored import StoredData
from evolens.training import checkpoints
from evolens.training.inference import predict
from tests.own_classes import get_interrupt_flags
from tests.runs import get_quick_fit_args, read_csv_rows, read_metrics, read_splits
from tests.training.test_devices import SRUN

ROOT = Path(__file__).parents[2]
TWO_CPUS = ("--trainer.accelerator", "cpu", "--trainer.devices", 2)


def run_program(entry, *args, cwd, exit_code=0, variables=()):
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "src")])
    env = os.environ | {"PYTHONPATH": python_path} | dict(variables)
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    command = [str(token) for token in (*entry, *args)]
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)
    assert process.returncode == exit_code, process.stderr
    for unexpected in ("Traceback", "Warning", "[W", "Gloo"):
        assert unexpected not in process.stderr + process.stdout
    return process


def test_two_processes_stop_resume_and_count_each_image_once(evolens, parts, tmp_path):
    args = (*get_quick_fit_args(parts), *TWO_CPUS, *get_interrupt_flags("SIGTERM"))
    script = Path(sys.executable).with_name("evolens")
    run_program([script], *args, cwd=tmp_path, exit_code=143)
    resumed = run_program([sys.executable, "-m", "src.cli"], *args, cwd=tmp_path)
    assert resumed.stderr.count("Resuming") == resumed.stderr.count("Epoch 3/3") == 1
    assert resumed.stdout.count("Trained") == 1
    (run,) = (tmp_path / "runs").iterdir()
    assert len(list(run.glob("tensorboard/events.*"))) == 2  # one for each start

    splits = list(read_splits(run).values())
    steps = checkpoints.read_checkpoint(run / "last.ckpt")["global_step"]
    assert steps == 3 * -(-splits.count("train") // 16)  # eight images for each process
    evolens("test", "--ckpt_path", run / "best.ckpt", *TWO_CPUS)
    assert read_metrics(run)["count"] == splits.count("test")
    module = checkpoints.load_module(run / "last.ckpt")
    val = StoredData(Run(run)).load_frames(module.card, "val")
    logits = torch.tensor(predict(module.net, val.pixels).logits)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(val.labels)).item()
    assert float(read_csv_rows(run / "history.csv")[-1]["val_loss"]) == pytest.approx(
        loss, rel=1e-3
    )


def test_two_processes_from_a_windows_launcher_are_one_wandb_run(parts, tmp_path):
    with zipfile.ZipFile(launcher := tmp_path / "evolens.exe", "w") as archive:  # as pip builds it
        archive.writestr("__main__.py", "import sys, evolens.cli; sys.exit(evolens.cli.main())")
    args = (*get_quick_fit_args(parts, 1), *TWO_CPUS, "--wandb", "offline", "--out", "run")
    run_program([sys.executable, launcher], *args, cwd=tmp_path)
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1


def test_two_srun_tasks_train_one_model(parts, tmp_path):
    args = (*get_quick_fit_args(parts, 1), *TWO_CPUS, "--out", "run")
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}

    def run_task(rank):
        variables = SRUN | address | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        return run_program(
            [sys.executable, "-m", "evolens"], *args, cwd=tmp_path, variables=variables
        )

    with ThreadPoolExecutor(2) as executor:
        processes = list(executor.map(run_task, "01"))
    assert ["Trained" in process.stdout for process in processes] == [True, False]
    train_count = list(read_splits(tmp_path / "run").values()).count("train")
    checkpoint = checkpoints.read_checkpoint(tmp_path / "run/last.ckpt")
    assert checkpoint["global_step"] == -(-train_count // 16)
