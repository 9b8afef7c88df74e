"""`search` on pretrained stages."""

import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from PIL import Image

from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.core.errors import EvolensError
from evolens.core.runs import Run
from evolens.data.frames import Dataset, Frames
from evolens.data.stored import StoredData
from evolens.evolution.genome import Gene, parse_genome
from evolens.evolution.jobs import Job, Result
from evolens.evolution.journal import Journal
from evolens.nas import pretrained, stem_plan, stems
from evolens.nas.candidate import Candidate
from evolens.nas.stem_evaluator import TRAINING_FOLD, StemEvaluator
from evolens.training import checkpoints
from evolens.training.inference import predict
from evolens.workflows.search_cli import parse_search_config
from tests.runs import read_csv_rows, read_metrics

QUICK_FLAGS = "--generations 1 --population 2 --short_images 128 --final_epochs 1 --playoff 0"
QUICK_FLAGS += " --strengths [1] --tiers [] --pretrained_variant b0"
SOURCE_SIZE = 112, 240


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noise of `SOURCE_SIZE`. A faulty image has a bright square at a random position."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label in ("good", "stain"):
        (directory / label).mkdir()
        for index in range(15):
            pixels = rng.integers(20, 120, SOURCE_SIZE, dtype=np.uint8)
            top, left = rng.integers(70), rng.integers(200)
            pixels[top : top + 40, left : left + 40] += 130 * (label == "stain")
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
    return directory


@pytest.fixture
def run_search(evolens, photos, inline_jobs):
    def run(*flags, code=0):
        arguments = *QUICK_FLAGS.split(), "--data.root", photos, "--out", "run", *flags
        return evolens("search", *arguments, code=code)

    return run


@pytest.fixture
def create_plan(photos, weights, tmp_path, monkeypatch):
    """Return a function from flags to a plan, with a latency of 1 ms for 1,000 input pixels."""

    def fake_latency(net, shape):
        return shape.height * shape.width / 1000 * (len(net.normalise.stages) / 3) ** 1.5

    def create(*flags):
        arguments = "--data.root", photos, "--pretrained_weights", weights, *flags
        config = parse_search_config([], [*QUICK_FLAGS.split(), *map(str, arguments)])
        survey, journal = stem_plan.survey_search_data(config), Journal(tmp_path / "journal")
        device = torch.device("cpu")
        return pretrained.open_pretrained_context(config, survey, journal, Run(tmp_path), device)

    monkeypatch.setattr(stems, "measure_latency_ms", fake_latency)
    return create


def test_large_images_get_pretrained_stages_and_a_complete_run(
    run_search, evolens, weights, inline_jobs, tmp_path
):
    flags = "--pretrained_weights", weights, "--max_macs", 12_000_000, "--folds", 2
    captured, run = run_search(*flags, "--max_overkill", 0.2), Run(tmp_path / "run")
    assert "pretrained stages of EfficientNet-B0" in captured.err
    assert "Escape (faulty frames passed)" in captured.out and "95% interval" in captured.out
    winner, module = read_csv_rows(run.front)[0], checkpoints.load_module(run.best)
    stem_gene, *genes = parse_genome(winner["genome"])
    size = module.card.preprocessing.height, module.card.preprocessing.width
    assert stem_gene == Gene("B", (module.stage_count, *size)) and module.genome == tuple(genes)
    assert int(winner["parameters"]) == module.card.parameters
    assert int(winner["macs"]) <= 12_000_000

    # The network's embedding of the images equals the one that a worker computed from features.
    frames = StoredData(run).load_frames(module.card, "val")
    with np.load(run.out_of_fold) as arrays:
        assert len(arrays["logits"]) == 24
        expected = arrays["embedding"][-len(frames) :]
    np.testing.assert_allclose(predict(module.net, frames.pixels).embedding, expected, atol=0.02)
    evolens("export", run.directory)
    evolens("test", run.directory / "model.onnx", "--out", "exported")
    assert read_metrics(tmp_path / "exported")["top1"] == pytest.approx(
        float(winner["test_accuracy"]), abs=1e-4
    )
    assert "Pretrained stages" in (run.directory / "report.html").read_text(encoding="utf-8")

    jobs, lines = list(inline_jobs), run.journal.read_text().splitlines(keepends=True)
    run.journal.write_text("".join(lines[:5]))  # start, graft, budget, plan and one result
    inline_jobs.clear()
    evolens("search", "--config", run.config, "--out", run.directory)
    assert inline_jobs == jobs[1:] and read_csv_rows(run.front)[0]["val_loss"] == winner["val_loss"]
    assert "--folds was 2 and is now 3" in run_search(*flags, "--folds", 3, code=1).err


def test_a_journal_from_scratch_continues_from_scratch(run_search, inline_jobs, monkeypatch):
    flags = "--max_macs", 500_000, "--data.test_fraction", 0
    captured = run_search(*flags, "--pretrained", "false")
    assert "from scratch, because --pretrained is false" in captured.err
    assert "On validation: Escape" in captured.out
    monkeypatch.setattr(pretrained, "create_backbone", None)
    inline_jobs.clear()
    run_search(*flags, "--generations", 2)
    assert inline_jobs and not any("B" in job.genome for job in inline_jobs)
    assert "--pretrained was False" in run_search(*flags, "--pretrained", "true", code=1).err


def test_without_weights_only_an_automatic_choice_falls_back(photos, tmp_path, monkeypatch, capfd):
    def fail_download(*_):
        raise EvolensError("cannot download the pretrained weights")

    def open_context(*flags):
        config = parse_search_config([], ["--data.root", str(photos), *flags])
        survey, journal = stem_plan.survey_search_data(config), Journal(tmp_path / "journal")
        device = torch.device("cpu")
        return pretrained.open_pretrained_context(config, survey, journal, Run(tmp_path), device)

    monkeypatch.setattr("evolens.nets.backbones.pretrained.download_weights", fail_download)
    assert open_context() is None and "cannot download" in capfd.readouterr().err
    with pytest.raises(EvolensError, match="cannot download"):
        open_context("--pretrained", "true")


def test_each_depth_gets_the_largest_input_within_the_latency_limit(create_plan):
    plan = create_plan("--max_latency_ms", 16).plan
    assert {stem.values[0] for stem in plan.stems} == {3, 4, 5} and plan.fold_count == 5
    assert plan.view_count == 2
    for stage_count in (3, 4, 5):
        latencies = [stem.latency_ms for stem in plan.stems if stem.values[0] == stage_count]
        assert 0.65 * 16 < max(latencies) <= 0.85 * 16
    for _, height, width in (stem.values for stem in plan.stems):
        assert width / height == pytest.approx(SOURCE_SIZE[1] / SOURCE_SIZE[0], rel=0.1)
    assert stem_plan.StemPlan.from_dict(json.loads(json.dumps(asdict(plan)))) == plan


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", "b3"), ("--max_macs 1000000000", "b3"), ("--max_macs 100000000", "b0")],
)
def test_b0_replaces_b3_where_a_limit_would_shrink_the_input(photos, flags, expected):
    config = parse_search_config([], ["--data.root", str(photos), *flags.split()])
    assert stem_plan.choose_variant(config, stem_plan.survey_search_data(config)) == expected


def test_the_memory_limit_bounds_the_input_size_and_the_views(create_plan, monkeypatch):
    monkeypatch.setattr(stem_plan, "_MAX_FEATURE_BYTES", 1.2e6)
    plan = create_plan("--data.augment", "defects").plan
    assert sum(2 * 24 * plan.view_count * stem.shape.size for stem in plan.stems) <= 1.2e6
    assert max(math.prod(stem.values[1:]) for stem in plan.stems) < math.prod(SOURCE_SIZE)


def test_an_explicit_size_leaves_only_the_depth_to_evolve(create_plan):
    plan = create_plan("--data.size", 64, "--pretrained", "true", "--data.augment", "defects").plan
    assert {stem.values for stem in plan.stems} == {(3, 64, 64), (4, 64, 64), (5, 64, 64)}
    assert plan.view_count == 4


def test_small_images_train_from_scratch(create_plan, capfd):
    assert create_plan("--data.size", 64) is None
    assert "the images are small, 64 x 64 px" in capfd.readouterr().err


def test_a_limit_below_every_stem_is_an_error_if_stages_are_requested(create_plan):
    with pytest.raises(EvolensError, match="no room for pretrained stages"):
        create_plan("--max_params", 2000, "--pretrained", "true")


def test_a_finalist_over_the_latency_limit_is_refused(create_plan, tmp_path, monkeypatch):
    context = create_plan("--max_latency_ms", 12, "--data.size", 64, "--pretrained", "true")
    latencies, journal = {"fast": 11.0, "slow": 12.5}, Journal(tmp_path / "finals")
    for genome in latencies:
        journal.record(Result(Job(genome, "final", 0, 1)), 0)
    monkeypatch.setattr(context, "_measure_finalist", lambda job, _: latencies[job.genome])
    context.verify_latencies(journal)
    results = Journal(journal.path).results.values()
    assert [(r.status, r.latency_ms) for r in results] == [("ok", 11.0), ("refused", 12.5)]


def create_frames(labels, groups):
    pixels = np.zeros((len(labels), 2, 2, 4), np.float16)
    pixels[..., 0] = np.array(labels)[:, None, None]
    return Frames(pixels, np.array(labels), np.array(groups), list(map(str, range(len(labels)))))


CARD = Card(("good", "bad"), ("good", "bad"), "good", Preprocessing(32, 32))


@pytest.mark.parametrize(
    ("train_count", "val_groups", "expected"),
    [(50, range(200), 0), (50, [index // 4 for index in range(200)], 5), (900, range(20), 3)],
)
def test_the_fold_count_follows_the_validation_groups(train_count, val_groups, expected):
    train = create_frames([0, 1] * (train_count // 2), range(train_count))
    val = create_frames([0, 1] * (len(val_groups) // 2), val_groups)
    assert stem_plan.choose_fold_count(Dataset(CARD, {"train": train, "val": val})) == expected


@pytest.mark.parametrize(
    ("folds", "held_out", "expected"),
    [
        ([0, 0, 1, 1, 1, 1], [0, 1, 2, 3], [{2, 3, 4, 5}, {0, 1}, set(range(6))]),
        ([TRAINING_FOLD] * 4 + [0, 0], [4, 5], [{0, 1, 2, 3}]),
    ],
)
def test_no_view_of_a_scored_image_is_trained_on(folds, held_out, expected, monkeypatch):
    frames, trained = create_frames([0, 1] * 3, range(6)), []
    monkeypatch.setattr(
        Candidate,
        "on_fit_start",
        lambda self: trained.append(self.trainer.datamodule.load().splits["train"].groups.tolist()),
    )
    gene, config = Gene("B", (3, 32, 32)), parse_search_config([], [])
    evaluator = StemEvaluator(
        Dataset(CARD, {}),
        config.model_arguments,
        config.data_arguments,
        {"accelerator": "cpu"},
        features={gene: frames.take(np.tile(np.arange(6), 2))},
        latencies={gene: 5.0},
        folds=np.array(folds),
        held_out=np.array(held_out),
    )
    result = evaluator(job := Job(f"{gene} C1,1,8 A", "final", 0, 200))
    assert result.accuracy == 1 and result.weights
    assert list(map(set, trained)) == expected and len(trained[0]) == 2 * len(expected[0])
    assert evaluator(replace(job, measure_latency=True, max_latency_ms=5)).status == "refused"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--folds 1", "--folds must be"),
        ("--folds 3 --pretrained false", "--folds must be"),
        ("--pretrained true --space classic", "--pretrained must be"),
    ],
)
def test_invalid_settings_are_rejected(evolens, flags, cause):
    assert cause in evolens("search", *flags.split(), code=2).err
