"""The scripts in examples/ run unchanged, on small presets that shadow the packaged ones."""

import runpy
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

from evolens.core.runs import PRESETS
from evolens.training import checkpoints
from tests.nets.networks import estimate_batch_norm
from tests.runs import read_csv_rows

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, parts):
    """Return a function that runs a script as `__main__` and returns its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(parts)])
    return lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def write_preset(name, **changes):
    preset = yaml.safe_load((PRESETS / name).read_text(encoding="utf-8"))
    for key, value in changes.items():
        preset[key] = preset[key] | value if isinstance(value, dict) else value
    Path(name).write_text(yaml.safe_dump(preset), encoding="utf-8")


def write_tabs_preset(weights):
    model = {"variant": "b0", "levels": [1, 2], "weights": str(weights), "width": 16}
    data = {"size": 32, "batch_size": 8, "augment": "none"}
    write_preset("tabs.yaml", model=model, data=data, trainer={"max_epochs": 6})


def test_train_and_inspect(run_example, weights):
    write_tabs_preset(weights)
    results = run_example("train_and_inspect.py")
    assert results["metrics"].anomaly_accuracy > 0.8
    assert [verdict.label for verdict in results["verdicts"]] == ["good"] * 3


def test_custom_training(run_example, parts):
    write_preset("mnist.yaml", data={"root": str(parts), "batch_size": 8, "val_fraction": 0.3})
    results = run_example("custom_training.py")
    run = results["run"]
    (group,) = checkpoints.read_checkpoint(run.last)["optimizer_states"][0]["param_groups"]
    assert (group["momentum"], group["initial_lr"]) == (0.9, 0.08)
    rates = [float(row["lr"]) for row in read_csv_rows(run.history)]
    assert rates == pytest.approx([0.08, 0.04, 0.02])
    assert "RandomAffine" in run.config.read_text(encoding="utf-8")
    assert results["metrics"].top1 > 0.8


def test_timm_backbone(run_example, tmp_path):
    torch.manual_seed(0)
    model = estimate_batch_norm(timm.create_model("resnet18"), torch.randn(16, 3, 32, 32))
    save_file(model.state_dict(), tmp_path / "resnet18.safetensors")
    write_tabs_preset(tmp_path / "resnet18.safetensors")
    results = run_example("timm_backbone.py")
    assert checkpoints.load_module(results["run"].best).backbone == "resnet18"
    assert results["metrics"].top1 > 0.8


def test_search_dataset_without_a_main_guard(run_example, tmp_path):
    budget = {"generations": 1, "population": 2, "short_images": 128, "final_epochs": 8}
    limits = {"playoff": 0, "strengths": [1], "max_params": 3000, "tiers": [], "workers": 1}
    write_preset("search.yaml", **budget, **limits)
    results = run_example("search_dataset.py")
    assert list(results["metrics"].classes) == ["good", "scratch"]
    assert results["metrics"].top1 > 0.8
    assert results["model_path"].is_file()
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["search"]


def test_plain_trainer(run_example, evolens):
    results = run_example("plain_trainer.py")
    assert results["metrics"].top1 > 0.8
    assert checkpoints.load_module(results["run"].best).card.rule.novelty is not None
    evolens("test", results["model_path"])
    evolens("fit", "--ckpt_path", results["run"].best, "--trainer.max_epochs", 1, "--out", "on")
    assert read_csv_rows(Path("on/manifest.csv")) == read_csv_rows(results["run"].manifest)
