"""User-defined classes, which tests name by class_path."""

import signal

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evolens.data.arrays import load_arrays
from evolens.nets.base import Outputs
from evolens.training.datamodule import ImageData
from evolens.training.module import Classifier


class Net(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.conv, self.output = nn.Conv2d(1, width, 3), nn.Linear(width, classes)

    def forward(self, images):
        embedding = self.conv(images / 64 - 2).relu().mean((2, 3))
        return Outputs(self.output(embedding), embedding, None)


class Model(Classifier):
    def __init__(self, width: int = 4, **kwargs):
        super().__init__(**kwargs)
        self.width = width

    def network(self, card, fresh):
        return Net(self.width, len(card.classes))


class Shades(ImageData):
    def read(self):
        labels = torch.arange(70) % 2
        noise = torch.randint(100, (70, 8, 8), generator=torch.Generator().manual_seed(0))
        pixels = (noise + 150 * labels.view(-1, 1, 1)).byte()
        return load_arrays(pixels, labels, self.settings, groups=None)


def create_line_loader():
    inputs = torch.linspace(-1, 1, 16)[:, None]
    return DataLoader(TensorDataset(inputs, 2 * inputs), batch_size=16)


class Plain(LightningModule):
    def __init__(self, lr: float = 0.5):
        super().__init__()
        self.lr, self.layer = lr, nn.Linear(1, 1)

    def training_step(self, batch):
        return F.mse_loss(self.layer(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("test_error", self.training_step(batch))

    def predict_step(self, batch):
        return self.layer(batch[0]).round().flatten().tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class SelfFed(Plain):
    def train_dataloader(self):
        return create_line_loader()


class PlainData(LightningDataModule):
    def train_dataloader(self):
        return create_line_loader()

    test_dataloader = predict_dataloader = train_dataloader


class Interrupt(Callback):
    """Sends rank 0 a signal in its second epoch, as a user or a scheduler would."""

    def __init__(self, name: str):
        self.name = name

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1 and trainer.is_global_zero and not trainer.ckpt_path:
            signal.raise_signal(getattr(signal, self.name))


def get_interrupt_flags(name):
    value = f"{{class_path: tests.own_classes.Interrupt, init_args: {{name: {name}}}}}"
    return "--trainer.callbacks", value
