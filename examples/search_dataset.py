"""Evolve a network for a torch Dataset.

Usage: python examples/search_dataset.py
"""

import torch
from torch.utils.data import Dataset

import evolens


class Scratches(Dataset):
    """Noise images, every second one with a bright horizontal line."""

    classes = ("good", "scratch")

    def __len__(self):
        return 200

    def __getitem__(self, index):
        image = 0.5 * torch.rand(1, 16, 16, generator=torch.Generator().manual_seed(index))
        if label := index % 2:
            image[:, 2 + index % 11] += 0.5
        return image, label


def flip_randomly(image):
    return image.flip(-1) if torch.rand(()) < 0.5 else image


overrides = {"minutes": 1, "data.batch_size": 16, "data.transform": flip_randomly}
run = evolens.search(overrides=overrides, data=Scratches())
metrics = evolens.test(run)
model_path = evolens.export(run)
print(f"top-1 {metrics.top1:.1%} with {metrics.parameters:,} parameters: {model_path}")
