"""A search on frozen pretrained stages, whose depth and input size are a gene."""

import io
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from evolens.core.card import Card
from evolens.core.decision import Ints, Predictions
from evolens.core.errors import EvolensError, ImageError
from evolens.core.files import write_atomically
from evolens.core.runs import Run
from evolens.data.cache import open_cache
from evolens.data.folds import HeldOutPredictions, assign_folds, find_original_indices, pool_splits
from evolens.data.frames import Dataset, Frames
from evolens.data.manifest import SPLITS
from evolens.data.sources import resolve_root
from evolens.evolution.costs import Problem
from evolens.evolution.driver import Callback
from evolens.evolution.engine import Engine
from evolens.evolution.genome import Gene, format_genome, parse_genome
from evolens.evolution.jobs import OVER_LATENCY, Job, Result
from evolens.evolution.journal import Journal
from evolens.nas.callbacks import get_finalist_path
from evolens.nas.config import SearchConfig
from evolens.nas.stem_evaluator import TRAINING_FOLD, StemEvaluator
from evolens.nas.stem_plan import (
    StemPlan,
    choose_fold_count,
    choose_variant,
    count_final_predictions,
    estimate_parallel_speedup,
    find_reason_for_scratch,
    plan_stems,
)
from evolens.nas.stems import FeatureExtractor, StemFactory, resize_input
from evolens.nets.backbones.efficientnet import Variant
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import IMAGENET_MEAN, IMAGENET_STD, get_input_shape
from evolens.nets.latency import measure_latency_ms
from evolens.nets.stem import Stem
from evolens.training import checkpoints
from evolens.training.auto.invariance import find_invariances
from evolens.training.auto.survey import Survey

logger = logging.getLogger(__name__)

_FINALIST_SECONDS = 5  # to export a finalist, for timing and prediction
# Tracing, and small batches that run in torch, take as long as this many images in ONNX Runtime.
_OVERHEAD_IMAGE_COUNT = 300


def open_pretrained_context(
    config: SearchConfig, survey: Survey, journal: Journal, run: Run, device: torch.device
) -> PretrainedContext | None:
    """Return None for a search from scratch. A journal that has begun keeps its own choice."""
    if journal.graft is None and journal.budget is None:
        reason = find_reason_for_scratch(config, survey)
        try:
            if reason is None:
                plan = _create_plan(config, survey, device)
                journal.append("graft", journal.elapsed, **asdict(plan))
        except EvolensError as error:  # the limits are too low, or the weights are unavailable
            if config.pretrained or config.pretrained_weights:
                raise
            logger.warning(f"The networks train from scratch, because {error}")
        if reason and config.data.settings.root and config.settings.space != "classic":
            hint = "" if config.pretrained is False else " --pretrained true overrides that."
            logger.info(f"The networks train from scratch, because {reason}.{hint}")
    if journal.graft is None:
        return None
    return PretrainedContext(config, StemPlan.from_dict(journal.graft), run, device)


def validate_journal(config: SearchConfig, journal: Journal) -> None:
    """Raise if `journal` has begun with another --pretrained or --folds than `config` gives."""
    if config.teacher or (journal.graft is None and journal.budget is None):
        return
    fold_count = journal.graft.get("fold_count", 0) if journal.graft else 0
    for flag, stored, value in (
        ("--pretrained", journal.graft is not None, config.pretrained),
        ("--folds", fold_count, config.fold_count),
    ):
        if value is not None and value != stored:
            raise EvolensError(
                f"{journal.path.parent} holds a search with another recipe: {flag} was {stored} "
                f"and is now {value}. Undo that, or choose another --out."
            )


def _create_plan(config: SearchConfig, survey: Survey, device: torch.device) -> StemPlan:
    dataset, variant = config.data.load(), choose_variant(config, survey)
    factory = _load_stages(config, variant)
    stems, view_count = plan_stems(config, survey, factory, device.type == "cpu")
    invariances = find_invariances(dataset.splits["train"], dataset.card)
    return StemPlan(
        variant,
        stems,
        letterbox=dataset.card.preprocessing.letterbox or survey.has_varying_aspect,
        standardize=invariances.has_varying_exposure and not invariances.brightness_classes,
        fold_count=choose_fold_count(dataset) if config.fold_count is None else config.fold_count,
        view_count=view_count,
    )


def _load_stages(config: SearchConfig, variant: Variant, standardize: bool = False) -> StemFactory:
    preprocessing = config.data.load().card.preprocessing
    stages = create_backbone(variant, None, preprocessing, True, config.pretrained_weights).stages
    normalise = None if standardize else [IMAGENET_MEAN, IMAGENET_STD]
    return StemFactory(stages, variant, None, normalise, config.model_arguments)


class PretrainedContext(Callback):
    """The inputs of a search on pretrained stages. As a callback, it stores the finalists."""

    def __init__(
        self, config: SearchConfig, plan: StemPlan, run: Run, device: torch.device
    ) -> None:
        self.config, self.plan, self.run, self.device = config, plan, run, device
        self.dataset = config.data.load()
        self.image_count = len(self.dataset.splits["train"]) + len(self.dataset.splits["val"])
        self._stems: dict[Gene, Stem] = {}  # with whitening; `create_evaluator` fills it

    @property
    def train_size(self) -> int:
        """The number of images that a finalist trains on, views included."""
        count = self.image_count if self.plan.fold_count else len(self.dataset.splits["train"])
        return self.plan.view_count * count

    @property
    def short_images(self) -> int:
        """The default length of a candidate's training on one fold."""
        return 32 * max(20, round(self.image_count**0.7))

    @property
    def finalization_seconds(self) -> float:
        """The estimated time to calibrate and test the winner and two cheaper finalists."""
        count = count_final_predictions(self.dataset) + _OVERHEAD_IMAGE_COUNT
        latencies = [stem.latency_ms for stem in self.plan.stems]
        seconds_per_image = (max(latencies) + 2 * float(np.median(latencies))) / 1000
        return 3 * _FINALIST_SECONDS + count * seconds_per_image / estimate_parallel_speedup()

    def describe(self) -> str:
        """Return the plan in sentences, for the log."""
        plan, variant = self.plan, self.plan.variant.upper()
        stems = "; ".join(
            "{} at {} x {} px".format(*stem.values) + f", {stem.latency_ms:.1f} ms"
            for stem in plan.stems
        )
        lines = [
            f"The genomes grow on pretrained stages of EfficientNet-{variant}, which suit "
            f"{self.image_count:,} photographs; --pretrained false trains from scratch.",
            f"The first gene chooses the stages: {stems}.",
        ]
        if plan.fold_count:
            lines.append(
                f"Fitness is cross-validated in {plan.fold_count} folds of the training and "
                "validation images, and the finalists train on all of them."
            )
        return "\n".join(lines)

    def extend_problem(self, problem: Problem) -> Problem:
        """Return `problem` with the plan's stems as the values of the first gene."""
        stems = {
            stem.gene: replace(problem, shape=stem.shape, stem=stem.costs)
            for stem in self.plan.stems
        }
        return replace(next(iter(stems.values())), stems=stems)

    def create_evaluator(self, trainer_arguments: dict[str, Any]) -> StemEvaluator:
        """Compute the features of every stem, with one pass for each input size."""
        config, plan = self.config, self.plan
        features: dict[Gene, Frames] = {}
        genes = sorted((stem.gene for stem in plan.stems), key=lambda gene: gene.values[::-1])
        for _, group in groupby(genes, key=lambda gene: gene.values[1:]):
            card = self._get_card((same_size := list(group))[0])
            frames = pool_splits(self._load_splits(card, ("train", "val"))).splits["train"]
            stems = [self._factory.create_stem(gene.values[0], card) for gene in same_size]
            extractor = FeatureExtractor(stems, card, plan.view_count * len(frames), self.device)
            extractor.fit_whitening(frames.pixels)
            torch.manual_seed(config.settings.seed)
            outputs = extractor.compute_features(frames, config.data, plan.view_count)
            features.update(zip(same_size, outputs, strict=True))
            self._stems.update(zip(same_size, stems, strict=True))
        pooled, train_count = pool_splits(self.dataset), len(self.dataset.splits["train"])
        folds = np.where(np.arange(self.image_count) < train_count, TRAINING_FOLD, 0)
        held_out: Ints = np.arange(train_count, self.image_count)
        if plan.fold_count:
            seed = config.data.settings.split_seed
            folds = assign_folds(pooled.splits["train"], plan.fold_count, seed)
            held_out = find_original_indices(pooled)
        return StemEvaluator(
            Dataset(self.dataset.card, {}),
            config.model_arguments,
            config.data_arguments,
            trainer_arguments,
            features=features,
            latencies={stem.gene: stem.latency_ms for stem in plan.stems},
            folds=folds,
            held_out=held_out,
        )

    def on_result(self, engine: Engine, result: Result) -> None:
        """Write a finalist's files before the journal records its result."""
        if not result.weights:
            return
        content = torch.load(io.BytesIO(result.weights), weights_only=True)
        stem_gene, *genes = parse_genome(result.job.genome)
        stem, card = self._stems[stem_gene], self._get_card(stem_gene)
        weights, path = content.pop("state_dict"), get_finalist_path(self.run, result.job)
        module = self._factory.create_finalist(format_genome(tuple(genes)), weights, stem, card)
        if content:
            arrays_path = path.with_suffix(".npz")
            with write_atomically(arrays_path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **{name: x.numpy() for name, x in content.items()})
        checkpoints.save_module(module, path)

    def verify_latencies(self, journal: Journal) -> None:
        """Time each new finalist as a whole, and refuse those over --max_latency_ms.

        Its stem and its other layers were timed apart. The fastest finalist is always kept.
        """
        if (limit := self.config.settings.max_latency_ms) is None:
            return
        finals = [r for r in journal.results.values() if (r.job.stage, r.status) == ("final", "ok")]
        latencies = {
            result: result.latency_ms or self._measure_finalist(result.job, limit)
            for result in finals
        }
        if (fastest := min(latencies.values(), default=0)) > limit:
            logger.warning(
                f"The fastest finalist now takes {fastest:.2f} ms, over --max_latency_ms "
                f"{limit:g}: this machine has slowed down since the candidates were timed."
            )
        for result, latency in latencies.items():
            verified = replace(result, latency_ms=latency)
            if latency > max(limit, fastest):
                verified = replace(verified, status="refused", error=OVER_LATENCY)
            if verified != result:
                journal.record(verified, journal.elapsed)

    def _measure_finalist(self, job: Job, limit: float) -> float:
        """Return the latency in ms. One over `limit` is measured again, as load can cause it."""
        module = checkpoints.load_module(get_finalist_path(self.run, job))
        measure = partial(measure_latency_ms, module.net, get_input_shape(module.card))
        return latency if (latency := measure()) <= limit else min(latency, measure())

    def load_finalist_data(self, job: Job) -> tuple[Dataset, HeldOutPredictions | None]:
        """Return the images at the input size of a finalist, and its out-of-fold predictions.

        With folds, "train" has the validation images too, and "val" those that are predicted.
        """
        dataset = self._load_splits(self._get_card(parse_genome(job.genome)[0]), SPLITS)
        if not self.plan.fold_count:
            return dataset, None
        dataset = pool_splits(dataset)
        frames = dataset.splits["train"].take(find_original_indices(dataset))
        with np.load(get_finalist_path(self.run, job).with_suffix(".npz")) as arrays:
            predictions = Predictions(arrays["logits"], arrays["embedding"])
        out_of_fold = HeldOutPredictions(predictions, frames.targets, frames.groups)
        return replace(dataset, splits={**dataset.splits, "val": frames}), out_of_fold

    @cached_property
    def _factory(self) -> StemFactory:
        return _load_stages(self.config, self.plan.variant, self.plan.standardize)

    def _get_card(self, stem_gene: Gene) -> Card:
        card = resize_input(self.dataset.card, *stem_gene.values[1:])
        preprocessing = replace(card.preprocessing, letterbox=self.plan.letterbox)
        return replace(card, preprocessing=preprocessing)

    def _load_splits(self, card: Card, names: Sequence[str]) -> Dataset:
        """Decode the splits `names` for `card`, as the exported model would."""
        splits = {name: self.dataset.splits[name] for name in names}
        if card.preprocessing != self.dataset.card.preprocessing:
            splits = {name: self._decode_frames(frames, card) for name, frames in splits.items()}
        return replace(self.dataset, card=card, splits=splits)

    def _decode_frames(self, frames: Frames, card: Card) -> Frames:
        root, preprocessing = resolve_root(self.config.data.settings), card.preprocessing
        with open_cache(root, preprocessing.bit_depth) as cache:
            results = cache.scan(frames.paths, preprocessing)
            for path, result in zip(frames.paths, results, strict=True):
                if isinstance(result, ImageError):
                    raise EvolensError(f"{path} can no longer be read ({result}): restore it")
            return replace(frames, pixels=cache.read_frames(frames.paths, preprocessing))
