"""`fit --folds`: out-of-fold predictions for all training images, and their label review."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np

from evolens.core.card import Card
from evolens.core.decision import Predictions
from evolens.core.errors import UsageError, require
from evolens.core.runs import Run
from evolens.data.folds import (
    HeldOutPredictions,
    assign_folds,
    find_original_indices,
    pool_splits,
    write_out_of_fold,
)
from evolens.data.frames import Dataset, Frames
from evolens.data.stored import StoredData
from evolens.evaluation.label_review import encode_review, find_label_issues, find_unusual_images
from evolens.reporting.rendering import encode_text
from evolens.reporting.result_files import choose_unedited_path, write_result
from evolens.training.accumulation import configure_accumulation
from evolens.training.datamodule import ImageData
from evolens.training.module import Classifier, get_card
from evolens.workflows.fit_config import FitConfig, FitRecord
from evolens.workflows.fit_trainer import create_fold_trainer

logger = logging.getLogger(__name__)


def validate_folds(config: FitConfig) -> None:
    """Raise unless --folds suits the module, and the checkpoint that it starts from."""
    require(config.fold_count != 1, "folds", "0, or 2 or more", config.fold_count)
    if config.fold_count and (hasattr(config.module, "net") or not hasattr(config.module, "build")):
        raise UsageError(
            f"--folds needs an untrained Evolens Classifier, got a {type(config.module).__name__}"
        )
    record = FitRecord.from_checkpoint(config.start_checkpoint)
    # A search's checkpoint has no record.
    path = config.start_path
    settings = record.settings if record else StoredData(Run(path.parent)).config if path else {}
    if settings.get("folds") and not config.fold_count:
        raise UsageError(
            f"{config.start_path} was trained with --folds, on its validation images too, so they "
            "cannot calibrate this run: keep --folds, or train without --ckpt_path"
        )


@contextmanager
def pool_training_data(config: FitConfig) -> Iterator[None]:
    """With --folds, let the data module train on its validation images too, within the block."""
    if not (config.fold_count and isinstance(data := config.data, ImageData)):
        yield
        return
    data.set_dataset(pool_splits(dataset := data.load()))
    try:
        yield
    finally:  # the caller may use the data module for another run
        data.set_dataset(dataset)


def cross_validate(
    config: FitConfig, template: Classifier, run: Run
) -> tuple[Dataset, HeldOutPredictions]:
    """Store the out-of-fold predictions. Return the data, with their images as "val", and them.

    `template` is an untrained copy of the module.
    """
    data = cast(ImageData, config.data)
    if config.out_of_fold_logits is None:
        frames, predictions = _train_folds(config, template, data)
    else:  # the embedding comes from frozen stages, so it is the same in every fold
        frames = data.load().splits["train"].take(find_original_indices(data.load()))
        module = cast(Classifier, config.module)
        embedding = module.predict_frames(frames.pixels, needs_logits=False).embedding
        predictions = Predictions(config.out_of_fold_logits.numpy(), embedding)
    out_of_fold = HeldOutPredictions(predictions, frames.targets, frames.groups)
    write_out_of_fold(run, out_of_fold)
    return replace(data.load(), splits={**data.load().splits, "val": frames}), out_of_fold


def _train_folds(
    config: FitConfig, template: Classifier, data: ImageData
) -> tuple[Frames, Predictions]:
    """Train a copy of `template` for each fold of `data`'s pooled training images.

    Returns the images that are not oversampled copies, and their out-of-fold predictions.
    """
    pooled, fold_count = data.load(), config.fold_count
    frames, originals = pooled.splits["train"], find_original_indices(pooled)
    folds = assign_folds(frames, fold_count, data.settings.split_seed)
    held_out_folds, batches = folds[originals], []
    try:
        for fold in np.unique(held_out_folds):
            logger.info(f"Fold {fold + 1} of {fold_count}")
            train = frames.take(np.flatnonzero(folds != fold))
            data.set_dataset(replace(pooled, splits={**pooled.splits, "train": train}))
            module, trainer = deepcopy(template), create_fold_trainer(config)
            module.build(get_card(data))
            configure_accumulation(trainer, module, data)
            trainer.fit(module, datamodule=data)
            module.to(trainer.strategy.root_device).eval()
            predictions = module.predict_frames(frames.pixels[originals[held_out_folds == fold]])
            batches.append(replace(predictions, maps=None))
    finally:
        data.set_dataset(pooled)
    order = np.argsort(np.argsort(held_out_folds, kind="stable"))
    return frames.take(originals), Predictions.join(batches).take(order)


def write_training_review(
    run: Run, card: Card, held_out: HeldOutPredictions, dataset: Dataset
) -> None:
    """List the training images whose label the out-of-fold predictions contradict."""
    paths = [encode_text(path).decode() for path in dataset.splits["val"].paths]
    decisions = card.decide(held_out[0])
    if card.task == "anomaly":
        issues = find_unusual_images(decisions, paths)
    else:
        issues = find_label_issues(card, decisions, held_out.targets, paths)
    if issues:
        content = encode_review(card, issues)
        path = choose_unedited_path(run.directory / "review-train.csv", content)
        write_result(path, content)
        logger.info(f"Training labels to review: {len(issues)}, listed in {path}.")
