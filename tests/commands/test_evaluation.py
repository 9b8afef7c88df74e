"""validate, test, predict and export on a finished run."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from evolens import Inspector
from evolens.nets import export
from evolens.training import checkpoints
from evolens.workflows.model_request import ModelRequest
from tests.runs import draw_parts, get_quick_fit_args, read_metrics, read_splits


def count_split_images(run, split):
    return list(read_splits(run).values()).count(split)


def test_a_moved_run_is_tested_on_its_own_split(evolens, run_copy):
    evolens("test", run_copy)
    metrics = read_metrics(run_copy)
    assert metrics["count"] == count_split_images(run_copy, "test")
    assert metrics["top1"] > 0.9
    evolens("test", run_copy / "last.ckpt")
    assert read_metrics(run_copy / "last-test")["count"] == metrics["count"]


def test_lightning_syntax_matches_the_short_syntax(evolens, parts, run_copy):
    checkpoint_args = ("--ckpt_path", run_copy / "best.ckpt")
    configs = ("mnist.yaml", "--data.root", parts), (run_copy / "config.yaml",)
    for command in ("validate", "test", "predict"):
        expected = evolens(command, run_copy).out
        assert "scratch" in expected
        for config in configs:
            assert evolens(command, "--config", *config, *checkpoint_args).out == expected


def test_moved_images_keep_their_splits(evolens, parts, tmp_path):
    root = shutil.copytree(parts, tmp_path / "here")
    evolens(*get_quick_fit_args(root, 1), "--out", "run")
    before = evolens("validate", "run").out
    root.rename(tmp_path / "there")
    assert "--data.root" in evolens("test", "run", code=1).err
    evolens("test", "run", "--data.root", "there")
    assert read_metrics(tmp_path / "run")["count"] == count_split_images(tmp_path / "run", "test")
    assert evolens("validate", "run", "--data.root", "there").out == before


def test_a_budget_is_never_fitted_on_the_images_under_test(evolens, run_copy, tmp_path):
    evolens("validate", run_copy, "--max_escape", 0.2)
    rule = checkpoints.load_module(run_copy / "best.ckpt").card.rule
    other_root = draw_parts(tmp_path / "other", ("good", "scratch", "stain"), seed=9)
    evolens("test", run_copy, "--data.root", other_root, "--max_escape", 0.2, "--out", "results")
    assert checkpoints.load_module(run_copy / "best.ckpt").card.rule == rule
    metrics = read_metrics(tmp_path / "results")
    assert (metrics["max_escape"], metrics["count"]) == (0.2, 90)


def test_predict_reports_a_bad_file_and_continues(evolens, parts, finished_run, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    captured = evolens(
        "predict", finished_run, "cut.png", parts / "stain/part0.png", "--json", code=1
    )
    bad, good = map(json.loads, captured.out.splitlines())
    assert "error" in bad
    assert (good["label"], len(good["top"])) == ("stain", 3)


def test_a_model_file_needs_no_torch_and_names_no_local_path(evolens, parts, run_copy):
    evolens("export", run_copy, "--max_escape", 0.2)
    model = run_copy / "model.onnx"
    assert Inspector(model).card.rule.max_escape == 0.2
    for path in (run_copy.parent, parts, Path(sys.prefix), Path(export.__file__).parent):
        assert str(path).encode() not in model.read_bytes()
    evolens("test", run_copy)
    code = (
        "import sys; from evolens.cli import main; "
        "sys.exit(main(['test', sys.argv[1], '--out', 'onnx']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, model], check=True)
    assert read_metrics(Path("onnx"))["confusion"] == read_metrics(run_copy)["confusion"]


def test_a_checkpoint_is_exported_without_its_run(evolens, finished_run, tmp_path):
    shutil.copy(finished_run / "best.ckpt", tmp_path / "line 3.ckpt")
    assert "noise" in evolens("export", "line 3.ckpt").err
    assert Inspector(tmp_path / "line 3.onnx").card.classes == ("good", "scratch", "stain")


@pytest.mark.parametrize("offset", [0.5, torch.nan])
def test_a_failed_self_check_writes_nothing(evolens, run_copy, monkeypatch, offset):
    forward = export._FrameInputWrapper.forward

    def forward_with_offset(self, frames):
        return tuple(output + offset for output in forward(self, frames))

    monkeypatch.setattr(export._FrameInputWrapper, "forward", forward_with_offset)
    (run_copy / "model.onnx").write_bytes(b"the model on the line")
    before = set(run_copy.iterdir())
    assert "no file was written" in evolens("export", run_copy, code=1).err
    assert (run_copy / "model.onnx").read_bytes() == b"the model on the line"
    assert set(run_copy.iterdir()) == before


def test_an_unsupported_onnx_operator_is_reported(evolens, run_copy, monkeypatch):
    forward = export._FrameInputWrapper.forward

    def forward_with_digamma(self, frames):
        return tuple(output.digamma() for output in forward(self, frames))

    monkeypatch.setattr(export._FrameInputWrapper, "forward", forward_with_digamma)
    assert "digamma" in evolens("export", run_copy, code=1).err


def test_a_cached_export_needs_no_torch_and_follows_the_checkpoint(evolens, parts, weights):
    model = ("--model.variant", "b0", "--model.levels", "[1]", "--model.weights", weights)
    data = ("--data.root", parts, "--data.size", 32, "--data.val_fraction", 0.3)
    evolens(
        "fit", "--config", "tabs.yaml", *model, *data, "--trainer.max_epochs", 1, "--out", "run"
    )
    code = (
        "import sys; from evolens.cli import main; "
        "sys.exit(main(['test', 'run']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    expected = read_metrics(Path("run"))["confusion"]

    [cached_path] = Path("run").glob(".onnx-*")
    content = cached_path.read_bytes()
    cached_path.write_bytes(content[:100])
    evolens("test", "run")
    assert read_metrics(Path("run"))["confusion"] == expected

    cached_path.write_bytes(content)
    evolens("validate", "run", "--threshold", 0.25)
    card = ModelRequest(Path("run/best.ckpt")).load_model().card
    assert card.rule.pass_above == pytest.approx(math.log(3))
