"""W&B's own agent, against a mock of its API."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import yaml

from evolens.commands.sweep import build_sweep_config
from tests.runs import read_csv_rows
from tests.training.wandb_mocks import mock_api


def test_an_agent_runs_two_trials_in_a_row(parts, tmp_path):
    trials = [
        {"model.lr": lr, "model.variant": "b0", "data.strength": 0.5} for lr in (0.002, 0.004)
    ]
    flags = "--data.size 32 --model.pretrained false --model.frozen 0 --trainer.max_epochs 1"
    command = [sys.executable, "-m", "evolens", "sweep", "tabs", "--count", "2", *flags.split()]
    with mock_api(trials) as api:
        env = os.environ | api.env | {"EVOLENS_CACHE": str(tmp_path / "cache")}
        subprocess.run(
            [*command, "--data.root", parts], cwd=tmp_path, env=env, check=True, timeout=240
        )
    sweep = yaml.safe_load(api.sweep)
    assert (sweep["method"], sweep["early_terminate"]["type"]) == ("bayes", "hyperband")
    assert "data.size" not in sweep["parameters"]
    for index, trial in enumerate(trials):
        run, metric = tmp_path / f"runs/sweep-s1/trial{index}", sweep["metric"]["name"]
        settings = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
        assert settings["model"]["init_args"]["lr"] == trial["model.lr"]
        uploaded = [row[metric] for row in api.history[run.name] if metric in row]
        assert uploaded == pytest.approx(
            [float(row[metric]) for row in read_csv_rows(run / "history.csv")]
        )
        assert not (run / ".unfinished").exists()  # though the mock rejects every upload


@pytest.mark.parametrize("name", ["tabs", "search"])
def test_a_sweeps_values_are_settings(name):
    for position, bound in ((0, "min"), (-1, "max")):
        flags = [
            f"--{key}={values['values'][position] if 'values' in values else values[bound]}"
            for key, values in build_sweep_config(name, [])["parameters"].items()
        ]
        assert (
            build_sweep_config(name, flags)["parameters"] == {}
        )  # it would reject an invalid flag


def test_trials_on_windows_do_not_use_a_bare_python(monkeypatch):
    assert build_sweep_config("search", [])["command"][:4] == [
        "python",
        "-m",
        "${program}",
        "search",
    ]
    monkeypatch.setattr("evolens.commands.sweep.sys", SimpleNamespace(platform="win32"))
    assert build_sweep_config("search", [])["command"][:2] == ["evolens", "search"]


@contextmanager
def start_sweep(directory, trial_script, trial_count):
    """Yield a `sweep` process whose trials run the Python source `trial_script`."""
    sweep_config = {
        "command": ["python", "-c", trial_script, "search", "${args}"],
        "method": "random",
        "parameters": {"seed": {"values": [0, 1]}},
    }
    (directory / "sweep.yaml").write_text(yaml.safe_dump(sweep_config))
    script = (
        "import sys, evolens.cli, wandb.wandb_agent\n"
        "wandb.wandb_agent.Agent.POLL_INTERVAL = 0.1\n"
        "sys.exit(evolens.cli.main())"
    )
    command = [sys.executable, "-c", script, "sweep", "sweep.yaml", f"--count={trial_count}"]
    with mock_api([{"seed": 0}] * trial_count) as api:
        options = {"cwd": directory, "env": os.environ | api.env, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.mark.parametrize("trial_count", [1, 30])
def test_failing_trials_fail_the_sweep(tmp_path, trial_count):
    with start_sweep(tmp_path, "raise SystemExit(1)", trial_count) as process:
        assert "the agent of sweep s1 aborted" in process.communicate(timeout=200)[1]
    assert process.returncode == 1


def test_an_interrupted_sweep_exits_with_its_signal(tmp_path):
    trial_script = "import time; open('started', 'w'); time.sleep(200)"
    with start_sweep(tmp_path, trial_script, 2) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.terminate()
        process.communicate(timeout=100)
    assert process.returncode == 128 + signal.SIGTERM
