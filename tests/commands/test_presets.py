"""Every preset of `fit`, shrunk, and classes of the user's own."""

import json
import sys

import pytest
import yaml

from evolens.core.runs import PRESETS
from tests import own_classes
from tests.runs import read_metrics

OWN = "tests.own_classes"
FIT_PRESETS = sorted(
    path.name for path in PRESETS.glob("*.yaml") if not path.stem.startswith("search")
)


def parse_labels(captured):
    return [json.loads(line)["label"] for line in captured.out.splitlines()]


@pytest.mark.parametrize("preset", FIT_PRESETS)
def test_a_preset_runs_through(evolens, parts, weights, tmp_path, preset):
    model = yaml.safe_load((PRESETS / preset).read_text(encoding="utf-8"))["model"]
    flags = ["--data.root", parts, "--data.size", 64, "--trainer.max_epochs", 1, "--out", "run"]
    if preset == "auto.yaml":
        flags += ["--model.candidates", "[b0]", "--model.weights", json.dumps({"b0": str(weights)})]
        flags += ["--folds", 0]
    if "class_path" not in model:
        flags += ["--model.variant", "b0"]
        flags += ["--model.weights", weights] * model.get("pretrained", True)
        flags += ["--model.levels", "[1, 2]"] * ("levels" in model)  # for a quick export
    evolens("fit", "--config", preset, *flags)
    evolens("test", "run")
    predicted = parse_labels(evolens("predict", "run", "--json"))
    assert len(predicted) == read_metrics(tmp_path / "run")["count"] == 18
    evolens("export", "run/best.ckpt")  # by name: one epoch need not beat a constant answer
    assert parse_labels(evolens("predict", "run/model.onnx", "--json")) == predicted


@pytest.mark.parametrize("module_name", [OWN, "evolens.custom"])
def test_a_classifier_and_data_defined_by_the_user(evolens, tmp_path, monkeypatch, module_name):
    monkeypatch.setitem(sys.modules, module_name, own_classes)
    monkeypatch.setattr("evolens.custom", own_classes, raising=False)
    monkeypatch.setattr(own_classes.Shades, "__module__", module_name)
    config = {
        "model": {"class_path": f"{OWN}.Model", "init_args": {"width": 6, "lr": 0.05}},
        "data": {"class_path": f"{module_name}.Shades", "init_args": {"batch_size": 8}},
        "trainer": {"max_epochs": 3},
    }
    (tmp_path / "custom.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    evolens("fit", "--config", "custom.yaml")
    evolens("export", "runs/custom")
    for model in (["runs/custom/model.onnx"], ["--ckpt_path", "runs/custom/best.ckpt"]):
        evolens("test", *model, "--out", "results")
        metrics = read_metrics(tmp_path / "results")
        assert (metrics["count"], metrics["parameters"]) == (14, 74)
        assert metrics["top1"] > 0.9


def test_plain_lightning_classes(evolens):
    own = ("--model", f"{OWN}.Plain", "--data", f"{OWN}.PlainData", "--trainer.max_epochs", 9)
    start = ("--ckpt_path", "run/best.ckpt")
    assert "evolens test --ckpt_path run/best.ckpt" in evolens("fit", *own, "--out", "run").out
    assert "test_error" in evolens("test", *start).out
    assert evolens("predict", "--config", "run/config.yaml", *start).out.startswith("[-2.0, -2.0")
    assert "--ckpt_path" in evolens("test", "run", code=1).err
    assert "validation_step" in evolens("validate", *start, code=2).err


def test_a_module_that_supplies_its_own_data(evolens):
    captured = evolens("fit", "--model", f"{OWN}.SelfFed")
    assert "Epoch 10/10" in captured.err
    assert "Data:" not in captured.err


def test_an_evolens_model_needs_image_data(evolens):
    captured = evolens("fit", "--model", f"{OWN}.Model", "--data", f"{OWN}.PlainData", code=2)
    assert "ImageData" in captured.err


def test_a_class_defined_by_the_user_keeps_its_defaults(evolens):
    captured = evolens("fit", "--model", f"{OWN}.Plain", "--print_config")
    assert yaml.safe_load(captured.out)["model"]["init_args"] == {"lr": 0.5}
