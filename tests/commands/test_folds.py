import shutil

import numpy as np
import pytest

from evolens import fit
from evolens.core.runs import Run
from evolens.data.folds import assign_folds
from evolens.data.frames import Frames
from evolens.training.checkpoints import load_module
from evolens.training.datamodule import ImageData
from evolens.training.genome import GenomeClassifier
from tests.runs import get_quick_fit_args, read_csv_rows, read_splits


def test_folds_keep_groups_together_and_spread_a_rare_class():
    groups = np.arange(100) // 2
    labels = (groups < 5).astype(int)
    folds = assign_folds(Frames(np.zeros((100, 1, 1, 1)), labels, groups, [""] * 100), 5)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds).tolist() == [20] * 5
    assert np.bincount(folds[labels == 1]).tolist() == [2] * 5


def test_no_fold_predicts_its_training_images_and_the_final_model_trains_on_all(
    evolens, parts, tmp_path, monkeypatch
):
    trained, overlaps = [], []

    def record_training(module):
        pixels = module.trainer.datamodule.load().splits["train"].pixels
        module.trained_frames = {frame.tobytes() for frame in pixels}
        trained.append(len(pixels))

    def record_prediction(module, pixels, needs_logits=True, run=GenomeClassifier.predict_frames):
        if hasattr(module, "trained_frames"):
            overlaps.extend(frame.tobytes() in module.trained_frames for frame in pixels)
        return run(module, pixels, needs_logits)

    monkeypatch.setattr(GenomeClassifier, "on_fit_start", record_training)
    monkeypatch.setattr(GenomeClassifier, "predict_frames", record_prediction)
    # 21 faulty validation images would not support this budget; all 48 do.
    evolens(*get_quick_fit_args(parts, 6), "--folds", 3, "--max_escape", 0.03, "--out", "run")
    run = Run(tmp_path / "run")
    count = sum(split != "test" for split in read_splits(run.directory).values())
    assert trained == [count, *[count * 2 // 3] * 3]
    assert overlaps == [False] * count
    assert load_module(run.best).card.rule.max_escape == 0.03
    assert "val_loss" not in read_csv_rows(run.history)[0]


def test_a_wrong_training_label_is_listed_for_review(evolens, parts, tmp_path):
    root = shutil.copytree(parts, tmp_path / "parts")
    (root / "scratch" / "part0.png").rename(root / "good" / "wrong.png")
    evolens(*get_quick_fit_args(root, 8), "--folds", 3, "--data.test_fraction", 0, "--out", "run")
    row = read_csv_rows(tmp_path / "run" / "review-train.csv")[0]
    assert row["path"].endswith("wrong.png")
    assert (row["label"], row["suggested"]) == ("good", "scratch")


def test_later_commands_use_the_out_of_fold_predictions(evolens, parts, tmp_path):
    evolens(*get_quick_fit_args(parts, 6), "--folds", 2, "--out", "run")
    assert "72 groups" in evolens("validate", "run").out
    evolens("export", "run", "--max_escape", 0.03)
    assert "72 groups" in evolens("validate", "run/model.onnx").out
    assert "--folds" in evolens("validate", "run/last.ckpt", code=1).err
    start = ("fit", "--ckpt_path", "run/best.ckpt", "--model.lr", 0.001)
    assert "keep --folds" in evolens(*start, "--folds", 0, code=2).err


def test_a_data_module_keeps_its_split_for_a_later_run(parts, tmp_path):
    data = ImageData(root=str(parts), augment="none")
    count = len(data.load().splits["train"])
    fit("mnist.yaml", {"folds": 2, "trainer.max_epochs": 1}, tmp_path / "run", data=data)
    assert len(data.load().splits["train"]) == count


@pytest.mark.parametrize("count", [1, -2])
def test_an_invalid_fold_count_is_refused(evolens, parts, count):
    assert "folds" in evolens(*get_quick_fit_args(parts), "--folds", count, code=2).err
