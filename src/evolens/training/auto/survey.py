"""What the input size depends on, read before any image is decoded."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from evolens.core.decoding import ImageDecoder
from evolens.core.errors import ImageError
from evolens.data.layouts.idx import is_idx
from evolens.data.layouts.reader import read_layout
from evolens.data.sources import resolve_root
from evolens.training.datamodule import ImageData

_SAMPLE_COUNT = 200  # headers
_VARYING_ASPECT = 0.15  # the standard deviation of the aspect ratio's logarithm


class Survey(NamedTuple):
    """The training and validation images.

    Attributes:
        size: Their typical height and width.
        is_size_fixed: The settings or the data module determine the frames' size.
        has_varying_aspect: Stretching them to one size would distort them differently.
        is_anomaly: They have one label.
    """

    image_count: int
    size: tuple[int, int]
    is_size_fixed: bool
    has_varying_aspect: bool
    is_anomaly: bool


def survey_images(data: ImageData) -> Survey:
    """Read the file listing and a sample of headers; or load `data`, if that needs no choice."""
    settings = data.settings
    if type(data).read is ImageData.read and not (settings.size or data.is_loaded):
        root = resolve_root(settings)
        manifest = None if is_idx(root) else read_layout(root, columns=settings.columns)[0]
        rows = [row for row in manifest.rows if row.split != "test"] if manifest else []
        sizes = []
        for row in rows[:: max(1, len(rows) // _SAMPLE_COUNT)]:
            with suppress(ImageError):  # loading reports it
                decoder = ImageDecoder(manifest.resolve_path(row))  # type: ignore[union-attr]
                left, top, right, bottom = settings.roi or (0, 0, decoder.width, decoder.height)
                sizes.append((bottom - top, right - left))
        if manifest and sizes:
            has_test = len(rows) < len(manifest.rows)
            count = round(len(rows) * (1 if has_test else 1 - settings.test_fraction))
            is_varying = bool(np.diff(np.log(sizes)).std() > _VARYING_ASPECT)
            sides = np.median(sizes, axis=0)
            if is_varying:  # in coarse steps, so that a few more images keep the cached features
                sides = 2 ** (np.round(3 * np.log2(np.quantile(sizes, 0.8, axis=0))) / 3)
            height, width = map(round, sides)
            is_anomaly = len({row.label for row in rows}) == 1
            return Survey(max(1, count), (height, width), False, is_varying, is_anomaly)
    dataset = data.load()
    count, card = len(dataset.splits["train"]) + len(dataset.splits["val"]), dataset.card
    size = card.preprocessing.height, card.preprocessing.width
    return Survey(count, size, True, False, card.task == "anomaly")
