"""The fitness of a genome on pretrained stages: one `Trainer.fit` for each fold."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from evolens.core.decision import Flags, Ints, Predictions
from evolens.data.frames import Dataset, Frames
from evolens.evolution.genome import Gene, format_genome, parse_genome
from evolens.evolution.jobs import OVER_LATENCY, Job, Result
from evolens.nas.candidate import Candidate
from evolens.nas.evaluator import Evaluator
from evolens.nas.stems import create_feature_card
from evolens.nets.base import get_input_shape
from evolens.nets.latency import measure_latency_ms
from evolens.training.datamodule import ImageData
from evolens.training.inference import predict

BATCH_SIZE = 32
TRAINING_FOLD = -1  # of images that are never held out
_LR_FACTOR, _SMOOTHING_FACTOR = 2, 0.3  # of --model.lr and --model.label_smoothing
_LATENCY_MARGIN = 1.03  # the stem and the genome's layers are timed apart


@dataclass(frozen=True, kw_only=True)
class StemEvaluator(Evaluator):
    """Runs jobs whose genomes start with a B gene. Of `dataset`, it reads only the card.

    A final job's `weights` hold a `state_dict`. With several folds, that network trains on all
    images, and `logits` (out of fold) and `embedding` (its own) have a row for each held-out one.

    Args:
        features: For each B gene, its output for all images, then for each further view of them.
        latencies: For each B gene, its latency in ms.
        folds: Each image's fold, or `TRAINING_FOLD`.
        held_out: The indices of the images that are scored, ascending.
    """

    features: Mapping[Gene, Frames]
    latencies: Mapping[Gene, float]
    folds: Ints
    held_out: Ints

    def _evaluate(self, job: Job, start_time: float) -> Result:
        stem_gene, *genes = parse_genome(job.genome)
        features, genome = self.features[stem_gene], format_genome(tuple(genes))
        latency = None
        if job.measure_latency:
            module = self._create_candidate(genome, features)
            latency = measure_latency_ms(module.net, get_input_shape(module.card))
            latency = _LATENCY_MARGIN * (latency + self.latencies[stem_gene])
            if latency > (job.max_latency_ms or math.inf):
                return Result(job, "refused", OVER_LATENCY, latency_ms=latency)

        scored_folds, card = self.folds[self.held_out], self.dataset.card
        masks = [self.folds != fold for fold in np.unique(scored_folds)]
        trains_on_all = job.stage == "final" and TRAINING_FOLD not in self.folds
        masks += [np.ones_like(masks[0])] * trains_on_all
        logits = np.zeros((len(self.held_out), len(card.classes)), np.float32)
        training_start, image_counts = time.monotonic(), []
        torch.manual_seed(job.seed)
        for index, is_training in enumerate(masks):
            remaining_seconds = start_time + (job.seconds or math.inf) - time.monotonic()
            seconds = max(0.1, remaining_seconds / (len(masks) - index))
            module = self._train_candidate(job, genome, features, is_training, seconds)
            image_counts.append(module.image_count)
            if (is_scored := ~is_training[self.held_out]).any():
                logits[is_scored] = self._predict(module, features, is_scored).logits
        weights: dict[str, Any] = {}
        if trains_on_all:
            embedding = self._predict(module, features, slice(None)).embedding
            weights = {"logits": torch.tensor(logits), "embedding": torch.tensor(embedding)}
        if job.stage == "final":
            weights["state_dict"] = module.cpu().state_dict()
        seconds = time.monotonic() - training_start  # of all folds, as the budget needs it
        images = round(np.mean(image_counts))
        result = Result(job, images=images, seconds=seconds, latency_ms=latency)
        return self._add_scores(result, logits, features.targets[self.held_out], weights)

    def _create_candidate(self, genome: str, features: Frames) -> Candidate:
        module = Candidate(genome, **self.model)
        module.build(create_feature_card(self.dataset.card, features))
        module.net.normalise = torch.nn.Identity()
        return module

    def _train_candidate(
        self, job: Job, genome: str, features: Frames, is_training: Flags, seconds: float
    ) -> Candidate:
        """Train on all views of the images in the mask `is_training`, for at most `seconds`."""
        module = self._create_candidate(genome, features)
        # A few layers on whitened features tolerate a higher rate, and `A` regularizes them.
        module.lr *= _LR_FACTOR
        module.label_smoothing *= _SMOOTHING_FACTOR
        module.start_time, module.time_limit = time.monotonic(), seconds
        view_count = len(features) // len(self.folds)
        train = features.take(np.flatnonzero(np.tile(is_training, view_count)))
        data = ImageData(**self.data)
        data.augment, data.strength = "none", 0  # the views are already augmented
        data.set_dataset(Dataset(module.card, {"train": train, "val": train}))  # never validated
        data.batch_size = min(data.batch_size, BATCH_SIZE, max(16, len(train) // 8))
        self._create_trainer(job, data).fit(module, data)
        return module

    def _predict(self, module: Candidate, features: Frames, rows: Flags | slice) -> Predictions:
        """Return the outputs of `module` for `rows` of `held_out`."""
        return predict(module.net, features.pixels[self.held_out[rows]], self._device)
