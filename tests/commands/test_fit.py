"""Resuming, continuing and never overwriting."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from evolens.core.runs import Run
from evolens.training import accumulation, checkpoints
from tests.commands.test_export import SEARCH_FLAGS
from tests.own_classes import get_interrupt_flags
from tests.runs import (
    draw_parts,
    get_quick_fit_args,
    read_contents,
    read_csv_rows,
    read_metrics,
    read_splits,
)


def read_settings(run):
    return yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))


def read_epochs(run):
    return [int(row["epoch"]) for row in read_csv_rows(run / "history.csv")]


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_the_same_command_resumes(evolens, parts, finished_run, tmp_path, name, code):
    args, run = (*get_quick_fit_args(parts), *get_interrupt_flags(name)), tmp_path / "runs/mnist"
    assert "the same command resumes" in evolens(*args, code=code).err
    assert read_epochs(run) == [1]
    assert not list(run.glob("*.partial"))
    assert "Resuming" in evolens(*args).err
    assert [path.name for path in run.parent.iterdir()] == ["mnist"]
    assert read_csv_rows(run / "history.csv") == read_csv_rows(finished_run / "history.csv")


def test_an_interrupted_run_resumes_after_a_move_but_not_as_another(evolens, parts, tmp_path):
    evolens(*get_quick_fit_args(parts), *get_interrupt_flags("SIGINT"), "--out", "a", code=130)
    run = (tmp_path / "a").rename(tmp_path / "b")
    captured = evolens(*get_quick_fit_args(parts), "--model.lr", 0.1, "--out", run, code=1)
    assert "differs in --model.lr" in captured.err
    evolens("fit", "--ckpt_path", run / "last.ckpt")
    assert read_epochs(run) == [1, 2, 3]
    assert not Run(run).unfinished.exists()


def test_a_finished_run_is_never_overwritten(evolens, parts, run_copy):
    before = read_contents(run_copy)
    for flags in ((), ("--model.lr", 0.1), ("--model.lr", 0.1, "--max_escape", 0.2)):
        assert (
            "another --out"
            in evolens(*get_quick_fit_args(parts), *flags, "--out", run_copy, code=1).err
        )
    assert "has finished" in evolens("fit", "--ckpt_path", run_copy / "last.ckpt", code=1).err
    assert read_contents(run_copy) == before


def test_the_default_directory_is_numbered(evolens, parts):
    evolens(*get_quick_fit_args(parts, 1))
    assert "runs/mnist-2" in evolens(*get_quick_fit_args(parts, 1)).out


def test_a_new_lr_starts_a_fresh_schedule(evolens, finished_run, tmp_path):
    start = ("--config", "mnist.yaml", "--ckpt_path", finished_run / "best.ckpt")
    evolens("fit", *start, "--model.lr", 0.0005, "--model.schedule", "constant", "--out", "on")
    rows = read_csv_rows(tmp_path / "on/history.csv")
    assert [float(row["lr"]) for row in rows] == pytest.approx([0.0005] * 3)
    assert float(rows[0]["val_top1"]) > 0.9  # from the stored weights
    assert read_settings(tmp_path / "on")["data"]["init_args"]["batch_size"] == 8  # as stored
    assert read_splits(tmp_path / "on") == read_splits(finished_run)


def test_more_epochs_continue_the_schedule(evolens, finished_run, tmp_path):
    flags = ("--trainer.max_epochs", 4, "--checkpoint_every", 2, "--out", "on")
    evolens("fit", "--ckpt_path", finished_run / "last.ckpt", *flags)
    assert read_epochs(tmp_path / "on") == [1, 2, 3, 4]
    assert [path.name for path in tmp_path.glob("on/epoch-*")] == ["epoch-004.ckpt"]


def test_added_classes_keep_the_old_split(evolens, parts, finished_run, tmp_path):
    root = shutil.copytree(parts, tmp_path / "more")
    draw_parts(root, ("dent", "good"), seed=1, prefix="new")
    flags = ("--data.root", root, "--data.split_seed", 5, "--out", "on")
    evolens("fit", "--ckpt_path", finished_run / "best.ckpt", *flags)
    assert read_splits(finished_run).items() < read_splits(tmp_path / "on").items()
    evolens("test", "on")
    assert list(read_metrics(tmp_path / "on")["classes"]) == ["dent", "good", "scratch", "stain"]
    assert read_metrics(tmp_path / "on")["top1"] > 0.7


def test_a_model_starts_entirely_new_data(evolens, finished_run, tmp_path):
    root = draw_parts(tmp_path / "new", ("dent", "good"), seed=2, prefix="new")
    evolens("fit", "--ckpt_path", finished_run / "best.ckpt", "--data.root", root, "--out", "on")
    assert checkpoints.load_module(tmp_path / "on/best.ckpt").card.classes == ("dent", "good")


def test_training_images_of_unknown_split_are_refused(evolens, parts, finished_run, tmp_path):
    root = shutil.copytree(parts, tmp_path / "renamed")
    for file in list((root / "stain").iterdir()):
        file.rename(file.with_stem(f"x{file.stem}"))
    stray = shutil.copy(finished_run / "best.ckpt", tmp_path)
    for start, data in ((finished_run / "best.ckpt", root), (stray, parts)):
        captured = evolens(
            "fit", "--ckpt_path", start, "--data.root", data, "--model.lr", 0.1, code=1
        )
        assert "--data.earlier" in captured.err


def test_the_same_command_with_another_budget_does_not_train(evolens, parts, run_copy):
    last = (run_copy / "last.ckpt").read_bytes()
    for argument, expected in ((0.2, 0.2), ("off", None)):
        captured = evolens(*get_quick_fit_args(parts), "--max_escape", argument, "--out", run_copy)
        assert "Epoch" not in captured.err
        assert checkpoints.load_module(run_copy / "best.ckpt").card.rule.max_escape == expected
        assert read_settings(run_copy)["max_escape"] == expected
    assert (run_copy / "last.ckpt").read_bytes() == last


def test_a_large_batch_is_accumulated(evolens, parts, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(accumulation, "_HOST_ACTIVATION_BYTES", 1)
    assert "4 micro-batches of at most 2" in evolens(*get_quick_fit_args(parts), "--out", "run").err
    actual, expected = (
        checkpoints.read_checkpoint(run / "last.ckpt") for run in (tmp_path / "run", finished_run)
    )
    assert actual["global_step"] == expected["global_step"]
    assert read_settings(tmp_path / "run")["data"]["init_args"]["batch_size"] == 8


def test_the_averaged_weights_are_kept_through_a_resume(evolens, parts, tmp_path):
    args = (*get_quick_fit_args(parts), "--model.ema", 0.7, "--out")
    evolens(*args, "whole")
    evolens(*args, "run", *get_interrupt_flags("SIGINT"), code=130)
    evolens(*args, "run")
    expected = checkpoints.read_checkpoint(tmp_path / "whole/last.ckpt")
    actual = checkpoints.load_module(tmp_path / "run/best.ckpt").state_dict()
    torch.testing.assert_close(actual, expected["state_dict"])
    assert not all(
        map(torch.equal, actual.values(), expected["current_model_state"].values(), strict=True)
    )


def test_the_monitor_picks_the_best_epoch(evolens, parts, tmp_path):
    evolens(*get_quick_fit_args(parts), "--monitor", "lr", "--monitor_mode", "max", "--out", "run")
    assert checkpoints.read_checkpoint(tmp_path / "run/best.ckpt")["epoch"] == 0
    assert checkpoints.read_checkpoint(tmp_path / "run/last.ckpt")["epoch"] == 2
    flags = ("--monitor", "val_loss", "--model.lr", 0.001, "--model.muon", "false", "--out", "on")
    evolens("fit", "--ckpt_path", "run/best.ckpt", *flags)
    assert read_settings(tmp_path / "on")["monitor_mode"] is None


def test_fast_dev_run_writes_nothing(evolens, parts, run_copy, tmp_path):
    expected = read_contents(tmp_path)
    for flags in (
        (),
        ("--out", "new"),
        ("--out", run_copy),
        ("--ckpt_path", run_copy / "last.ckpt"),
    ):
        captured = evolens(*get_quick_fit_args(parts), "--trainer.fast_dev_run", "true", *flags)
        assert "No run was written" in captured.out
    assert read_contents(tmp_path) == expected
    assert list(tmp_path.iterdir()) == [run_copy]


def test_a_list_of_loggers_is_used(evolens, parts, tmp_path):
    loggers = "[{class_path: CSVLogger, init_args: {save_dir: logs}}]"
    evolens(*get_quick_fit_args(parts, 1), "--trainer.logger", loggers)
    assert list(tmp_path.glob("logs/**/metrics.csv"))


def test_a_search_winner_is_trained_further(evolens, inline_jobs, parts, tmp_path):
    evolens("search", "--data.root", parts, *SEARCH_FLAGS, "--out", "search")
    winner = checkpoints.load_module(tmp_path / "search/best.ckpt")
    flags = ("--ckpt_path", "search/best.ckpt", "--trainer.max_epochs", 1, "--model.muon", "false")
    for name, preset in (("alone", ()), ("preset", ("--config", "mnist.yaml"))):
        evolens("fit", *preset, *flags, "--model.lr", 1e-5, "--out", name)
        module = checkpoints.load_module(tmp_path / name / "best.ckpt")
        assert (type(module), module.genome) == (type(winner), winner.genome)
        torch.testing.assert_close(
            list(module.parameters()), list(winner.parameters()), atol=1e-3, rtol=0
        )
        assert read_splits(tmp_path / name) == read_splits(tmp_path / "search")
        assert read_settings(tmp_path / name)["data"]["init_args"]["strength"] == 0
    assert "GenomeClassifier" in evolens("fit", "--config", "tabs.yaml", *flags, code=2).err


@pytest.mark.parametrize("preset", [(), ("--config", "mnist.yaml")])
def test_a_student_is_trained_further(evolens, tmp_path, preset):
    path = Path(__file__).parents[1] / "formats/1/student/best.ckpt"
    root = draw_parts(tmp_path / "new", ("good", "scratch", "stain"), count=10, seed=7)
    flags = ("--data.root", root, "--trainer.max_epochs", 1, "--out", "run")
    evolens("fit", *preset, "--ckpt_path", path, *flags)
    student, module = map(checkpoints.load_module, (path, tmp_path / "run/best.ckpt"))
    assert (type(module), module.genome) == (type(student), student.genome)
    assert module.card.preprocessing == student.card.preprocessing
    torch.testing.assert_close(
        module.net.normalise.state_dict(), student.net.normalise.state_dict()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(evolens, parts, tmp_path, encoding):
    text = "# 极耳\r\nwandb: off\r\nrescue: off\r\nmax_escape: off\r\nmodel:\r\n  lr: 1e-3\r\n"
    (tmp_path / "custom.yaml").write_bytes(text.encode(encoding))
    evolens(*get_quick_fit_args(parts, 1), "--config", "custom.yaml")
    settings = read_settings(tmp_path / "runs/custom")
    assert (settings["rescue"], settings["max_escape"]) == ("off", None)
    assert settings["model"]["init_args"]["lr"] == 0.001
    assert not (tmp_path / "runs/custom/wandb").exists()
