"""Train with a custom optimizer, learning-rate scheduler and transform.

Usage: python examples/custom_training.py
"""

import torch
from torchvision.transforms import v2

import evolens

run = evolens.fit(
    config="mnist.yaml",
    overrides={
        "optimizer": torch.optim.SGD,
        "optimizer.lr": 0.08,
        "optimizer.momentum": 0.9,
        "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR,
        "lr_scheduler.gamma": 0.5,
        "data.transform": v2.RandomAffine(degrees=5, translate=(0.05, 0.05)),
        "trainer.max_epochs": 3,
    },
)
metrics = evolens.test(run)
print(f"top-1 {metrics.top1:.1%}; the learning rates are in {run.history}")
