"""A search on a teacher's first stages. They are frozen, so their output is computed once."""

import logging
import time
from typing import Any

import numpy as np
import torch

from evolens.core.errors import EvolensError, require
from evolens.data.frames import Dataset
from evolens.evolution.journal import Journal
from evolens.nas.config import SearchConfig
from evolens.nas.evaluator import DistillationTargets
from evolens.nas.stems import MAX_VIEW_COUNT, FeatureExtractor, StemFactory, create_feature_card
from evolens.nas.teacher import Teacher
from evolens.nets.base import get_input_shape
from evolens.training.datamodule import ImageData
from evolens.training.inference import predict
from evolens.training.student import Student

logger = logging.getLogger(__name__)

_MAX_VIEW_BYTES = 2**29  # of the features of all views
_EXPORT_SECONDS = 10  # to export the teacher and the finalists, for timing and prediction


class DistillationContext:
    """The inputs of a search with a teacher.

    Attributes:
        dataset: The teacher's images, at the students' input size.
        stem: The teacher's first stages, with whitening.
        costs: The costs of `stem`.
        features: The output of `stem` on `dataset`, which the candidates train on.
        finalization_seconds: The estimated time for evaluating the finalists and the teacher.
    """

    def __init__(
        self, teacher: Teacher, config: SearchConfig, journal: Journal, device: torch.device
    ) -> None:
        self.teacher, self.config, module = teacher, config, teacher.module
        levels = module.net.levels
        self.stage_count = count = config.teacher_stages or levels[0]
        require(0 < count <= levels[-1], "teacher_stages", f"1 to {levels[-1]}", count)
        backbone = list(module.net.stages), module.variant, module.backbone, module.normalise
        self._factory = StemFactory(*backbone, config.model_arguments)
        if journal.graft is None:  # it depends on a measurement, which a resumed search must reuse
            journal.append("graft", journal.elapsed, **self._select_input_size())
        assert journal.graft is not None
        height, width, latency = (journal.graft[key] for key in ("height", "width", "latency_ms"))
        logger.info(f"Reusing {count} teacher stages at {height} x {width} px: {latency:.1f} ms.")
        self.dataset = teacher.load_dataset(height, width)
        self.stem = self._factory.create_stem(count, self.dataset.card)
        profile = self._factory.profile_stem(count, self.dataset.card, needs_latency=False)
        self.costs = profile.costs

        start_time = time.monotonic()
        teacher_frames = teacher.data.load_frames(module.card, "train")
        teacher_logits = predict(module.net, teacher_frames.pixels, device).logits
        teacher_seconds, train_count = time.monotonic() - start_time, len(teacher_frames)
        self.features = self._compute_features(device, 2 * profile.shape.size * train_count)
        view_count = len(self.features.splits["train"]) // train_count
        teacher_logits = np.tile(teacher_logits, (view_count, 1))
        self.distillation_targets = DistillationTargets(teacher_logits, latency)
        # At the end, three finalists run on every image and the teacher on the held-out ones.
        image_count = sum(map(len, self.dataset.splits.values()))
        teacher_seconds *= image_count / train_count - 1
        finalist_seconds = 3 * image_count * latency / 1000
        self.finalization_seconds = _EXPORT_SECONDS + teacher_seconds + finalist_seconds

    def create_finalist(self, genome: str, weights: dict[str, Any]) -> Student:
        """Return the student with the stem and `weights`, a candidate's state_dict."""
        return self._factory.create_finalist(genome, weights, self.stem, self.dataset.card)

    def _select_input_size(self) -> dict[str, Any]:
        """Reduce the teacher's input size until the stem is within its fraction of each limit."""
        settings, card = self.config.settings, self.teacher.module.card
        profile = self._factory.fit_input_size(self.stage_count, card, settings, needs_latency=True)
        if profile.compute_budget_ratio(settings) < 1:
            raise EvolensError(
                f"{self.stage_count} of the teacher's stages alone take "
                f"{profile.describe_costs()}: raise the limit or lower --teacher_stages, with a "
                "new --out"
            )
        _, height, width = get_input_shape(profile.card)
        return {"height": height, "width": width, "latency_ms": profile.latency_ms}

    def _compute_features(self, device: torch.device, view_bytes: int) -> Dataset:
        """Compute the stem's output. `view_bytes` is its size for the training images."""
        card, train, val = self.dataset.card, *(self.dataset.splits[s] for s in ("train", "val"))
        data = ImageData(**self.config.data_arguments).set_dataset(self.dataset)
        require(data.policy != "classic", "data.augment", "non-classic with --teacher", data.policy)
        view_count = 1
        if data.strength and (data.policy != "none" or data.transforms):
            view_count = max(1, min(MAX_VIEW_COUNT, _MAX_VIEW_BYTES // view_bytes))
        extractor = FeatureExtractor([self.stem], card, view_count * len(train), device)
        extractor.fit_whitening(train.pixels)
        torch.manual_seed(self.config.settings.seed)
        splits = {
            "train": extractor.compute_features(train, data, view_count)[0],
            "val": extractor.compute_features(val)[0],
        }
        return Dataset(create_feature_card(card, splits["val"]), splits)
