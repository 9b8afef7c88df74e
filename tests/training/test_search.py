import csv
import gc
import json
import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import count
from random import Random
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import log_loss
from torch.utils.flop_counter import FlopCounterMode

from evolens.cli import main
from evolens.core.runs import Run
from evolens.evolution.costs import Problem
from evolens.evolution.genome import CLASSIC, EXTENDED, Shape, parse_genome
from evolens.evolution.jobs import Job
from evolens.evolution.journal import Journal
from evolens.evolution.operators import mutate_genome, sample_genome
from evolens.nas import candidate
from evolens.nas import evaluator as evaluator_module
from evolens.nas.importance import ImportanceWeights
from evolens.nets.genome import GenomeNet
from evolens.training import checkpoints
from evolens.training.augment import Policy
from evolens.training.datamodule import ImageData
from evolens.training.optim.muon import Muon
from evolens.workflows.search_cli import parse_search_config

QUICK = "--generations 1 --population 4 --short_images 128 --final_epochs 4 --playoff 0 "
QUICK += "--strengths [1] --max_macs 60000"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Colour noise, 12 x 16, with one channel brighter in each class."""
    directory, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (directory / name).mkdir()
        for index in range(50):
            pixels = rng.integers(0, 150, (12, 16, 3), dtype=np.uint8)
            pixels[..., channel] += 60
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def evaluator(root):
    config = parse_search_config([], ["--data.root", str(root), "--trainer.accelerator", "cpu"])
    model, data = config.model_arguments, config.data_arguments
    return evaluator_module.Evaluator(
        ImageData(**data).load(), model, data, config.trainer_arguments
    )


def run_search(root, *flags):
    return main(["search", "--data.root", str(root), *QUICK.split(), *map(str, flags)])


def read_front(directory):
    return list(csv.DictReader((directory / "front.csv").read_text().splitlines()))


@pytest.mark.parametrize(("space", "padding"), [(CLASSIC, "keep"), (EXTENDED, "half")])
def test_counted_costs_are_the_networks(space, padding):
    shape, rng, norm = Shape(3, 9, 12), Random(0), space is EXTENDED
    problem = Problem(shape, 5, space, padding, norm)
    for _ in range(15):
        genome = mutate_genome(sample_genome(problem, rng), 1, problem, rng)
        net = GenomeNet(genome, shape, 5, torch.nn.Identity(), padding, norm).eval()
        with FlopCounterMode(display=False) as counter:
            assert net(torch.zeros(1, *shape)).logits.shape == (1, 5)
        expected = sum(p.numel() for p in net.parameters()), counter.get_total_flops() // 2
        assert problem.compute_costs(genome)[:2] == expected


@pytest.mark.parametrize("padding", ["half", "keep"])
@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("gene", ["C3,2,96", "C3,3,96", "S7,3,40"])
def test_mixed_precision_learns_on_a_map_smaller_than_the_stride(gene, side, padding):
    torch.manual_seed(0)
    shape = Shape(1, side, side)
    net = GenomeNet(parse_genome(f"C1,1,56 {gene}"), shape, 3, torch.nn.Identity(), padding, False)
    net.to(memory_format=torch.channels_last)
    images, gradients = torch.randn(64, *shape), []
    for mixed in (False, True):
        torch.full((100_000,), torch.nan)  # for a kernel that reads memory it has not written
        with torch.autocast("cpu", enabled=mixed):
            loss = net(images).logits.float().square().sum()
        gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    assert all((a - b).norm() < 0.1 * a.norm() for a, b in zip(*gradients, strict=True))


def test_the_loss_is_class_balanced_and_invariant_to_temperature():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 600, p=[0.8, 0.15, 0.05])
    logits = rng.normal(size=(600, 3)) + np.eye(3)[labels]
    weights = 1 / np.bincount(labels)[labels]
    expected = min(
        log_loss(labels, torch.tensor(k * logits).softmax(1), sample_weight=weights)
        for k in np.linspace(0.5, 2, 30)
    )
    assert evaluator_module.compute_balanced_loss(logits, labels) == pytest.approx(
        expected, abs=1e-3
    )
    assert evaluator_module.compute_balanced_loss(2 * logits, labels) == pytest.approx(
        expected, abs=1e-3
    )


def test_a_job_is_repeatable_silent_and_leaves_nothing(evaluator, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    job = Job("C3,2,8 S3,1,8 R3 F8 D10", "evolve", 0, 400)
    first, second = evaluator(job), evaluator(job)
    assert first.accuracy > 0.9 and first.loss == second.loss
    assert evaluator(replace(job, seed=1)).loss != first.loss
    assert not any(type(value) is candidate.Candidate for value in gc.get_objects())
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_the_time_limit_ends_a_final_with_its_schedule_complete(evaluator, monkeypatch):
    ticks, rates, step = count(), [], Muon.step

    def record_step(self, closure):
        step(self, closure)
        rates.append(float(self.param_groups[0]["lr"]))

    for module in (evaluator_module, candidate):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(Muon, "step", record_step)
    assert evaluator(Job("C3,2,8 F8", "final", 0, None, seconds=80)).weights
    assert max(rates) == pytest.approx(0.008, rel=0.05) and rates[-1] < 0.02 * max(rates)


def test_a_final_uses_its_own_policy_and_ends_on_unchanged_images(evaluator, monkeypatch):
    calls = []

    def record_call(images, policy, strength):
        calls.append((policy, 0 if strength is None else float(strength)))
        return images

    monkeypatch.setattr("evolens.training.datamodule.augment_batch", record_call)
    evaluator(Job("C3,2,8 F8", "final", 0, 800, strength=0.5, policy="objects"))
    policies, strengths = zip(*calls, strict=True)
    assert set(policies) == {"objects"}
    assert (strengths[0], strengths[len(calls) // 2], strengths[-1]) == (0.5, 0.5, 0)


@pytest.mark.parametrize(("muon", "stage"), [(True, "final"), (True, "evolve"), (False, "final")])
def test_only_finals_with_muon_use_importance_sampling(evaluator, monkeypatch, muon, stage):
    calls, update_weights = [], ImportanceWeights.update_weights

    def record_weights(self):
        calls.append(update_weights(self))
        return calls[-1]

    monkeypatch.setattr(ImportanceWeights, "update_weights", record_weights)
    evaluator = replace(evaluator, model=evaluator.model | {"muon": muon})
    result = evaluator(Job("C3,2,8 C3,1,8 F8", stage, 0, 500))
    assert result.accuracy > 0.9
    assert any(weights.std() > 0 for weights in calls) == (muon and stage == "final")


def test_a_failure_or_refusal_is_a_result(evaluator):
    job = Job("C3,2,8", "evolve", 0, 128)
    diverging = replace(evaluator, model=evaluator.model | {"lr": 1e30})
    assert "diverged" in diverging(job).error
    slow = evaluator(replace(job, measure_latency=True, max_latency_ms=1e-6))
    assert (slow.status, slow.images) == ("refused", 0) and slow.latency_ms > 0


def test_a_process_that_trained_a_candidate_exits_without_output(evaluator):
    script = "import pickle, sys; run, job = pickle.load(sys.stdin.buffer); print(run(job).images)"
    payload = pickle.dumps((evaluator, Job("C3,2,8", "evolve", 0, 16)))
    process = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True)
    assert int(process.stdout) >= 16 and process.stderr == b""


def test_a_search_ends_in_a_run_that_test_accepts(root, tmp_path, capsys):
    assert run_search(root, "--out", tmp_path / "run", "--workers", 1) == 0
    captured = capsys.readouterr()
    assert captured.err.startswith(f"Data: the images in {root.name}")
    directory = (tmp_path / "run").rename(tmp_path / "moved")
    rows = read_front(directory)
    assert rows[0]["genome"] in captured.out and "evolens export" in captured.out
    assert float(rows[0]["val_loss"]) == min(float(row["val_loss"]) for row in rows)
    for row in rows:
        module = checkpoints.load_module(directory / row["checkpoint"])
        assert module.genome == parse_genome(row["genome"])
        assert module.card.parameters == int(row["parameters"]) and int(row["macs"]) <= 60_000
    assert main(["test", str(directory)]) == 0
    top1 = json.loads((directory / "metrics.json").read_text())["top1"]
    assert top1 == pytest.approx(float(rows[0]["test_accuracy"]), abs=1e-5) and top1 > 0.8
    assert "layer by layer" in (directory / "report.html").read_text(encoding="utf-8")


def test_the_same_command_resumes_and_another_is_refused(
    root, tmp_path, monkeypatch, inline_jobs, capsys
):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "runs" / "search"
    assert run_search(root, "--data.test_fraction", 0) == 0
    assert "no test images" in (directory / "report.html").read_text(encoding="utf-8")
    losses, jobs = [row["val_loss"] for row in read_front(directory)], list(inline_jobs)
    inline_jobs.clear()
    assert run_search(root, "--data.test_fraction", 0) == 0 and not inline_jobs

    lines = Run(directory).journal.read_text().splitlines(keepends=True)
    Run(directory).journal.write_text("".join(lines[:5]) + lines[5][:20])
    assert (
        main(["search", "--config", str(directory / "config.yaml"), "--out", str(directory)]) == 0
    )
    assert inline_jobs == jobs[2:] and [row["val_loss"] for row in read_front(directory)] == losses
    assert Journal(Run(directory).journal).done

    assert run_search(root, "--out", directory, "--model.lr", 0.1) == 1
    message = capsys.readouterr().err
    assert "--model.lr was 0.008 and is now 0.1" in message and "--data.root" in message
    with Run(directory).acquire_lock():
        assert run_search(root, "--out", directory) == 1
    assert "in use" in capsys.readouterr().err


def test_an_extended_search_continues_its_wandb_run(root, tmp_path, monkeypatch, inline_jobs):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for generations in (1, 2):
        flags = ["--wandb", "offline", "--population", 2, "--generations", generations]
        assert run_search(root, *flags, "--out", tmp_path / "run") == 0
    logs = sorted((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name  # which is the run's id
    for log in logs:
        assert all(key in log.read_bytes() for key in (b"best_fitness", b"diversity"))
        tables = {path.name.partition("_")[0] for path in log.parent.glob("files/media/table/*")}
        assert tables == {"candidates", "front"}


@pytest.mark.parametrize("policy", get_args(Policy))
def test_every_policy_trains_a_genome(root, policy):
    config = parse_search_config(
        [], ["--data.root", str(root), "--data.size", "64", "--data.augment", policy]
    )
    model, data = config.model_arguments, config.data_arguments
    evaluator = evaluator_module.Evaluator(
        ImageData(**data).load(), model, data, config.trainer_arguments
    )
    result = evaluator(Job("C3,3,4 P4,2 F8", "evolve", 0, 300))
    assert result.accuracy > 0.8, result


def test_the_classic_preset_runs(root, tmp_path, inline_jobs):
    flags = ["--config", "search-classic.yaml", "--trainer.max_epochs", 1, "--max_macs", 10**6]
    assert run_search(root, *flags, "--out", tmp_path, "--final_epochs", 1, "--population", 2) == 0
    (winner,) = read_front(tmp_path)
    assert Problem(Shape(3, 12, 16), 3, CLASSIC, "keep").is_valid(parse_genome(winner["genome"]))
    assert float(winner["epochs"]) == 1
    assert (tmp_path / "generations.csv").read_text().startswith("generation,best_fitness,total_f")


@pytest.mark.parametrize("flags", ["--minutes 0", "--population 1", "--model.lr 0", "--workers 0"])
def test_invalid_settings_are_refused_before_any_work(flags, capsys):
    assert main(["search", *flags.split()]) == 2
    assert f"{flags.split()[0]} must be" in capsys.readouterr().err


def test_fit_trains_a_given_genome(root, tmp_path, capsys):
    args = ["fit", "--config", "mnist.yaml", "--data.root", str(root), "--out", str(tmp_path)]
    assert main([*args, "--model.genome", "['C',4,1,32]"]) == 2
    assert "gene 1 (C4,1,32): the kernel must be one of" in capsys.readouterr().err
    assert main([*args, "--model.genome", "['C',3,2,8,'P',2,2,'F',8]"]) == 0
    assert checkpoints.load_module(tmp_path / "best.ckpt").genome == parse_genome("C3,2,8 P2,2 F8")
