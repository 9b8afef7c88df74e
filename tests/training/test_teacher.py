"""`search --teacher`."""

import json
import shutil

import pytest
import torch

from evolens.cli import main
from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.core.runs import Run
from evolens.data.stored import StoredData
from evolens.evaluation.comparison import compare_with_teacher
from evolens.evolution.journal import Journal
from evolens.nas import evaluator
from evolens.nas.candidate import Candidate
from evolens.training import checkpoints, datamodule
from evolens.training.batches import Batch
from tests.runs import read_csv_rows, read_metrics, read_splits

SEARCH_COMMAND = (
    "search --generations 1 --population 3 --short_images 256 --final_epochs 4 --playoff 0"
)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, parts, weights):
    directory = tmp_path_factory.mktemp("teacher") / "run"
    command = "fit --config tabs.yaml --model.variant b0 --model.levels [2,3] --data.size 64"
    command += " --data.split_seed 3 --data.batch_size 8 --trainer.max_epochs 3 --max_escape 0.3"
    paths = ["--model.weights", weights, "--data.root", parts, "--out", directory]
    assert main([*command.split(), *map(str, paths)]) == 0
    return directory


def run_search(evolens, teacher, *flags, code=0):
    return evolens(*SEARCH_COMMAND.split(), "--teacher", teacher, "--out", "run", *flags, code=code)


def test_a_student_reuses_its_teachers_stages_and_opens_without_it(
    evolens, teacher, inline_jobs, tmp_path
):
    teacher_copy, run = shutil.copytree(teacher, tmp_path / "teacher"), tmp_path / "run"
    captured = run_search(evolens, teacher_copy, "--max_macs", 3_000_000, "--max_latency_ms", 1000)
    shutil.rmtree(teacher_copy)
    student, teacher_module = (
        checkpoints.load_module(run / "best.ckpt"),
        checkpoints.load_module(teacher / "best.ckpt"),
    )
    stages = student.net.normalise.stages.state_dict()
    torch.testing.assert_close(stages, teacher_module.net.stages[:2].state_dict())
    assert read_splits(run) == read_splits(teacher)
    assert student.card.preprocessing.height < 64  # at 64 the stages exceed --max_macs
    assert student.card.rule.max_escape == 0.3

    winner, journal = read_csv_rows(run / "front.csv")[0], Journal(run / "journal.jsonl")
    assert int(winner["parameters"]) == student.card.parameters
    assert int(winner["macs"]) <= 3_000_000
    assert float(winner["latency_ms"]) > journal.graft["latency_ms"]
    # The whole network's loss on images equals the candidate's on the stored features.
    val = StoredData(Run(teacher)).load_frames(student.card, "val")
    logits = evaluator.predict(student.net, val.pixels).logits
    loss = evaluator.compute_balanced_loss(logits, val.labels)
    assert loss == pytest.approx(float(winner["val_loss"]), abs=0.01)

    comparison = json.loads((run / "teacher.json").read_text())
    assert comparison["student"]["latency_ms"] == float(winner["latency_ms"])
    assert comparison["summary"] in " ".join(captured.out.split())
    evolens("export", run)
    for name, model in (("student", run / "model.onnx"), ("teacher", teacher)):
        evolens("test", model, "--out", name)
        assert comparison[name]["top1"] == read_metrics(tmp_path / name)["top1"]
    assert "Student and teacher" in (run / "report.html").read_text(encoding="utf-8")


def test_a_resumed_search_matches_an_uninterrupted_one(evolens, teacher, inline_jobs, tmp_path):
    run_search(evolens, teacher)
    run, jobs = tmp_path / "run", list(inline_jobs)
    losses = [row["val_loss"] for row in read_csv_rows(run / "front.csv")]
    lines = (run / "journal.jsonl").read_text().splitlines(keepends=True)
    (run / "journal.jsonl").write_text("".join(lines[:5]))
    inline_jobs.clear()
    evolens("search", "--config", run / "config.yaml", "--out", run)
    assert inline_jobs == jobs[1:]
    assert [row["val_loss"] for row in read_csv_rows(run / "front.csv")] == losses
    captured = run_search(evolens, teacher).err
    assert "is finished" in captured and "Reusing" not in captured


def test_the_loss_is_lower_where_a_candidate_matches_the_teacher_logits():
    module = Candidate("C3,1,4")
    module.card = Card(("a", "b", "c"), ("a", "b", "c"), None, Preprocessing(8, 8))
    logits = torch.tensor([[4.0, 2.0, -4.0], [4.0, -4.0, 2.0]])
    module.teacher_logits, module.compute_logits = logits, lambda batch: logits[:1]
    matching_loss, mismatching_loss = (
        module.compute_loss(Batch(None, torch.tensor([0]), torch.tensor([i]))) for i in (0, 1)
    )
    assert matching_loss < mismatching_loss


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("--data.split_seed 1", 2, "drop --data.split_seed"),
        ("--data.root .", 2, "drop --data.root"),
        ("--teacher_stages 4", 2, "1 to 3"),
        ("--strengths [0,1]", 2, "--strengths"),
        ("--max_params 100", 1, "--teacher_stages"),
        ("--max_latency_ms 0.0001", 1, "raise the limit"),
        ("--teacher .", 1, "finished `fit`"),
    ],
)
def test_invalid_settings_are_rejected(evolens, teacher, flags, code, cause):
    assert cause in run_search(evolens, teacher, *flags.split(), code=code).err


def test_a_genome_run_is_rejected_as_teacher(evolens, finished_run):
    assert "EfficientNet" in run_search(evolens, finished_run, code=2).err


@pytest.mark.parametrize(("top1", "is_flagged"), [(0.93, False), (0.85, True), (0.99, False)])
def test_the_summary_flags_a_large_accuracy_gap(top1, is_flagged):
    scores = {"top1": 0.95, "latency_ms": 40, "count": 100}
    summary = compare_with_teacher(scores, scores | {"top1": top1, "latency_ms": 10}, "test")[
        "summary"
    ]
    assert ("far behind" in summary) == is_flagged and "4.0 times" in summary


def test_a_users_transform_augments_the_stored_features(evolens, teacher, inline_jobs, monkeypatch):
    calls = []
    monkeypatch.setattr(datamodule, "apply_transform", lambda _, x: calls.append(len(x)) or x)
    transform = "--data.transform", "{class_path: torchvision.transforms.v2.RandomHorizontalFlip}"
    run_search(evolens, teacher, *transform, "--population", 2, "--final_epochs", 1)
    assert sum(calls) == 3 * list(read_splits(teacher).values()).count("train")  # the extra views
