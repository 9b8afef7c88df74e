"""`export RUN` accepts only a finished, intact model that beats a constant answer."""

import shlex
import shutil
import zipfile

import pytest
import torch

from evolens.core.runs import Run
from evolens.evolution.journal import Journal
from evolens.training import checkpoints
from tests.own_classes import get_interrupt_flags
from tests.runs import draw_parts, get_quick_fit_args

SEARCH_FLAGS = shlex.split(
    "--generations 1 --population 2 --short_images 128 --final_epochs 12 --playoff 0 "
    "--strengths [0] --max_params 1500 --tiers []"
)


def draw_indistinguishable_classes(directory):
    """Draw "good" and "scratch" frames from the same distribution."""
    draw_parts(directory, ["good"], count=60, seed=1)
    (directory / "good").rename(directory / "scratch")
    return draw_parts(directory, ["good"], count=60, seed=2)


def remove_validation_summary(path):
    """Rewrite a checkpoint as the releases without `VALIDATION_KEY` wrote it."""
    checkpoint = checkpoints.read_checkpoint(path)
    del checkpoint[checkpoints.VALIDATION_KEY]
    checkpoints.write_checkpoint(checkpoint, path)


def test_export_prints_the_validation_figures(evolens, run_copy):
    figures = evolens("export", run_copy).out.splitlines()[0]
    assert figures.startswith("On validation (")
    assert all(name in figures for name in ("top-1", "escape 0", "overkill"))
    remove_validation_summary(run_copy / "best.ckpt")
    assert evolens("export", run_copy).out.splitlines()[0] == figures


def test_a_checkpoint_keeps_its_figures_without_its_images(evolens, finished_run, tmp_path):
    path = shutil.copy(finished_run / "best.ckpt", tmp_path)
    assert "On validation (" in evolens("export", path).out
    remove_validation_summary(tmp_path / "best.ckpt")
    assert "figures are unknown" in evolens("export", path).err


def test_a_diverged_run_is_not_exported(evolens, parts, tmp_path):
    flags = ("--model.lr", 1000, "--model.muon", "false", "--model.schedule", "constant")
    assert "diverged" in evolens(*get_quick_fit_args(parts, 9), *flags, "--out", "run", code=1).err
    assert (tmp_path / "run/best.ckpt").is_file()
    assert "has not finished" in evolens("export", "run", code=1).err
    assert not list(tmp_path.rglob("*.onnx"))


def test_an_interrupted_run_is_exported_only_by_its_checkpoint(evolens, parts, tmp_path):
    evolens(*get_quick_fit_args(parts), *get_interrupt_flags("SIGINT"), "--out", "run", code=130)
    assert "evolens export run/best.ckpt" in evolens("export", "run", code=1).err
    Run(tmp_path / "run").unfinished.unlink()  # as `cp run/* copy` loses it
    assert "has not finished" in evolens("export", "run", code=1).err
    assert not list(tmp_path.rglob("*.onnx"))
    assert "On validation (" in evolens("export", "run/best.ckpt").out
    assert (tmp_path / "run/model.onnx").is_file()


def test_a_checkpoint_that_fails_its_checksum_is_never_used(evolens, run_copy):
    path = run_copy / "best.ckpt"
    with zipfile.ZipFile(path) as archive:
        tensors = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    content = bytearray(path.read_bytes())
    content[content.index(max(tensors, key=len))] ^= 1
    path.write_bytes(content)
    torch.load(path, weights_only=True)  # torch does not notice
    for args in (
        ["export", run_copy],
        ["export", path],
        ["test", path],
        ["fit", "--ckpt_path", path],
    ):
        assert "zip checksum" in evolens(*args, code=1).err
    assert not list(run_copy.glob("*.onnx"))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_weights_are_never_used(evolens, run_copy, value):
    path = run_copy / "best.ckpt"
    checkpoint = checkpoints.read_checkpoint(path)
    next(tensor for tensor in checkpoint["state_dict"].values() if tensor.ndim == 4)[0] = value
    checkpoints.write_checkpoint(checkpoint, path)
    continuation = ["fit", "--ckpt_path", path, "--model.lr", 0.001]
    for args in (["export", run_copy], ["export", path], continuation):
        assert "non-finite weights" in evolens(*args, code=1).err


def test_fit_reports_a_useless_model_and_export_refuses_it(evolens, tmp_path):
    root = draw_indistinguishable_classes(tmp_path / "noise")
    output = evolens(*get_quick_fit_args(root), "--out", "run").out
    assert "no better than a constant answer" in output
    assert "Likely cause" in output
    assert "Trained" not in output
    assert "no better than a constant answer" in evolens("export", "run", code=1).err
    remove_validation_summary(tmp_path / "run/best.ckpt")
    assert "no better than a constant answer" in evolens("export", "run", code=1).err
    assert not list(tmp_path.rglob("*.onnx"))
    assert "no better than a constant answer" in evolens("export", "run/best.ckpt").err
    assert (tmp_path / "run/model.onnx").is_file()


def test_search_reports_a_useless_winner_and_export_refuses_it(evolens, inline_jobs, tmp_path):
    root = draw_indistinguishable_classes(tmp_path / "noise")
    output = evolens("search", "--data.root", root, *SEARCH_FLAGS, "--out", "run").out
    assert "no better than a constant answer" in output
    assert "Next:" not in output
    assert "no better than a constant answer" in evolens("export", "run", code=1).err


def test_an_unfinished_search_is_not_exported(evolens, inline_jobs, parts, tmp_path):
    evolens("search", "--data.root", parts, *SEARCH_FLAGS, "--out", "run")
    assert "On validation (" in evolens("export", "run").out
    journal = Run(tmp_path / "run").journal
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
    assert not Journal(journal).done
    assert "has not finished" in evolens("export", "run", code=1).err
