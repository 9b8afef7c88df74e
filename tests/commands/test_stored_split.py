"""A run resumes on its stored split and settings, unless its images have changed."""

import json
import shutil
from dataclasses import replace

import pytest

from evolens.core.runs import Run
from evolens.data.pipeline import load_dataset
from evolens.training import checkpoints
from tests.commands.test_export import SEARCH_FLAGS
from tests.own_classes import get_interrupt_flags
from tests.runs import draw_parts, get_quick_fit_args, read_csv_rows


def change_splitter(monkeypatch):
    """Make the same settings give another split, as a new grouping algorithm does."""
    monkeypatch.setattr(
        "evolens.training.datamodule.load_dataset",
        lambda settings: load_dataset(replace(settings, split_seed=99)),
    )


def get_assignments(run):
    return [(row["path"], row["group"], row["split"]) for row in read_csv_rows(run.manifest)]


@pytest.fixture
def interrupted(evolens, parts, tmp_path):
    """The arguments and the run of an interrupted `fit` on tmp_path/parts."""
    root = shutil.copytree(parts, tmp_path / "parts")
    args = (*get_quick_fit_args(root), *get_interrupt_flags("SIGINT"))
    evolens(*args, code=130)
    return args, Run(tmp_path / "runs/mnist")


def convert_to_first_format(run):
    """Remove the listing digest and some settings, as if an earlier release had written `run`."""
    run.listing_digest.unlink()
    checkpoint = checkpoints.read_checkpoint(run.last)
    settings = checkpoint[checkpoints.FIT_RECORD_KEY]["settings"]
    del settings["monitor_mode"], settings["trainer"]["detect_anomaly"]
    del settings["data"]["init_args"]["grouping"], settings["model"]["init_args"]["ema"]
    checkpoints.write_checkpoint(checkpoint, run.last)


@pytest.mark.parametrize("is_first_format", [False, True])
def test_fit_resumes_on_its_stored_split(evolens, interrupted, monkeypatch, is_first_format):
    args, run = interrupted
    if is_first_format:
        convert_to_first_format(run)
    expected = get_assignments(run)
    change_splitter(monkeypatch)
    assert "Resuming" in evolens(*args).err
    assert not run.unfinished.exists()
    assert get_assignments(run) == expected


def test_an_absent_setting_counts_as_its_default(evolens, interrupted):
    args, run = interrupted
    convert_to_first_format(run)
    flags = ("--model.ema", 0.9, "--data.grouping", "off", "--out", run.directory)
    assert "differs in --model.ema, --data.grouping" in evolens(*args, *flags, code=1).err


@pytest.mark.parametrize("is_first_format", [False, True])
@pytest.mark.parametrize("change", ["add", "relabel", "overwrite"])
def test_changed_images_do_not_resume(evolens, interrupted, tmp_path, change, is_first_format):
    args, run = interrupted
    if is_first_format:
        convert_to_first_format(run)
    if change == "relabel":
        (tmp_path / "parts/good/part0.png").rename(tmp_path / "parts/stain/moved.png")
    else:
        prefix = "new" if change == "add" else "part"
        draw_parts(tmp_path / "parts", ["good"], count=9, seed=5, prefix=prefix)
    assert "differs in the images" in evolens(*args, "--out", run.directory, code=1).err


def test_an_image_that_the_first_format_excluded_does_not_prevent_resuming(
    evolens, parts, tmp_path, monkeypatch
):
    root = shutil.copytree(parts, tmp_path / "parts")
    args, run = (
        (*get_quick_fit_args(root), *get_interrupt_flags("SIGINT")),
        Run(tmp_path / "runs/mnist"),
    )
    evolens(*args, code=130)
    convert_to_first_format(run)
    draw_parts(root, ["good"], count=2, seed=5, prefix="excluded")
    run.manifest.touch()  # so the two images predate the split
    messages = evolens(*args).err
    assert "Resuming" in messages
    assert "2 images, such as" in messages


def test_search_extends_on_its_stored_split(evolens, inline_jobs, parts, tmp_path, monkeypatch):
    args, run = ("search", "--data.root", parts, *SEARCH_FLAGS), Run(tmp_path / "runs/search")
    evolens(*args)
    expected = get_assignments(run)
    run.listing_digest.unlink()
    first_line, _, other_lines = run.journal.read_text(encoding="utf-8").partition("\n")
    event = json.loads(first_line)
    del event["identity"]["--data.grouping"]
    run.journal.write_text(f"{json.dumps(event)}\n{other_lines}", encoding="utf-8")
    refusal = evolens(*args, "--data.grouping", "off", "--out", run.directory, code=1).err
    assert "--data.grouping was auto and is now off" in refusal
    change_splitter(monkeypatch)
    assert "Resuming runs/search." in evolens(*args, "--generations", 2).err
    assert get_assignments(run) == expected
