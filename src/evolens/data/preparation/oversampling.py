"""Augmented copies of training images."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from evolens.core.decoding import ImageDecoder, Pixels, Preprocessing
from evolens.data import png
from evolens.data.parallel import run_in_threads

Method = Literal["safe", "crop"]
Augmentation = Callable[[Pixels, int], Pixels]  # takes an image and a seed


class CopyTask(NamedTuple):
    """One augmented copy to write."""

    source: str
    target: Path
    seed: int


def _create_classic_crop() -> Augmentation:
    from unittest.mock import MagicMock

    # imgaug installs two builds of OpenCV over each other, and the one that usually remains cannot
    # load without libGL. Its crop never calls OpenCV, so a mock replaces it during the import.
    mock_cv2 = MagicMock()
    sys.modules.setdefault("cv2", mock_cv2)
    try:
        from imgaug.augmenters import Crop
    finally:
        if sys.modules["cv2"] is mock_cv2:
            del sys.modules["cv2"]
    return lambda image, seed: Crop(percent=(0, 0.1), keep_size=False, seed=seed)(image=image)


def _scale_and_translate(image: Pixels, seed: int) -> Pixels:
    """Scale `image` by 0.96 to 0.98 and translate it by up to 1%, so that nothing is cropped."""
    rng, (height, width) = np.random.default_rng(seed), image.shape[:2]
    size, padding = np.array([width, height]), [2 + side // 25 for side in (width, height)]
    center = padding + size * (0.5 + rng.uniform(-0.01, 0.01, 2))
    half_extent = size / 2 / rng.uniform(0.96, 0.98)
    padded = np.pad(image, [(padding[1],), (padding[0],), (0,)], "edge")
    padded_image = Image.fromarray(padded[..., 0] if padded.shape[2] == 1 else padded)
    box = *(center - half_extent), *(center + half_extent)
    return np.asarray(padded_image.resize((width, height), Image.Resampling.BILINEAR, box))


def write_augmented_copies(
    tasks: Sequence[CopyTask], method: Method, bit_depth: int | None
) -> None:
    """Write the copy of each of `tasks` as an 8-bit PNG."""
    augment = _create_classic_crop() if tasks and method == "crop" else _scale_and_translate

    def write_copy(task: CopyTask) -> None:
        decoder = ImageDecoder(task.source)
        channels = 1 if decoder.grey else 3
        full_size = Preprocessing(decoder.height, decoder.width, channels, None, bit_depth)
        pixels = augment(decoder.decode_frame(full_size), task.seed)
        task.target.write_bytes(png.encode_png(np.ascontiguousarray(pixels)))

    run_in_threads(write_copy, tasks, "Topping up")
