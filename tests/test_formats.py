"""What an earlier release stored still opens. The files in formats/ must never be rewritten.

Format 1 was written by 97735ec, on `draw_parts` images:

- the top level: `search` with SEARCH, then `export`;
- efficientnet/: `fit` of two B0 stages with random weights; student/: `search --teacher` on it;
- interrupted-*/: `fit` with a SIGINT in its second epoch;
- prepared/: `prepare --ratio 1`; watcher.sqlite: `inspect --watch` on a copy of images/.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evolens.evolution.journal import Journal
from tests.runs import draw_parts, read_csv_rows, read_splits

STORED = Path(__file__).parent / "formats" / "1"
CLASSES = ("good", "scratch", "stain")
SEARCH = "search --data.root parts --out run --population 3 --short_images 512 --final_epochs 20 "
SEARCH += "--playoff 0 --strengths [0] --max_params 1500 --tiers [] --generations"
WATCHED_MTIME_NS = 1_700_000_000 * 10**9


def assert_same_verdicts(json_lines, directory):
    stored = (directory / "verdicts.jsonl").read_text(encoding="utf-8")
    for pair in zip(json_lines.splitlines(), stored.splitlines(), strict=True):
        actual, expected = verdicts = [json.loads(line) for line in pair]
        assert all(actual[key] == expected[key] for key in ("label", "normal", "unfamiliar"))
        confidences = [[choice["confidence"] for choice in verdict["top"]] for verdict in verdicts]
        assert confidences[0] == pytest.approx(confidences[1], abs=1e-3)


@pytest.mark.parametrize("run", [".", "efficientnet", "student"])
@pytest.mark.parametrize(("command", "name"), [("predict", "best.ckpt"), ("inspect", "model.onnx")])
def test_a_stored_model_gives_its_stored_verdicts(evolens, run, command, name):
    captured = evolens(command, STORED / run / name, STORED / "images", "--json")
    assert_same_verdicts(captured.out, STORED / run)


def test_a_stored_search_can_be_extended(evolens, inline_jobs, tmp_path):
    draw_parts(tmp_path / "parts", CLASSES)
    run = shutil.copytree(STORED, tmp_path / "run")
    before = Journal(run / "journal.jsonl")
    assert before.done and len(before.results) == 4
    evolens(*SEARCH.split(), 2)
    assert inline_jobs and not {job.key for job in inline_jobs} & before.results.keys()
    assert before.results.items() <= Journal(run / "journal.jsonl").results.items()
    assert float(read_csv_rows(run / "front.csv")[0]["test_accuracy"]) > 0.9


@pytest.mark.parametrize("name", ["interrupted-muon", "interrupted-adamw"])
def test_an_interrupted_fit_resumes_on_its_stored_split(evolens, tmp_path, name):
    draw_parts(tmp_path / "parts", CLASSES)
    run = shutil.copytree(STORED / name, tmp_path / "run")
    flags = ["--config", run / "config.yaml", "--data.root", "parts", "--trainer.callbacks", "null"]
    captured = evolens("fit", *flags, "--out", run)
    assert "Resuming" in captured.err
    history = read_csv_rows(run / "history.csv")
    assert [int(row["epoch"]) for row in history] == [1, 2, 3, 4, 5, 6]
    assert history[0] == read_csv_rows(STORED / name / "history.csv")[0]
    assert float(history[-1]["train_loss"]) < float(history[0]["train_loss"])
    assert read_splits(run) == read_splits(STORED / name)


def test_a_stored_run_exports_with_the_same_verdicts(evolens, tmp_path):
    draw_parts(tmp_path / "parts", CLASSES)
    run = shutil.copytree(STORED / "efficientnet", tmp_path / "run")
    evolens("export", run, "--data.root", "parts", "--out", "new.onnx")
    assert_same_verdicts(evolens("inspect", "new.onnx", STORED / "images", "--json").out, run)


def test_a_prepared_set_keeps_its_files_when_more_are_merged(evolens, tmp_path):
    prepared = shutil.copytree(STORED / "prepared", tmp_path / "prepared")
    stored_rows = read_csv_rows(prepared / "manifest.csv")
    draw_parts(tmp_path / "source", ["good"], count=6, seed=1)  # already in the set
    draw_parts(tmp_path / "source", ["stain"], count=2, seed=3, prefix="new")
    evolens("prepare", "source", prepared, "--ratio", 0)
    rows = read_csv_rows(prepared / "manifest.csv")
    assert {(row["path"], row["split"]) for row in stored_rows} <= {
        (row["path"], row["split"]) for row in rows
    }
    assert len(rows) == len(stored_rows) + 2


def test_a_watcher_does_not_repeat_the_files_in_its_stored_state(tmp_path):
    watched = shutil.copytree(STORED / "images", tmp_path / "watched")
    for path in watched.iterdir():
        os.utime(path, ns=(WATCHED_MTIME_NS, WATCHED_MTIME_NS))
    shutil.copyfile(watched / "stain.png", watched / "newest.png")
    state = tmp_path / "state"
    state.mkdir()
    name = hashlib.sha256(os.fsencode(watched.resolve())).hexdigest()[:16]
    shutil.copyfile(STORED / "watcher.sqlite", state / f"{name}.sqlite")
    args = ["inspect", STORED / "model.onnx", watched, "--watch", "--state", state, "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "evolens", *args], stdout=subprocess.PIPE
    ) as child:
        first_line = child.stdout.readline()  # files are reported oldest first
        child.terminate()
    assert Path(json.loads(first_line)["path"]).name == "newest.png"
