"""Which epoch becomes best.ckpt, and how checkpoints are written."""

import math
import tempfile

import pytest
from lightning.pytorch import Trainer

from evolens.core.errors import UsageError
from evolens.core.runs import Run
from evolens.training.callbacks import Checkpoints, History
from evolens.training.checkpoints import read_checkpoint
from evolens.training.monitor import create_monitor
from evolens.training.process import configure_process
from tests.own_classes import SelfFed, create_line_loader


class ScriptedMetric(SelfFed):
    """Logs `values[epoch]` as metric `name` in each validation."""

    def __init__(self, name, values):
        super().__init__()
        self.name, self.values = name, values

    def val_dataloader(self):
        return create_line_loader()

    def validation_step(self, batch):
        self.log(self.name, self.values[self.current_epoch])


def fit_best_epoch(directory, name, values, mode=None, **trainer_options):
    """Train or resume for one epoch per value, and return the index of best.ckpt's epoch."""
    configure_process()
    run = Run(directory)
    history = History(run)
    callbacks = [history, Checkpoints(history, create_monitor(name, mode), 0, {})]
    options = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = Trainer(
        accelerator="cpu", max_epochs=len(values), callbacks=callbacks, **options, **trainer_options
    )
    trainer.fit(ScriptedMetric(name, values), ckpt_path=run.last if run.last.exists() else None)
    return read_checkpoint(run.best)["epoch"]


@pytest.mark.parametrize(
    ("name", "mode", "values", "expected"),
    [
        ("val_mse", None, [0.5, 0.1, 0.9], 1),
        ("val_top1", None, [0.5, 0.9, 0.1], 1),
        ("val_reward", "min", [0.5, 0.1, 0.9], 1),
        ("val_loss", "max", [0.5, 0.9, 0.1], 1),
        ("val_loss", None, [0.1, math.nan, 0.9, 0.8], 0),
        ("val_loss", None, [math.nan, 0.2, math.nan], 1),
        ("val_top1", None, [0.5, math.inf, math.nan], 0),
        ("val_loss", None, [math.nan, math.nan], 1),
        ("val_top1", None, [1.0, 1.0, 0.5], 1),
    ],
)
def test_the_monitor_selects_the_best_epoch(tmp_path, name, mode, values, expected):
    assert fit_best_epoch(tmp_path, name, values, mode) == expected


def test_the_best_value_survives_a_resume_after_nan(tmp_path):
    values = [0.1, math.nan, 0.9, 0.8]
    fit_best_epoch(tmp_path, "val_loss", values[:2])
    assert fit_best_epoch(tmp_path, "val_loss", values) == 0


def test_an_epoch_without_validation_does_not_inherit_the_best_value(tmp_path):
    assert fit_best_epoch(tmp_path, "mse/val", [0, 0.1, 0, 0.9], check_val_every_n_epoch=2) == 1


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("min", "val_loss train_loss val_mse val/RMSE val_error val_loss_dice valMeanLoss"),
        ("max", "val_top1 val_macro_f1 val_acc val_MulticlassAccuracy val_auroc"),
    ],
)
def test_the_direction_is_inferred_from_the_name(expected, names):
    assert {create_monitor(name, None).mode for name in names.split()} == {expected}


@pytest.mark.parametrize("name", ["val_score", "val_neg_mse", "val_error_auroc", "lr"])
def test_an_unknown_direction_is_not_guessed(name):
    with pytest.raises(UsageError, match="--monitor_mode"):
        create_monitor(name, None)


def test_state_keys_do_not_depend_on_class_names(tmp_path):
    history = type("Renamed", (History,), {})(Run(tmp_path))
    saver = type("Renamed", (Checkpoints,), {})(history, None, 0, {})
    assert (history.state_key, saver.state_key) == ("History", "Checkpoints")


def test_checkpoints_need_no_temporary_directory(tmp_path, monkeypatch):
    fit_best_epoch(tmp_path / "warm-up", "val_loss", [0.1])  # lazy imports may use the directory
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert fit_best_epoch(tmp_path / "run", "val_loss", [0.2, 0.1]) == 1
