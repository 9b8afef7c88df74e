"""Micro-batches fit in memory, and give the gradient of the whole batch."""

from math import ceil

import pytest
import torch
from lightning.pytorch import Trainer

from evolens.training import accumulation
from evolens.training.accumulation import compute_micro_batch_count, configure_accumulation
from evolens.training.micro_batches import MicroBatchWeighting
from evolens.training.process import configure_process
from tests.own_classes import Model, Shades


class RecordingModel(Model):
    """Records the size of each training batch, and the gradient of each optimizer step."""

    def on_train_start(self):
        super().on_train_start()
        self.batch_sizes, self.gradients = [], []

    def training_step(self, batch, batch_idx):
        self.batch_sizes.append(len(batch[1]))
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in self.parameters()]))


def train_one_epoch(monkeypatch, batch_size, max_size, **trainer_options):
    configure_process()
    monkeypatch.setattr(accumulation, "estimate_max_batch_size", lambda *_: max_size)
    torch.manual_seed(0)
    module, data = RecordingModel(), Shades(batch_size=batch_size, augment="none")
    module.build(data.load().card)
    options = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options |= {"accelerator": "cpu", "limit_val_batches": 0, **trainer_options}
    trainer = Trainer(max_epochs=1, callbacks=[MicroBatchWeighting()], **options)
    configure_accumulation(trainer, module, data)
    trainer.fit(module, data)
    return module


@pytest.mark.parametrize(
    ("batch_size", "max_size", "expected"),
    [(16, 16, 1), (31, 16, 2), (34, 16, 3), (64, 16, 4), (8, 0, 4), (3, 1, 1)],
)
def test_the_micro_batch_count(batch_size, max_size, expected):
    assert compute_micro_batch_count(batch_size, max_size) == expected


def test_every_micro_batch_fits_and_none_is_needlessly_small():
    for batch_size in range(2, 130):
        for max_size in range(3, 40):
            count = compute_micro_batch_count(batch_size, max_size)
            assert ceil(batch_size / count) <= max_size
            assert count == 1 or ceil(batch_size / (count - 1)) > max_size


@pytest.mark.parametrize(
    ("batch_size", "max_size", "user_steps"), [(31, 16, 1), (34, 16, 1), (11, 4, 2)]
)
def test_accumulation_gives_the_gradients_of_whole_batches(
    monkeypatch, batch_size, max_size, user_steps
):
    options = {"accumulate_grad_batches": user_steps}
    expected = train_one_epoch(monkeypatch, batch_size, batch_size, **options)
    actual = train_one_epoch(monkeypatch, batch_size, max_size, **options)
    assert max(actual.batch_sizes) <= max_size
    assert sum(actual.batch_sizes) == sum(expected.batch_sizes)
    torch.testing.assert_close(actual.gradients, expected.gradients)
