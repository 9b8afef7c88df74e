"""`evolens.fit`, `search`, `test` and `export`, and the settings that take classes or objects."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import imgaug.augmenters as iaa
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from torch.utils.data import TensorDataset

import evolens as api
from evolens.core.errors import EvolensError, UsageError
from evolens.data.stored import StoredData
from evolens.evolution.journal import Journal
from evolens.training import checkpoints
from evolens.training.datamodule import ImageData
from evolens.workflows.fit_cli import FitCLI
from evolens.workflows.parsing import convert_overrides
from tests import own_classes
from tests.commands.test_export import SEARCH_FLAGS
from tests.own_classes import Interrupt, get_interrupt_flags
from tests.runs import get_quick_fit_args, read_csv_rows, read_metrics

QUICK_FIT = {
    "model.genome": "C3,2,8 C3,2,8 F16",
    "data": {"batch_size": 8, "val_fraction": 0.3, "augment": "none"},
    "trainer.max_epochs": 3,
}
ROTATION = "{class_path: torchvision.transforms.v2.RandomRotation, init_args: {degrees: 10}}"
COMPOSE = "torchvision.transforms.v2.Compose"
FLIP = "{class_path: torchvision.transforms.v2.RandomHorizontalFlip, init_args: {p: 0.5}}"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Shades(TensorDataset):
    def __init__(self, count: int = 70):
        labels = torch.arange(count) % 2
        noise = torch.randint(100, (count, 1, 8, 8), generator=torch.Generator().manual_seed(0))
        super().__init__((noise + 150 * labels.view(-1, 1, 1, 1)).byte(), labels)


class CountingTransform:
    call_count = 0

    def __call__(self, image):
        CountingTransform.call_count += 1
        return image


def read_rates(run):
    return [float(row["lr"]) for row in read_csv_rows(run / "history.csv")]


def read_rule(run):
    return checkpoints.load_module(run / "best.ckpt").card.rule


def test_overrides_become_flags_or_objects(tmp_path):
    augmenter = iaa.OneOf([iaa.Fliplr()])
    section = {"class_path": ImageData, "init_args": {"root": tmp_path, "transform": augmenter}}
    flags, objects = convert_overrides({"data.size": (np.int64(8), 9), "data": section, "a": None})
    assert flags == [
        "--data=evolens.training.datamodule.ImageData",
        "--a=null",
        "--data.size=[8, 9]",
        f"--data.root={tmp_path}",
    ]
    assert objects == {"data.transform": augmenter}


def test_calls_from_threads_match_the_command(parts, finished_run, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    capfd.readouterr()
    with ThreadPoolExecutor(1) as executor:
        fit = partial(api.fit, "mnist.yaml", QUICK_FIT | {"data.root": parts})
        runs = [executor.submit(fit).result() for _ in range(2)]
        metrics = executor.submit(api.test, runs[0]).result()
        path = executor.submit(api.export, runs[0]).result()
    assert [run.directory.name for run in runs] == ["mnist", "mnist-2"]
    assert read_csv_rows(runs[1].history) == read_csv_rows(finished_run / "history.csv")
    assert metrics.top1 == read_metrics(runs[0].directory)["top1"]
    assert path == runs[0].model
    assert capfd.readouterr().out == ""
    code = "import evolens, sys; print(evolens.test(sys.argv[1]).top1, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert output.split() == [str(metrics.top1), "False"]


def test_instances_are_trained_tested_and_exported(evolens, tmp_path):
    class LocalModel(own_classes.Model):
        pass

    class LocalData(own_classes.Shades):
        pass

    overrides = {"trainer.max_epochs": 3}
    model, data = LocalModel(width=6, lr=0.05), LocalData(batch_size=8)
    run = api.fit(
        overrides=overrides | {"optimizer": "Adam", "optimizer.lr": 0.05}, model=model, data=data
    )
    moved = shutil.move(run, tmp_path / "moved")
    metrics = api.test(api.export(moved))
    assert (metrics.count, metrics.parameters) == (14, 74)
    assert metrics.top1 > 0.9
    evolens("test", moved / "last.ckpt")  # calibrates on the stored training images
    network = model.net
    second_run = api.fit(overrides=overrides, model=model, data=data)
    assert model.net is network
    assert read_rates(second_run.directory)[-1] < 0.01  # the model's own schedule again
    with pytest.raises(EvolensError, match="was built for"):
        api.fit(model=model, data=LocalData(size=9))


def test_plain_lightning_objects_take_an_optimizer():
    module, overrides = own_classes.Plain(), {"optimizer": "SGD", "optimizer.lr": 0.9}
    run = api.fit(overrides=overrides, model=module, data=own_classes.PlainData())
    (group,) = checkpoints.read_checkpoint(run.best)["optimizer_states"][0]["param_groups"]
    assert group["lr"] == 0.9
    assert module.layer.weight.item() == pytest.approx(2, abs=0.01)


def test_a_dataset_and_a_transform_object_resume(evolens):
    overrides = QUICK_FIT | {"data.transform": CountingTransform()}
    with pytest.raises(KeyboardInterrupt):
        interrupted = overrides | {"trainer.callbacks": [Interrupt("SIGINT")]}
        api.fit("mnist.yaml", interrupted, "run", data=Shades())
    with pytest.raises(EvolensError, match=r"differs in --data\.transform"):
        api.fit("mnist.yaml", QUICK_FIT, "run", data=Shades())
    assert "Python object" in evolens("fit", "--ckpt_path", "run/last.ckpt", code=2).err
    CountingTransform.call_count = 0
    overrides = QUICK_FIT | {"data.transform": CountingTransform()}
    run = api.fit("mnist.yaml", overrides, "run", data=Shades())
    train_count = sum(row["split"] == "train" for row in read_csv_rows(run.manifest))
    assert train_count < CountingTransform.call_count <= 2 * train_count  # two epochs were left
    evolens("test", "--ckpt_path", run.best)
    assert read_metrics(run.directory)["top1"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"overrides": {"model.lrr": 1}}, "lrr"),
        ({"overrides": ["--model.lr"]}, "overrides must map"),
        ({"overrides": {"data.transfrom": abs}}, "transfrom"),
        ({"overrides": {"model.lr": abs}}, "plain data"),
        ({"data": object()}, "torch Dataset"),
        ({"data": ImageData(), "overrides": {"data.size": 8}}, "pass it to ImageData"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        api.fit("mnist.yaml", **arguments)
    assert not list(tmp_path.iterdir())


def test_create_run_needs_a_fitted_trainer():
    with pytest.raises(UsageError, match=r"after `trainer\.fit"):
        api.create_run(Trainer(barebones=True))


def test_create_run_takes_a_checkpoint_and_a_budget(parts):
    data = ImageData(root=str(parts), batch_size=8, val_fraction=0.3)
    trainer = Trainer(max_epochs=2, devices=1, logger=False, enable_progress_bar=False)
    trainer.fit(module := own_classes.Model(), data)
    path = trainer.checkpoint_callback.best_model_path
    expected = checkpoints.read_checkpoint(Path(path))["state_dict"]
    module.net.output.weight.data.zero_()
    run = api.create_run(trainer, {"ckpt_path": path, "max_escape": 0.2}, "run")
    torch.testing.assert_close(checkpoints.read_checkpoint(run.best)["state_dict"], expected)
    assert api.test(run).max_escape == 0.2
    with pytest.raises(EvolensError, match="holds another run"):
        api.create_run(trainer, out=run)


def test_optimizer_scheduler_and_transform_flags_resume(evolens, parts, tmp_path):
    flags = "--optimizer SGD --optimizer.lr 0.04 --lr_scheduler StepLR --lr_scheduler.step_size 1"
    args = (*get_quick_fit_args(parts), *flags.split(), "--data.transform", FLIP, "--out", "run")
    evolens(*args, *get_interrupt_flags("SIGINT"), code=130)
    assert "differs in --optimizer.lr" in evolens(*args, "--optimizer.lr", 0.1, code=1).err
    evolens("fit", "--ckpt_path", "run/last.ckpt")
    assert read_rates(tmp_path / "run") == pytest.approx([0.04, 0.004, 0.0004])
    evolens("export", "run/best.ckpt")
    for flag in ("--model.lr", "--optimizer.lr"):
        start = ("--ckpt_path", "run/best.ckpt", "--trainer.callbacks", "[]")
        evolens("fit", *start, flag, 0.002, "--trainer.max_epochs", 1, "--out", flag[2:])
        assert read_rates(tmp_path / flag[2:]) == pytest.approx([0.002])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"optimizer": "Adam"}, [0.001, 0.001]),
        ({"optimizer": "Adam", "model.lr": 0.02}, [0.02, 0.02]),
        ({"optimizer": partial(torch.optim.SGD, lr=0.03)}, [0.03, 0.03]),
        ({"lr_scheduler": "ExponentialLR", "lr_scheduler.gamma": 0.5}, [0.008, 0.004]),
        ({"lr_scheduler": "ReduceLROnPlateau", "lr_scheduler.monitor": "val_loss"}, [0.008] * 2),
    ],
)
def test_an_optimizer_or_a_scheduler_alone(overrides, expected):
    run = api.fit("mnist.yaml", QUICK_FIT | {"trainer.max_epochs": 2} | overrides, data=Shades())
    assert read_rates(run.directory) == pytest.approx(expected)


@pytest.mark.parametrize(
    "transform",
    [
        ROTATION,
        f"[{FLIP}, {ROTATION}]",
        f"{{class_path: {COMPOSE}, init_args: {{transforms: [{ROTATION}]}}}}",
        "{class_path: imgaug.augmenters.Affine, init_args: {rotate: [-5, 5]}}",
    ],
)
def test_a_stored_transform_is_recreated(tmp_path, transform):
    config = FitCLI("fit", [], ["--data.transform", transform]).create_config()
    run = api.Run(tmp_path)
    run.write_config(config.serialized)
    stored = FitCLI("fit", [run.config], []).create_config()
    assert stored.serialized == config.serialized
    assert repr(stored.data.transforms) == repr(config.data.transforms) != "[]"


def test_search_takes_a_data_class_and_a_transform(evolens, inline_jobs, tmp_path):
    data = ("--data", "evolens.training.torch_dataset.TorchDatasetModule")
    data += ("--data.train", f"{{class_path: {__name__}.Shades, init_args: {{count: 60}}}}")
    CountingTransform.call_count = 0
    transform = ("--data.transform", f"{{class_path: {__name__}.CountingTransform}}")
    evolens("search", *data, *transform, *SEARCH_FLAGS, "--strengths", "[1]", "--out", "run")
    assert CountingTransform.call_count > 0
    assert api.test(api.export("run")).count == 12
    assert "is finished" in evolens("search", "--config", "run/config.yaml", "--out", "run").err
    evolens("fit", "--ckpt_path", "run/best.ckpt", "--trainer.max_epochs", 1, "--out", "on")
    assert read_csv_rows(tmp_path / "on/manifest.csv") == read_csv_rows(
        tmp_path / "run/manifest.csv"
    )


def test_search_takes_a_data_module_with_an_augmenter(evolens, inline_jobs, parts):
    settings = {flag[2:]: value for flag, value in batched(SEARCH_FLAGS, 2, strict=True)}
    create_data = partial(ImageData, root=parts, transform=iaa.OneOf([iaa.Flipud(0.1)]))
    run = api.search(overrides=settings | {"strengths": [1]}, data=create_data())
    job_count = len(inline_jobs)
    assert api.search(overrides=settings | {"strengths": [1]}, data=create_data()) == run
    assert len(inline_jobs) == job_count
    assert not run.frames.exists()
    assert api.test(run).count == 18
    assert "data.transform" in evolens("fit", "--ckpt_path", run.best, code=2).err


def test_a_builtin_data_module_needs_no_stored_frames(evolens, parts, tmp_path):
    class_path = "evolens.training.builtin_data.TabDataModule"
    evolens(*get_quick_fit_args(parts, 1), "--data", class_path, "--out", "run")
    stored = StoredData(api.Run(tmp_path / "run"))
    assert (stored.data_class_path, stored.custom_class_path) == (class_path, None)
    assert api.test("run").count == 18


def test_fast_dev_run_returns_a_run_without_files(tmp_path):
    run = api.fit("mnist.yaml", QUICK_FIT | {"trainer.fast_dev_run": True}, data=Shades())
    assert run.is_free
    assert not list(tmp_path.iterdir())


def test_search_stores_and_changes_its_escape_budget(evolens, inline_jobs, parts, tmp_path):
    run = tmp_path / "run"
    args = ("search", "--data.root", parts, "--data.val_fraction", 0.3, *SEARCH_FLAGS, "--out", run)
    assert "faulty groups" in evolens(*args, "--max_escape", 0.001, code=1).err
    assert not run.exists()
    evolens(*args, "--max_escape", 0.2, "--rescue", "off")
    job_count, journal = len(inline_jobs), (run / "journal.jsonl").read_bytes()
    assert not {"--max_escape", "--rescue"} & Journal(run / "journal.jsonl").identity.keys()
    for flags, expected in (((), 0.2), (("--max_escape", 0.3), 0.3), (("--max_escape=off",), None)):
        evolens(*args, "--rescue", "off", *flags)
        assert read_rule(run).max_escape == read_metrics(run)["max_escape"] == expected
        assert yaml.safe_load((run / "config.yaml").read_text("utf-8"))["max_escape"] == expected
    assert (len(inline_jobs), (run / "journal.jsonl").read_bytes()) == (job_count, journal)
