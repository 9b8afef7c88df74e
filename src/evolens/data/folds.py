"""Grouped cross-validation: the folds of a data set, and a run's out-of-fold predictions."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evolens.core.decision import Ints, Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import EvolensError
from evolens.core.files import write_atomically
from evolens.core.runs import Run
from evolens.core.targets import Targets
from evolens.data.frames import Dataset, Frames
from evolens.data.splitting.stratified import split_groups
from evolens.data.stored import StoredData


class HeldOutPredictions(NamedTuple):
    """Predictions on images that their network was not trained on, with the ground truth."""

    predictions: Predictions
    targets: Targets
    groups: Ints


def pool_splits(dataset: Dataset) -> Dataset:
    """Return `dataset` with its validation images appended to its training images."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    array_fields = ("pixels", "labels", "groups", "label_matrix")
    arrays = {
        name: np.concatenate([getattr(train, name), getattr(val, name)])
        for name in array_fields
        if getattr(train, name) is not None
    }
    pooled = Frames(paths=[*train.paths, *val.paths], **arrays)  # type: ignore[arg-type]
    return replace(dataset, splits={**dataset.splits, "train": pooled})


def find_original_indices(pooled: Dataset) -> Ints:
    """Return the indices of the `pooled` training images that are not oversampled copies."""
    is_original = np.ones(len(pooled.splits["train"]), bool)
    rows = pooled.manifest.rows if pooled.manifest else ()
    is_copy = [bool(row.top_up) for row in rows if row.split == "train"]
    if any(is_copy):
        is_original[: len(is_copy)] = np.logical_not(is_copy)
    return np.flatnonzero(is_original)


def assign_folds(frames: Frames, fold_count: int, seed: int = 0) -> Ints:
    """Return each frame's fold, stratified by label, with each group in one fold."""
    if (group_count := len(np.unique(frames.groups))) < 2:
        raise EvolensError(f"cross-validation needs at least 2 groups of images, got {group_count}")
    names = ["train", *map(str, range(1, fold_count))]  # the splitter requires the first name
    groups, fractions = frames.groups.tolist(), dict.fromkeys(names, 1 / fold_count)
    splits = split_groups(list(map(str, frames.labels)), groups, {}, fractions, seed)
    return np.array([names.index(splits[group]) for group in groups])


def write_out_of_fold(run: Run, held_out: HeldOutPredictions) -> None:
    """Store a run's out-of-fold predictions."""
    predictions, targets, groups = held_out
    arrays = {"logits": predictions.logits, "embedding": predictions.embedding}
    with write_atomically(run.out_of_fold) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, targets=targets, groups=groups, **arrays)


def predict_validation(
    data: StoredData,
    val: Frames,
    predict: Callable[[Pixels], Predictions],
    is_main_model: bool = True,
) -> HeldOutPredictions:
    """Return `predict`'s outputs on `val`; or the stored ones, if the run trained on `val`.

    `is_main_model` is false for another checkpoint than the run's best.
    """
    if not data.config.get("folds"):
        return HeldOutPredictions(predict(val.pixels), val.targets, val.groups)
    if not (is_main_model and data.run.out_of_fold.is_file()):
        raise EvolensError(
            f"{data.run} used --folds, so it trained on its validation images too, and only its "
            f"finished best.ckpt has held-out predictions, in {data.run.out_of_fold.name}"
        )
    with np.load(data.run.out_of_fold) as arrays:
        predictions = Predictions(arrays["logits"], arrays["embedding"])
        return HeldOutPredictions(predictions, arrays["targets"], arrays["groups"])
