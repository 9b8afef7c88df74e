"""W&B's real client, offline and against a mock API."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from evolens.commands.arguments import extract_configs
from evolens.core.runs import Run
from evolens.training import tracking, wandb_logger
from evolens.workflows.fit_cli import FitCLI
from tests.own_classes import get_interrupt_flags
from tests.runs import get_quick_fit_args, read_csv_rows
from tests.training.wandb_mocks import mock_api, read_offline_metric, read_offline_records


def read_media(run, pattern):
    (path,) = run.glob(f"wandb/offline-run-*/files/media/*/{pattern}")
    return path.read_text(encoding="utf-8")


def test_a_resumed_fit_is_one_run_with_all_its_results(evolens, parts, tmp_path):
    args, run = (*get_quick_fit_args(parts), "--wandb", "offline", "--out", "run"), tmp_path / "run"
    evolens(*args, *get_interrupt_flags("SIGINT"), code=130)
    evolens(*args)
    assert len({record.run_id for record in read_offline_records(run, "run")}) == 1
    assert [record.exit_code for record in read_offline_records(run, "exit")] == [1, 0]
    losses = [float(row["val_loss"]) for row in read_csv_rows(run / "history.csv")]
    assert read_offline_metric(run, "val_loss") == pytest.approx(losses)
    config = {
        i.key: i.value_json for record in read_offline_records(run, "config") for i in record.update
    }
    assert json.loads(config["model"])["init_args"]["genome"] == "C3,2,8 C3,2,8 F16"
    table = json.loads(read_media(run, "val_classes*"))
    assert [row[0] for row in table["data"]] == ["good", "scratch", "stain"]
    assert len(json.loads(read_media(run, "val_confusion*"))["data"]) == 9
    (model,) = (
        artifact for artifact in read_offline_records(run, "artifact") if artifact.type == "model"
    )
    assert [entry.path for entry in model.manifest.contents] == ["best.ckpt"]
    assert list(run.glob("tensorboard/events.*"))


@pytest.mark.parametrize("include_images", [False, True])
def test_images_are_uploaded_only_with_wandb_images(evolens, parts, tmp_path, include_images):
    untrained = (
        *get_quick_fit_args(parts, 1),
        "--model.lr",
        1e-9,
    )  # so that the report shows errors
    evolens(*untrained, "--wandb", "offline", "--out", "run", *["--wandb_images"] * include_images)
    assert ("data:image" in read_media(tmp_path / "run", "val_report*")) == include_images


def test_a_logging_error_does_not_stop_training(evolens, parts, tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise BrokenPipeError("its service has died")

    for method in ("log", "log_artifact"):
        monkeypatch.setattr(wandb_logger.import_wandb().Run, method, raise_error)
    captured = evolens(*get_quick_fit_args(parts), "--wandb", "offline", "--out", "run")
    assert captured.err.count("W&B failed") == 1
    assert len(read_csv_rows(tmp_path / "run/history.csv")) == 3
    assert "Trained" in captured.out


def test_a_bare_flag_means_online():
    assert FitCLI("fit", *extract_configs(["--wandb", "--out", "x"])).config.wandb == "online"


@pytest.fixture
def api(monkeypatch):
    """A mock API for this process. W&B reads its variables once, hence the teardowns."""
    wandb = wandb_logger.import_wandb()
    wandb.teardown()
    with mock_api() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
        wandb.teardown()


def call_after_epoch(monkeypatch, action):
    monkeypatch.setattr(Callback, "on_train_epoch_end", lambda *_: action())


def run_wandb_cli(command, cwd):
    """Run a `wandb ...` command line, expanding wildcards as a shell would."""
    args = []
    for token in shlex.split(command):
        args += sorted(cwd.glob(token)) if "*" in token else [token]
    subprocess.run([sys.executable, "-m", *args], cwd=cwd, check=True, timeout=120)


def get_uploaded_values(api, name):
    (rows,) = api.history.values()
    return [row[name] for row in rows if name in row]


def test_an_outage_ends_the_command_and_its_hint_uploads_the_rest(
    evolens, parts, tmp_path, api, monkeypatch
):
    wandb, lock_states = wandb_logger.import_wandb(), []
    finish = wandb.Run.finish

    def record_lock_and_finish(*args, **kwargs):
        with Run(tmp_path / "my run").acquire_lock():
            lock_states.append("unlocked")
        finish(*args, **kwargs)

    monkeypatch.setattr(wandb.Run, "finish", record_lock_and_finish)
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    call_after_epoch(monkeypatch, lambda: setattr(api, "is_down", True))
    captured = evolens(*get_quick_fit_args(parts), "--wandb", "--out", "my run")
    assert "Trained" in captured.out and lock_states == ["unlocked"]

    api.is_down = False
    run_wandb_cli(re.search("To upload the rest: (.*)", captured.err)[1], tmp_path)
    losses = [float(row["val_loss"]) for row in read_csv_rows(tmp_path / "my run/history.csv")]
    assert get_uploaded_values(api, "val_loss")[-3:] == pytest.approx(losses)


def test_the_finish_timeout_is_finite_by_default(tmp_path):
    with tracking.open_loggers(Run(tmp_path), "offline") as loggers:
        assert loggers[1].experiment.settings.finish_timeout == 60


def test_the_documented_sync_command_uploads_a_resumed_run(tmp_path, api):
    for values in ([1, 2], [3]):
        with tracking.open_loggers(Run(tmp_path / "runs/search"), "offline") as loggers:
            for value in values:
                loggers[1].log_metrics({"best_fitness": value}, step=value)
        time.sleep(1)  # the parts are ordered by their start time, in seconds
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text(encoding="utf-8")
    run_wandb_cli(re.search(r"^wandb sync [^#\n]*", page, re.MULTILINE)[0], tmp_path)
    assert get_uploaded_values(api, "best_fitness") == [1, 2, 3]
    assert [name for name, _ in api.calls].count("RunResumeStatus") == 2  # each part appends


def test_a_trial_that_the_server_stops_exits_with_0(evolens, parts, tmp_path, api, monkeypatch):
    def wait_for_stop():
        api.stop_requested = True
        time.sleep(120)

    monkeypatch.setenv("WANDB_SWEEP_ID", "s1")
    call_after_epoch(monkeypatch, wait_for_stop)
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        captured = evolens(*get_quick_fit_args(parts), "--wandb", "--out", "run")
    finally:
        signal.signal(signal.SIGINT, sigint_handler)
    assert "interrupted" in captured.err and "Trained" not in captured.out
