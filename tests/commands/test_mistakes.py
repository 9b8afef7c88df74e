"""Each invalid input ends in one error message that names the cause."""

import errno
import shlex
import sys

import pytest

from evolens.core.runs import Run
from evolens.training import callbacks
from tests.runs import draw_parts, get_quick_fit_args, read_contents, read_csv_rows

FILES = {
    "typo.yaml": b"trainer:\n  max_epoch: 3\n",
    "broken.yaml": b"trainer: [\n",
    "list.yaml": b"- 1\n",
    "gbk.yaml": "# 极耳\n".encode("gbk"),
    "cut.ckpt": b"PK\x03\x04",
    "cut.onnx": b"\x08",
}


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("fit", 2, "--config tabs.yaml"),
        ("fit --config tab.yaml", 2, "tabs.yaml"),
        ("fit --config search.yaml", 2, "evolens search"),
        ("fit --config search-classic.yaml", 2, "evolens search"),
        ("fit --config typo.yaml", 2, "max_epoch"),
        ("fit --config broken.yaml", 2, "broken.yaml is not valid YAML"),
        ("fit --config list.yaml", 2, "list.yaml holds no settings"),
        ("fit --config gbk.yaml", 2, "save it as UTF-8"),
        ("FIT --data.root nowhere", 1, "nowhere does not exist"),
        ("FIT --model.lrr 1", 2, "lrr"),
        ("FIT --model.lr -1", 2, "--model.lr must be > 0, got -1"),
        ("FIT --model.genome C3,1,8,9", 2, "C"),
        ("FIT --model custom.Model", 2, "PYTHONPATH"),
        ("FIT --max_escape 2%", 2, "2%"),
        ("FIT --max_escape 0.001", 1, "faulty groups"),
        ("FIT --trainer.accelerator gpuu", 2, "gpuu"),
        ("FIT --trainer.max_epochs 0", 1, "no epoch"),
        ("FIT --checkpoint_every -1", 2, "--checkpoint_every must be >= 0, got -1"),
        ("search --workers 0", 2, "--workers must be > 0, got 0"),
        ("FIT --optimizer SGD --optimizer.momentum -1", 2, "Invalid momentum value: -1"),
        ("FIT --monitor val_acc", 1, "val_top1"),
        ("FIT --monitor val_score", 2, "--monitor_mode"),
        ("FIT --ckpt_path cut.ckpt", 1, "damaged"),
        ("FIT --out cut.ckpt", 2, "is a file"),
        ("FIT --ckpt_path RUN/best.ckpt --model.genome C3,1,16", 1, "another network"),
        ("search --config tabs.yaml", 2, "evolens fit"),
        ("search --config mnist.yaml", 2, "evolens fit"),
        ("search --config gbk.yaml", 2, "save it as UTF-8"),
        ("search --config broken.yaml", 2, "broken.yaml is not valid YAML"),
        ("search --config typo.yaml", 2, "max_epoch"),
        ("test nowhere", 1, "nowhere does not exist"),
        ("test .", 1, "no best.ckpt"),
        ("test cut.onnx", 1, "cut.onnx"),
        ("test --config tabs.yaml", 2, "--ckpt_path"),
        ("test RUN --trainer.accelerator gpuu", 2, "gpuu"),
        ("validate RUN --data.root .", 2, "evolens test"),
        ("export RUN --out model.pt", 2, ".onnx"),
        ("export cut.onnx", 2, "checkpoint"),
        ("sweep tab", 2, "no sweep"),
        ("sweep tabs --data.rot x", 2, "rot"),
        ("sweep tabs --out x", 2, "own directory"),
    ],
)
def test_one_message(evolens, parts, finished_run, tmp_path, command, code, cause):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    before = read_contents(finished_run)
    first, *rest = (arg.replace("RUN", str(finished_run)) for arg in shlex.split(command))
    captured = evolens(
        *(get_quick_fit_args(parts, 1) if first == "FIT" else [first]), *rest, code=code
    )
    message = captured.err.partition("evolens: ")[2]
    assert cause in message
    assert len(message.splitlines()) < 12
    assert read_contents(finished_run) == before


def test_images_of_other_classes(evolens, finished_run, tmp_path):
    root = draw_parts(tmp_path / "other", ["dent"], count=3)
    assert "the model knows good" in evolens("test", finished_run, "--data.root", root, code=1).err


def test_a_locked_directory(evolens, parts, tmp_path):
    with Run(tmp_path / "run").acquire_lock():
        assert "in use" in evolens(*get_quick_fit_args(parts), "--out", "run", code=1).err


def test_a_missing_extra(evolens, monkeypatch):
    monkeypatch.delitem(sys.modules, "evolens.workflows.fit_cli", raising=False)
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    assert ".[train]" in evolens("fit", "--config", "tabs.yaml", code=1).err


def test_a_full_disk_loses_no_epoch(evolens, parts, tmp_path, monkeypatch):
    copyfile = callbacks.shutil.copyfile

    def copy_or_fail(source, target):
        if (tmp_path / "run/last.ckpt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return copyfile(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(callbacks.shutil, "copyfile", copy_or_fail)
        assert "Free some space" in evolens(*get_quick_fit_args(parts), "--out", "run", code=1).err
    assert "Epoch 1/" not in evolens(*get_quick_fit_args(parts), "--out", "run").err
    assert len(read_csv_rows(tmp_path / "run/history.csv")) == 3
