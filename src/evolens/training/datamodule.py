"""The LightningDataModule: class directories, a manifest or IDX files, as batches on the device."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any, Self

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from evolens.core.errors import EvolensError, require
from evolens.data.frames import Dataset
from evolens.data.perturbations import CAMERA_CHANGES, SURFACE_CHANGES
from evolens.data.pipeline import load_dataset
from evolens.data.settings import DataSettings
from evolens.training.augment import Policy, Strength, augment_batch
from evolens.training.batches import Batches, Sampler
from evolens.training.micro_batches import MicroBatches
from evolens.training.user_transforms import Transform, apply_transform

_MIN_CLASSIC_SIDE = 64


class ImageData(LightningDataModule):
    """Serves decoded frames. For another data source, override `read`.

    Args:
        batch_size: Images per optimizer step and device.
        augment: The built-in augmentation policy. By default none with a `transform`, digits for
            IDX files, and otherwise tabs.
        strength: Scales the policy; 0 disables it and `transform`.
        balance: 0 samples classes as often as they occur, 1 equally often.
        epoch_fraction: The fraction of the training images, drawn anew, in each epoch.
        transform: A torchvision transform, an imgaug augmenter or a list of them, for training
            images. It runs before the policy.
    """

    def __init__(
        self,
        batch_size: int = 32,
        augment: Policy | None = None,
        strength: float = 1.0,
        balance: float = 0.0,
        epoch_fraction: float = 1.0,
        transform: list[Transform] | Transform | None = None,  # jsonargparse needs this order
        **settings: Any,
    ) -> None:
        super().__init__()
        require(batch_size >= 2, "data.batch_size", ">= 2", batch_size)
        require(strength >= 0, "data.strength", ">= 0", strength)
        require(0 <= balance <= 1, "data.balance", ">= 0 and <= 1", balance)
        require(0 < epoch_fraction <= 1, "data.epoch_fraction", "> 0 and <= 1", epoch_fraction)
        self.batch_size, self.augment, self.strength = batch_size, augment, strength
        self.balance, self.epoch_fraction = balance, epoch_fraction
        # An imgaug Sequential is both callable and a list.
        self.transforms = [transform] if callable(transform) else list(transform or ())
        self.settings = DataSettings(**settings)
        self.micro_batch_count = 1  # per batch; `configure_accumulation` sets it
        self._dataset: Dataset | None = None
        self._is_augmentation_deferred = False

    def read(self) -> Dataset:
        """Run the data pipeline."""
        return load_dataset(self.settings)

    def load(self) -> Dataset:
        """Return the data set, which is read on the first call."""
        if self._dataset is None:
            self._dataset = self.read()
        if not len(self._dataset.splits["val"]):
            raise EvolensError(
                "training needs validation images: raise --data.val_fraction, which is "
                f"{self.settings.val_fraction}"
            )
        return self._dataset

    @property
    def is_loaded(self) -> bool:
        return self._dataset is not None

    def set_dataset(self, dataset: Dataset) -> Self:
        """Serve `dataset` instead of calling `read`."""
        self._dataset = dataset
        return self

    @property
    def policy(self) -> Policy:
        """The built-in augmentation in use."""
        if self.augment or self.transforms:
            return self.augment or "none"
        return "digits" if self.load().is_idx else "tabs"

    def get_harmless_changes(self) -> tuple[str, ...]:
        """Return the names of the perturbations that alter no label, as the policy implies."""
        return SURFACE_CHANGES if self.policy == "defects" else CAMERA_CHANGES

    def defer_augmentation(self, is_deferred: bool) -> Callable[[Tensor], Tensor] | None:
        """Serve unaugmented batches if `is_deferred`, and return the function that augments them.

        Returns None, and goes on augmenting, unless the augmentation is built in and keeps the
        images' size.
        """
        methods = ("train_dataloader", "val_dataloader", "get_strength", "on_after_batch_transfer")
        self._is_augmentation_deferred = (
            is_deferred
            and all(getattr(type(self), name) is getattr(ImageData, name) for name in methods)
            and not self.transforms
            and self.policy != "classic"
        )
        augment = partial(augment_batch, policy=self.policy, strength=self.strength)
        return augment if self._is_augmentation_deferred else None

    def get_strength(self) -> float:
        """Return the augmentation strength for the next training batch."""
        return self.strength

    def train_dataloader(self) -> Batches | MicroBatches:
        train = self.load().splits["train"]
        if self.policy == "classic":
            side, minimum = min(train.pixels.shape[1:3]), _MIN_CLASSIC_SIDE
            require(side >= minimum, "data.size", f">= {minimum} for the classic crop", side)
        seed = torch.initial_seed() % 2**32  # DDP's processes share it, so they draw one order
        sampler = Sampler(torch.tensor(train.labels), self.balance, self.epoch_fraction, seed)
        batches = self._create_batches(
            "train",
            self.batch_size,
            image_sampler=sampler,
            get_epoch=lambda: self.trainer.current_epoch if self.trainer else 0,
            transform=self.augment_images,
            get_strength=self.get_strength,
        )
        count = self.micro_batch_count
        return MicroBatches(batches, count) if count > 1 else batches

    def val_dataloader(self) -> Batches:
        return self._create_batches("val", ceil(self.batch_size / self.micro_batch_count))

    def test_dataloader(self) -> Batches:
        return self._create_batches("test", ceil(self.batch_size / self.micro_batch_count))

    def predict_dataloader(self) -> Batches:
        return self.test_dataloader()

    def augment_images(self, images: Tensor, strength: Strength | None) -> Tensor:
        """Apply the user's transforms and the policy to float NCHW `images`."""
        if self._is_augmentation_deferred:
            return images
        for transform in () if strength is None else self.transforms:
            images = apply_transform(transform, images)
        return augment_batch(images, self.policy, strength)

    def _create_batches(self, split: str, batch_size: int, **options: Any) -> Batches:
        trainer = self.trainer
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        shard = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        return Batches(self.load().splits[split], batch_size, device, shard, **options)
