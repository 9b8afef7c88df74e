"""A data module for torch Datasets."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset, Subset

from evolens.core.decoding import read_frame
from evolens.core.errors import EvolensError
from evolens.data.arrays import load_arrays
from evolens.data.frames import Dataset
from evolens.data.scanning import infer_shape
from evolens.training.datamodule import ImageData
from evolens.training.user_transforms import convert_to_uint8

_SIZE_SAMPLE_COUNT = 15


class TorchDatasetModule(ImageData):
    """Serves torch Datasets of `(image, label)` or `(image, label, group)` items.

    An image is a PIL image, an HWC array or a CHW tensor. Each item is read once, so random
    augmentation belongs in `transform`. Splits without a Dataset are carved from `train`.

    Args:
        train: The training Dataset. Its `classes`, if it has them, name the integer labels.
        val: The validation Dataset.
        test: The test Dataset.
    """

    def __init__(
        self,
        train: TorchDataset,  # type: ignore[type-arg]
        val: TorchDataset | None = None,  # type: ignore[type-arg]
        test: TorchDataset | None = None,  # type: ignore[type-arg]
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sources = {"train": train, "val": val, "test": test}

    def read(self) -> Dataset:
        settings, train = self.settings, self.sources["train"]
        sizes = [item[0].shape[:2] for item in islice(_iterate_items(train), _SIZE_SAMPLE_COUNT)]
        if not sizes:
            raise EvolensError(f"the training Dataset, a {type(train).__name__}, has no items")
        settings = replace(settings, size=settings.shape or infer_shape(settings, sizes))
        rows = []
        for split, source in self.sources.items():
            for image, label, group in () if source is None else _iterate_items(source):
                if not settings.roi:  # shrink at once, to bound the memory
                    channel_count = 3 if image.shape[2] > 2 else 1
                    preprocessing = settings.create_preprocessing(settings.shape, channel_count)  # type: ignore[arg-type]
                    image = read_frame(image, preprocessing)
                rows.append((image, label, group, split))
        images, labels, groups, splits = zip(*rows, strict=True)
        channel_count = max(image.shape[2] for image in images)
        pixels = [np.broadcast_to(image, (*image.shape[:2], channel_count)) for image in images]
        origin = f"the images of a {type(train).__name__}"
        return load_arrays(pixels, labels, settings, groups=groups, splits=splits, origin=origin)


def _iterate_items(source: Any) -> Iterator[tuple[NDArray[Any], str, str]]:
    """Yield each item's HWC array, class name and group, which may be empty."""
    base = source
    while isinstance(base, Subset):
        base = base.dataset
    class_names = getattr(base, "classes", None)
    is_iterable = isinstance(source, IterableDataset)
    for item in source if is_iterable else map(source.__getitem__, range(len(source))):
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise EvolensError(
                f"a Dataset item must be (image, label) or (image, label, group), got {item!r:.80}"
            )
        label, group = (np.asarray(value).tolist() for value in (*item[1:], "")[:2])
        if isinstance(label, list):
            raise EvolensError(f"a Dataset label must be one name or index, got {label!r:.80}")
        if class_names is not None and isinstance(label, int):
            label = class_names[label]
        yield _convert_to_array(item[0]), str(label), str(group)


def _convert_to_array(image: Any) -> NDArray[Any]:
    if isinstance(image, Tensor):
        image = convert_to_uint8(image.detach().cpu(), "a Dataset")
        image = image.movedim(0, 2) if image.ndim == 3 else image
    elif isinstance(image, Image.Image) and image.mode not in ("L", "RGB", "RGBA", "I;16"):
        image = image.convert("L" if image.mode == "1" else "RGBA")
    return np.atleast_3d(np.asarray(image))
