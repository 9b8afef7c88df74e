"""A candidate's fitness: one silent `Trainer.fit`, then scores on the validation split."""

import atexit
import gc
import io
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from evolens.core.decision import Rule
from evolens.core.targets import Targets, flag_correct
from evolens.data.frames import Dataset, Frames
from evolens.evolution.jobs import OVER_LATENCY, Job, Result
from evolens.nas.candidate import Candidate, FadingData
from evolens.nas.importance import ImportanceWeights
from evolens.nas.initialization import initialize_weights, whiten_first_convolution
from evolens.nets.base import get_input_shape
from evolens.nets.genome import GenomeNet
from evolens.nets.latency import measure_latency_ms
from evolens.training.augment import Policy
from evolens.training.datamodule import ImageData
from evolens.training.devices import create_local_trainer, select_precision
from evolens.training.inference import predict
from evolens.training.process import configure_process

QUICK_VALIDATION_SIZE = 3000  # images that score a first training
_REFERENCE_STEP_COUNT = 6000  # a training of at least this length gets --model.lr unchanged
_MAX_LR_FACTOR = 2.5


class DistillationTargets(NamedTuple):
    """Teacher logits, shape `(image_count, class_count)`, and the frozen stem's latency in ms."""

    logits: Any
    latency_ms: float


@dataclass(frozen=True)
class Evaluator:
    """Runs jobs. It is sent to each worker once, and holds no test image."""

    dataset: Dataset
    model: dict[str, Any]  # arguments of GenomeClassifier, ImageData and Trainer
    data: dict[str, Any]
    trainer: dict[str, Any]
    distillation_targets: DistillationTargets | None = None

    def __call__(self, job: Job) -> Result:
        """Train and score a candidate. An exception becomes a failed result."""
        start_time = time.monotonic()
        _prepare_process()
        try:
            return self._evaluate(job, start_time)
        except Exception as error:  # out of memory has no exception type on a CPU
            cause = str(error).strip().partition("\n")[0][:300]
            return Result(job, "failed", f"{type(error).__name__}: {cause}")
        finally:
            gc.collect()  # a Trainer and its module form a reference cycle

    @cached_property
    def _device(self) -> torch.device:
        return create_local_trainer(**self.trainer, barebones=True).strategy.root_device

    @cached_property
    def _trainer_options(self) -> dict[str, Any]:
        return {"precision": select_precision(self._device), **self.trainer}

    @cached_property
    def _quick_validation(self) -> Frames:
        return _sample_frames(self.dataset.splits["val"], QUICK_VALIDATION_SIZE)

    def _evaluate(self, job: Job, start_time: float) -> Result:
        card, targets = self.dataset.card, self.distillation_targets
        torch.manual_seed(job.seed)
        module = Candidate(job.genome, **self.model)
        module.build(card)
        if targets:
            module.net.normalise = torch.nn.Identity()
            module.teacher_logits = torch.tensor(targets.logits)
        latency = None
        if job.measure_latency:
            latency = measure_latency_ms(module.net, get_input_shape(card))
            latency += targets.latency_ms if targets else 0
            if latency > (job.max_latency_ms or math.inf):
                return Result(job, "refused", OVER_LATENCY, latency_ms=latency)

        data = self._create_data(job)
        module.start_time, module.time_limit = start_time, job.seconds or math.inf
        self._fit_candidate(job, module, data)

        val = self._quick_validation if job.stage == "evolve" else self.dataset.splits["val"]
        logits = predict(module.net, val.pixels, self._device).logits
        weights = module.cpu().state_dict() if job.stage == "final" else None
        seconds = module.seconds_per_image * module.image_count
        result = Result(job, images=module.image_count, seconds=seconds, latency_ms=latency)
        return self._add_scores(result, logits, val.targets, weights)

    def _add_scores(self, result: Result, logits: Any, targets: Targets, weights: Any) -> Result:
        """Return `result` with the scores of held-out `logits`, and `weights` serialized."""
        if not np.isfinite(logits).all():
            return Result(result.job, "failed", "its training diverged; try a lower --model.lr")
        buffer = io.BytesIO()
        if weights:
            torch.save(weights, buffer)
        loss = compute_balanced_loss(logits, targets, self.dataset.card.normal_index)
        accuracy = float(flag_correct(logits, targets).mean())
        return replace(result, loss=loss, accuracy=accuracy, weights=buffer.getvalue() or None)

    def _fit_candidate(self, job: Job, module: Candidate, data: ImageData) -> None:
        """Run `Trainer.fit`, with the recipe adapted to the job's length and stage."""
        is_from_scratch = module.muon and not self.distillation_targets
        if is_from_scratch and module.schedule == "one_cycle":
            module.schedule = "trapezoid"  # not in search.yaml, or older journals would not resume
        image_count = job.images or job.expected_images
        if image_count and module.schedule in ("one_cycle", "trapezoid"):
            # A short cycle needs a higher peak, or it favours shallow networks, which start fast.
            ratio = _REFERENCE_STEP_COUNT * data.batch_size / image_count
            factor = min(_MAX_LR_FACTOR, max(1, ratio ** (1 / 3)))
            module.lr *= factor
            module.weight_decay *= factor**2  # which keeps the total decay constant
        net, train = cast(GenomeNet, module.net), data.load().splits["train"]
        with ExitStack() as stack:
            if is_from_scratch:
                initialize_weights(net)
            if is_from_scratch and job.stage == "final" and isinstance(data, FadingData):
                stack.enter_context(whiten_first_convolution(net, train.pixels))
                module.importance = data.importance = ImportanceWeights(len(train), self._device)
            self._create_trainer(job, data).fit(module, data)

    def _create_data(self, job: Job) -> ImageData:
        train = _sample_frames(self.dataset.splits["train"], job.subset)
        data = (FadingData if job.stage in ("strength", "final") else ImageData)(**self.data)
        data.set_dataset(replace(self.dataset, splits={**self.dataset.splits, "train": train}))
        data.augment = cast(Policy | None, job.policy) or data.augment
        data.strength *= 0 if self.distillation_targets else job.strength  # already augmented
        # Batches shrink where large ones would leave too few optimizer steps.
        data.batch_size = min(data.batch_size, max(16, (job.images or 8 * len(train)) // 128))
        return data

    def _create_trainer(self, job: Job, data: ImageData) -> Trainer:
        epochs = steps = -1
        if job.images is not None:
            train_size = len(data.load().splits["train"])
            accumulation_steps = self.trainer.get("accumulate_grad_batches", 1)
            steps_per_epoch = math.ceil(len(data.train_dataloader()) / accumulation_steps)
            epochs = math.ceil(job.images / train_size)
            steps = math.ceil(steps_per_epoch * job.images / train_size)
        limits = {"max_epochs": epochs, "max_steps": steps, "limit_val_batches": 0}
        return create_local_trainer(**self._trainer_options, **limits, barebones=True)


def compute_balanced_loss(logits: Any, targets: Targets, normal_index: int | None = None) -> float:
    """Cross-entropy at the best temperature, with every class weighted equally.

    The temperature removes the confidence level, which label smoothing and dropout shift. With a
    label matrix, each fault's positives and negatives are the classes of a binary cross-entropy.
    """
    logits = logits.astype(np.float64)
    if targets.ndim == 2:
        is_fault = np.arange(logits.shape[1]) != normal_index
        odds = Rule().compute_fault_odds(logits, normal_index)[:, is_fault].ravel()
        logits, labels = np.c_[np.zeros_like(odds), odds], targets[:, is_fault].ravel().astype(int)
        strata = 2 * (np.arange(len(labels)) % is_fault.sum()) + labels
    else:
        labels = strata = targets
    counts, rows = np.bincount(strata), np.arange(len(labels))
    weights = 1 / (counts[strata] * np.count_nonzero(counts))

    def compute_loss(inverse_temperature: float) -> float:
        return float(-weights @ log_softmax(inverse_temperature * logits, axis=1)[rows, labels])

    return float(minimize_scalar(compute_loss, bounds=(0.25, 8), options={"xatol": 0.01}).fun)


def _sample_frames(frames: Frames, count: int | None) -> Frames:
    """Return a deterministic sample of about `count` images that has every class."""
    if count is None or count >= len(frames):
        return frames
    order = np.random.default_rng(0).permutation(len(frames))
    rows = np.union1d(order[:count], order[np.unique(frames.labels[order], return_index=True)[1]])
    return frames.take(rows)


@cache
def _prepare_process() -> None:
    configure_process()
    torch.set_num_threads(1)  # parallel workers are faster than threads, and deterministic
    gc.freeze()  # or each collection would walk all of torch
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
