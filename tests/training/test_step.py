"""The training step: no host access, a real schedule, and Lightning's contracts."""

import sys
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer

from evolens import EvolensError
from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.core.runs import PRESETS
from evolens.data.frames import Frames
from evolens.training.augment import augment_batch
from evolens.training.batches import Batches, Sampler
from evolens.training.datamodule import ImageData
from evolens.training.efficientnet import EfficientNetClassifier
from evolens.training.genome import GenomeClassifier
from tests.runs import draw_parts

GENOME = "C3,2,8 C3,2,8 F16"
SEARCH_GENOME = "C3,2,8 S3,1,8 R3 P2,2 F16 D10"
META = torch.device("meta")


class LRRecorder(Callback):
    def __init__(self):
        self.lrs = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.lrs.append([float(group["lr"]) for group in optimizer.param_groups])


def create_trainer(**options):
    recorder = LRRecorder()
    disabled = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options = dict.fromkeys(disabled, False) | {"accelerator": "cpu"} | options
    return Trainer(**options, callbacks=[recorder]), recorder.lrs


@pytest.fixture
def data(parts):
    return ImageData(root=str(parts), batch_size=8, augment="none")


# auto.yaml has no network until it has seen the data.
@pytest.mark.parametrize("preset", sorted({p.name for p in PRESETS.glob("*.yaml")} - {"auto.yaml"}))
def test_a_presets_step_never_reads_on_the_host(preset, monkeypatch):
    config = yaml.safe_load((PRESETS / preset).read_text(encoding="utf-8"))
    options = config["model"].get("init_args", config["model"])
    if preset.startswith(("search", "mnist")):
        module = GenomeClassifier(**{"genome": SEARCH_GENOME} | options)
        policies = ["digits", "objects"]
    else:
        module = EfficientNetClassifier(**options | {"variant": "b0"})
        policies = [config["data"]["augment"]]
    names = ("good", "scratch")
    module.build(Card(names, names, "good", Preprocessing(64, 64, 3)), fresh=False)
    module.trainer = create_trainer(max_epochs=-1, max_steps=4)[0]
    module.setup("fit")
    module.to(META).train()
    # torch lists the devices that have fused kernels, and meta is not among them.
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    optimizers = module.configure_optimizers()
    module.on_train_start()
    rows = np.arange(7)
    frames = Frames(np.zeros((7, 64, 64, 3), np.uint8), rows % 2, rows, [""] * 7)
    shapes = set()
    for policy in policies:
        for batch in Batches(
            frames,
            4,
            META,
            image_sampler=Sampler(torch.tensor(frames.labels)),
            transform=lambda images, strength, p=policy: augment_batch(images, p, strength),
            get_strength=lambda: 0.5,
        ):
            module.zero_grad()
            module.training_step(batch, 0).backward()
            optimizers["optimizer"].step()
            optimizers["lr_scheduler"]["scheduler"].step()
            shapes.add(batch.images.shape)
    assert len(shapes) == 1
    assert all(group["lr"].is_meta for group in optimizers["optimizer"].param_groups)


def test_the_schedule_follows_max_time(data, monkeypatch):
    ticks = count()
    clock = SimpleNamespace(monotonic=lambda: next(ticks))
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    trainer, lrs = create_trainer(max_time={"seconds": 150}, limit_val_batches=0)
    trainer.fit(GenomeClassifier(GENOME, lr=0.01, schedule="one_cycle"), data)
    rates = [step_lrs[0] for step_lrs in lrs]
    assert rates[0] < 0.002 and rates[-1] < 0.0002
    assert max(rates) == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("options", [{"muon": True}, {"sgd_after": 0}, {}])
def test_a_new_lr_takes_precedence_over_a_checkpoints(data, tmp_path, options):
    trainer, _ = create_trainer(max_epochs=1)
    trainer.fit(GenomeClassifier(GENOME, lr=0.01, **options), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer, lrs = create_trainer(max_epochs=2)
    module = GenomeClassifier(GENOME, lr=0.002, **options)
    trainer.fit(module, data, ckpt_path=tmp_path / "last.ckpt")
    assert lrs[0][0] == pytest.approx(0.001)  # halfway through the cosine


def test_an_overridden_configure_optimizers_keeps_its_rates(data):
    class TwoRates(GenomeClassifier):
        def configure_optimizers(self):
            first, *others = self.parameters()
            optimizer = torch.optim.SGD([{"params": first, "lr": 0.5}, {"params": others}], 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.1)]

    trainer, lrs = create_trainer(max_epochs=2)
    trainer.fit(TwoRates(GENOME), data)
    assert lrs[0] == [0.5, 0.1]
    assert lrs[-1] == pytest.approx([0.05, 0.01])


def test_trainer_test_and_predict_agree(data):
    module, (trainer, _) = GenomeClassifier(GENOME, lr=0.01), create_trainer(max_epochs=2)
    trainer.fit(module, data)
    (metrics,) = trainer.test(module, data, verbose=False)
    logits = torch.cat([outputs.logits for outputs in trainer.predict(module, data)])
    labels = torch.tensor(data.load().splits["test"].labels)
    assert metrics["test_top1"] == pytest.approx((logits.argmax(dim=1) == labels).float().mean())
    assert metrics["test_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4
    )


def test_trainer_test_refuses_data_with_other_classes(data, tmp_path):
    module, (trainer, _) = GenomeClassifier(GENOME), create_trainer()
    module.build(data.load().card)
    other_data = ImageData(root=str(draw_parts(tmp_path, ("dent", "good", "stain"))))
    with pytest.raises(EvolensError, match=r"classes .*dent.*expected .*scratch"):
        trainer.test(module, other_data)
