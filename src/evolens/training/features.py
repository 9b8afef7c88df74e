"""The frozen stages' outputs in training, whose computation would be most of a step's cost."""

import random
import zlib
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from evolens.core.decoding import Pixels
from evolens.nets.base import convert_to_input
from evolens.nets.classifier import StageOutputs
from evolens.training.feature_store import FeatureStore, convert_to_half

_MAX_BYTES = 4 * 2**30


class FeatureCache:
    """Keeps the frozen stages' outputs for augmented views of each image in memory.

    Every `reuse`-th request for an image gets a new view, and the others a random earlier one.

    Args:
        augment: Augments a batch. With it, requests pass unaugmented images: the first view is the
            image itself, and the others depend only on its pixels, so `store` has them in a later
            run. Without it, the requests' own images are the views, and `store` keeps none.
    """

    def __init__(
        self, store: FeatureStore, reuse: int, augment: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.store, self.reuse, self.augment = store, reuse, augment
        # By the image's index and the view's number, which is -1 for a validation image.
        self.views: dict[tuple[int, int], StageOutputs] = {}
        self.request_counts: Counter[int] = Counter()
        self.byte_count = 0

    def get_or_compute(self, images: Tensor, indices: Tensor, training: bool) -> StageOutputs:
        """Return the result of `net.forward_frozen` for views of `images`.

        `indices`, shape `(batch_size,)`, refer to the training split if `training`, and otherwise
        to the validation split.
        """
        if images.device.type != "cpu":  # a GPU recomputes faster than it synchronizes
            return self.store.run_in_torch(images)
        keys = [(index, self._select_view(index) if training else -1) for index in indices.tolist()]
        views = {key: self.views[key] for key in keys if key in self.views}
        if missing := {key: row for row, key in enumerate(keys) if key not in views}:
            outputs = self._compute_views(images[list(missing.values())], list(missing))
            for offset, key in enumerate(missing):
                views[key] = view = [x[offset].movedim(0, -1).clone() for x in outputs]
                view_bytes = sum(x.nbytes for x in view)
                if self.byte_count + view_bytes <= _MAX_BYTES and (self.reuse > 1 or not training):
                    self.views[key] = view
                    self.byte_count += view_bytes
        by_level = zip(*(views[key] for key in keys), strict=True)
        with torch.autocast("cpu", enabled=False):  # autocast cannot stack float16 tensors
            return [torch.stack(level).float().movedim(-1, 1) for level in by_level]

    def _select_view(self, index: int) -> int:
        newest, use_count = divmod(self.request_counts[index], self.reuse)
        self.request_counts[index] += 1
        return random.randint(0, newest) if use_count else newest

    def _compute_views(self, images: Tensor, keys: list[tuple[int, int]]) -> StageOutputs:
        if self.augment is None:
            outputs = map(self.store.run_in_torch, images.split(self.store.batch_size))
            with_half = ([convert_to_half(x) for x in levels] for levels in outputs)
            by_level = list(zip(*with_half, strict=True))
            with torch.autocast("cpu", enabled=False):
                return [torch.cat(level) for level in by_level]
        frames = images.permute(0, 2, 3, 1).to(torch.uint8).contiguous().numpy()
        pairs = zip(frames, keys, strict=True)
        views = [create_view(frame, self.augment, number) for frame, (_, number) in pairs]
        return self.store.get_or_compute(np.stack(views))


def create_view(frame: Pixels, augment: Callable[[Tensor], Tensor], number: int) -> Pixels:
    """Augment a uint8 HWC `frame`, seeded by its pixels and `number`. Below 1, it is unchanged."""
    if number < 1:
        return frame
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(zlib.crc32(np.ascontiguousarray(frame), number))
        image = augment(convert_to_input(torch.tensor(frame[None])))[0]
    return image.round().permute(1, 2, 0).to(torch.uint8).numpy()
