"""A data set from arrays, for a data module that the user writes."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from evolens.core.errors import EvolensError
from evolens.data.class_names import normalize_label
from evolens.data.frames import Dataset
from evolens.data.layouts.idx import IdxImages
from evolens.data.manifest import SPLITS, Manifest, Row
from evolens.data.pipeline import build_dataset
from evolens.data.scanning import ScannedImages, scan_arrays
from evolens.data.settings import DataSettings


def load_arrays(
    pixels: ArrayLike,
    labels: ArrayLike,
    settings: DataSettings,
    *,
    groups: ArrayLike | None,
    splits: ArrayLike | None = None,
    origin: str = "images from arrays",
) -> Dataset:
    """Audit, split and resize images as if they had come from a directory.

    Args:
        pixels: uint8, shaped images, height, width and, for RGB, 3.
        labels: Each image's class, as a name or a number.
        settings: The data module's, for the input size and the fractions of the splits.
        groups: Equal for shots of one part, or None if every image shows a part of its own.
        splits: Each image's split, if the data comes with some: train, val or test.
        origin: What the report calls the data.
    """
    try:
        images = np.asarray(pixels)
    except ValueError:
        raise EvolensError("the images must have one size: resize them, or save files") from None
    has_image_shape = images.ndim == 3 or images.shape[3:] in ((1,), (3,))
    if images.dtype != np.uint8 or not has_image_shape or not images.size:
        raise EvolensError(
            "pixels must be uint8 in 0..255, shaped images x height x width [x 3], "
            f"not {images.dtype} of the shape {images.shape}"
        )
    count, columns = len(images), []
    for name, column in (("labels", labels), ("groups", groups), ("splits", splits)):
        values = np.full(count, "") if column is None else np.asarray(column)
        if values.shape != (count,):
            raise EvolensError(f"{name} has the shape {values.shape}: give one for each of {count}")
        columns.append([normalize_label(str(value)) for value in values.tolist()])
    if "" in columns[0]:
        raise EvolensError(f"image {columns[0].index('')} has no label")
    if unknown := sorted(set(columns[2]) - {"", *SPLITS}):
        raise EvolensError(f"splits holds {unknown[0]!r}: use train, val or test")
    rows = [Row(f"image#{index}", *row) for index, row in enumerate(zip(*columns, strict=True))]
    arrays = IdxImages(Manifest(rows), {"image": images.reshape(*images.shape[:3], -1)})
    return _build_by_content(scan_arrays(arrays, settings), settings, origin)


def _build_by_content(images: ScannedImages, settings: DataSettings, origin: str) -> Dataset:
    """Name images by their digests, so that a stored split survives a change of their order."""
    copy_counts: Counter[str] = Counter()
    rows, original_paths = [], {}
    for row, metadata in zip(images.manifest.rows, images.metadata, strict=True):
        copy_counts[metadata.digest] += 1
        rows.append(row._replace(path=f"{metadata.digest}-{copy_counts[metadata.digest]}"))
        original_paths[rows[-1].path] = row.path
    renamed = replace(
        images,
        manifest=Manifest(rows),
        frames=lambda names, preprocessing: images.frames(
            [original_paths[name] for name in names], preprocessing
        ),
    )
    dataset = build_dataset(renamed, settings, origin)
    splits = {
        split: replace(frames, paths=[original_paths[name] for name in frames.paths])
        for split, frames in dataset.splits.items()
    }
    return replace(dataset, splits=splits)
