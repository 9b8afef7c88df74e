import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import Timer
from PIL import Image

import evolens as api
from evolens.core.runs import Run
from evolens.runtime.inspector import Inspector
from evolens.training.auto import chooser
from evolens.training.checkpoints import load_module
from tests.runs import draw_parts, read_csv_rows, read_metrics


def write_parts(directory, classes, count, seed=0):
    """Like `draw_parts`, but with less noise, in which random features find the marks."""
    for path in draw_parts(directory, classes, count, seed).rglob("*.png"):
        pixels = np.asarray(Image.open(path))
        Image.fromarray(np.where(pixels < 160, 60 + pixels // 8, 255).astype(np.uint8)).save(path)
    return directory


@pytest.fixture(scope="module")
def settings(weights):
    """Random B0 weights as the only candidate, at a small size."""
    return {"model.candidates": ["b0"], "model.weights": {"b0": str(weights)}, "data.size": 64}


@pytest.fixture(scope="module")
def flags(settings):
    return ["--config", "auto.yaml", *(f"--{k}={json.dumps(v)}" for k, v in settings.items())]


@pytest.fixture(autouse=True, scope="module")
def small_inputs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evolens.training.auto.planning._MAX_UPSCALING", 1)
        patch.setattr("evolens.training.auto.planning._PROBE_SIZE", (64, 64))
        yield


@pytest.fixture(scope="module")
def marked_parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("marked"), ("good", "scratch", "stain"), 20)


@pytest.fixture(scope="module")
def auto_run(tmp_path_factory, marked_parts, settings):
    overrides = settings | {"data.root": marked_parts, "folds": 2}
    return api.fit("auto.yaml", overrides, tmp_path_factory.mktemp("auto") / "run")


def test_the_chosen_blend_classifies_and_exports(auto_run, marked_parts):
    assert api.test(auto_run, {"robustness_frames": 0}).top1 >= 0.9
    verdict = Inspector(api.export(auto_run)).inspect(marked_parts / "stain" / "part0.png")
    assert verdict.label == "stain"


def test_the_written_config_reproduces_the_run(evolens, auto_run, tmp_path):
    assert yaml.safe_load(auto_run.config.read_text())["model"]["init_args"]["backbones"]
    assert "Choosing" not in evolens("fit", "--config", auto_run.config, "--out", "again").err
    again = Run(tmp_path / "again")
    expected, actual = (load_module(run.best).state_dict() for run in (auto_run, again))
    assert all(torch.allclose(expected[key], actual[key], atol=1e-4) for key in expected)
    expected, actual = (np.load(run.out_of_fold)["logits"] for run in (auto_run, again))
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_a_resumed_or_finished_run_is_not_chosen_again(
    evolens, auto_run, flags, marked_parts, tmp_path, monkeypatch
):
    monkeypatch.delattr(chooser.Chooser, "choose")
    run = Run(shutil.copytree(auto_run.directory, tmp_path / "copy"))
    args = ["fit", *flags, "--data.root", marked_parts, "--folds", 2, "--out", run]
    assert "finished run" in evolens(*args, code=1).err
    assert "finished run" in evolens(*args, "--minutes", 5, code=1).err
    evolens(*args, "--max_escape", 0.1)
    assert load_module(run.best).card.rule.max_escape == 0.1
    evolens(*args, "--max_overkill", 0.2)
    assert load_module(run.best).card.rule.max_overkill == 0.2
    run.unfinished.touch()
    assert "Resuming" in evolens(*args).err
    assert not run.unfinished.exists()


def test_new_images_get_a_new_recipe_despite_an_interrupted_run(evolens, flags, tmp_path):
    args = [
        "fit",
        *flags,
        "--data.root",
        write_parts(tmp_path / "data", ["good"], 15),
        "--folds",
        2,
    ]
    evolens(*args)
    Run(tmp_path / "runs" / "auto").unfinished.touch()
    write_parts(tmp_path / "data", ["stain"], 10, seed=1)
    assert "Choosing" in evolens(*args).err
    module = load_module(tmp_path / "runs" / "auto-2" / "best.ckpt")
    assert (module.card.task, module.card.classes) == ("multiclass", ("good", "stain"))


def test_good_images_alone_train_an_anomaly_model(evolens, flags, tmp_path):
    write_parts(tmp_path / "data" / "train", ["good"], 25)
    write_parts(tmp_path / "data" / "test", ["good", "scratch", "stain"], 10, seed=1)
    evolens("fit", *flags, "--data.root", "data", "--max_overkill", 0.1, "--out", "run")
    evolens("test", "run", "--robustness_frames", 0)
    evolens("export", "run")
    metrics = read_metrics(tmp_path / "run")
    assert metrics["auroc"] >= 0.95
    assert metrics["overkill_rate"] <= 0.3
    verdict = Inspector("run/model.onnx").inspect("data/test/stain/part0.png")
    assert verdict.label == "anomaly"
    assert verdict.regions


def test_several_labels_a_frame_are_learned(evolens, flags, tmp_path):
    root, lines = write_parts(tmp_path / "data", ["good", "scratch", "stain"], 16), ["path,label"]
    for index in range(16):
        pair = [Image.open(root / name / f"part{index}.png") for name in ("scratch", "stain")]
        Image.fromarray(np.maximum(*map(np.asarray, pair))).save(root / f"both{index}.png")
        lines += [f"{name}/part{index}.png,{name}" for name in ("good", "scratch", "stain")]
        lines.append(f"both{index}.png,scratch;stain")
    (root / "labels.csv").write_text("\n".join(lines))
    data_flags = ["--data.root", root / "labels.csv", "--data.grouping", "off"]
    evolens("fit", *flags, *data_flags, "--folds", 2, "--out", "run")
    evolens("test", "run", "--robustness_frames", 0)
    assert read_metrics(tmp_path / "run")["mean_average_precision"] >= 0.9


@pytest.mark.parametrize(("is_late", "epoch_count"), [(False, 4), (True, 1)])
def test_many_images_add_a_fine_tuned_backbone_within_the_time(
    evolens, flags, marked_parts, tmp_path, monkeypatch, is_late, epoch_count
):
    monkeypatch.setattr(
        Timer, "time_elapsed", lambda timer, *_: 1200 * is_late * bool(timer.start_time())
    )
    monkeypatch.setattr(chooser, "_FOLD_COUNTS", {10: 5})
    monkeypatch.setattr(chooser, "_MAX_EPOCHS", 4)
    monkeypatch.setattr(chooser.CrossValidation, "time_training", lambda *_: 1e-3)
    assert "fine-tuned" in evolens("fit", *flags, "--data.root", marked_parts, "--out", "run").err
    module = load_module(tmp_path / "run" / "best.ckpt")
    assert module.recipes[-1].is_fine_tuned
    assert module.net.weights[-1] != module.recipes[-1].heads[0].weight
    assert len(read_csv_rows(tmp_path / "run" / "history.csv")) == epoch_count
    evolens("export", "run")


def test_the_latency_limit_bounds_the_choice(evolens, flags, marked_parts, tmp_path, monkeypatch):
    monkeypatch.setattr("evolens.training.auto.planning.measure_latency_ms", lambda *_: 1.0)
    monkeypatch.setattr(
        "evolens.training.auto.selection.measure_latency_ms", lambda net, _: 10 * len(net.weights)
    )
    args = ["fit", *flags, "--data.root", marked_parts, "--folds", 0, "--out", "run"]
    assert "above --max_latency_ms 5" in evolens(*args, "--max_latency_ms", 5, code=1).err
    evolens(*args, "--max_latency_ms", 20)
    assert len(load_module(tmp_path / "run" / "best.ckpt").net.weights) <= 2


def test_a_latency_limit_chooses_between_depths(
    evolens, flags, marked_parts, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "evolens.training.auto.planning.measure_latency_ms", lambda net, _: 4.0 * net.levels[-1]
    )
    monkeypatch.setattr(
        "evolens.training.auto.selection.measure_latency_ms", lambda net, _: 15 * len(net.branches)
    )
    monkeypatch.setattr(chooser, "_MIN_SECONDARY_AREA", 0)
    monkeypatch.setattr("evolens.training.auto.selection._MIN_SHARE", 0)
    args = ["fit", *flags, "--data.root", marked_parts, "--folds", 0, "--out", "run"]
    assert "b0, to stage 4," in evolens(*args, "--max_latency_ms", 20).err
    assert len(load_module(tmp_path / "run" / "best.ckpt").recipes) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--config", "tabs.yaml", "--minutes", 5], "only with --config auto.yaml"),
        (["--config", "auto.yaml", "--minutes", 0], "--minutes must be > 0"),
        (["--config", "auto.yaml", "--minuts", 3], "--minuts"),
        (["--config", "auto.yaml", "--model.backbones", "[{name: b0}]"], "missing or invalid"),
        (["--config", "auto.yaml", "--model.harmless", "[rain]"], "among jpeg"),
    ],
)
def test_invalid_settings_are_refused(evolens, args, message):
    assert message in evolens("fit", *args, code=2).err
