"""A trained backbone's first stages as the stem of a genome: their costs and their features."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from evolens.core.card import Card
from evolens.core.console import track_progress
from evolens.core.decoding import Pixels
from evolens.data.frames import Frames
from evolens.evolution.costs import Costs
from evolens.evolution.genome import Shape
from evolens.evolution.settings import SearchSettings
from evolens.nets.backbones.base import Stage
from evolens.nets.backbones.efficientnet import Variant
from evolens.nets.base import convert_to_input, get_input_shape
from evolens.nets.classifier import FrozenStages
from evolens.nets.latency import measure_latency_ms
from evolens.nets.stem import Stem
from evolens.training.datamodule import ImageData
from evolens.training.feature_store import FeatureStore, convert_to_half
from evolens.training.student import Student

SIDE_STEP, MIN_SIDE, PROBE_SIDE = 8, 32, 160  # pixels
_MIN_GROWTH_RATIO = 1.15  # of a limit to a stem's cost; below it, the input is large enough
MAX_VIEW_COUNT = 4  # of each training image, the unaugmented one included
_STEM_FRACTION = 0.85  # of each cost limit; the remainder is for the genome
_MINIMAL_GENOME = "C1,1,4 M"
_WHITENING_IMAGE_COUNT = 128
_CHUNK_PIXELS = 2_000_000  # input pixels whose features are held in single precision at once


class StemProfile(NamedTuple):
    """A stem's input `card`, the `shape` of its output, and its costs for one image."""

    card: Card
    shape: Shape
    costs: Costs
    latency_ms: float  # on one CPU thread; 0 if it was not measured

    def compute_budget_ratio(self, settings: SearchSettings) -> float:
        """Return the factor by which the input's area could grow within the stem's limits."""
        if self.costs.parameters >= (settings.max_params or math.inf):
            return 0
        pairs = (self.latency_ms, settings.max_latency_ms), (self.costs.macs, settings.max_macs)
        ratios = (_STEM_FRACTION * limit / cost for cost, limit in pairs if limit)
        return min(ratios, default=math.inf)

    def describe_costs(self) -> str:
        latency = f"{self.latency_ms:.2f} ms, " if self.latency_ms else ""
        return (
            f"{latency}{self.costs.macs:,} multiply-adds and {self.costs.parameters:,} parameters"
        )


@dataclass(frozen=True)
class StemFactory:
    """Creates stems and students with the weights of `stages`.

    `variant`, `backbone` and `normalise` are arguments of `Student`, as are `model_arguments`.
    """

    stages: Sequence[nn.Module]
    variant: Variant
    backbone: str | None
    normalise: list[float] | None
    model_arguments: dict[str, Any]

    def create_student(self, genome: str, stage_count: int, card: Card) -> Student:
        """Return a student whose stem has no whitening yet, and whose other weights are random."""
        options = self.model_arguments | {"genome": genome}
        module = Student(self.variant, stage_count, self.normalise, self.backbone, **options)
        module.build(card)
        cast(Stem, module.net.normalise).load_stage_weights(self.stages)
        return module

    def create_stem(self, stage_count: int, card: Card) -> Stem:
        """Return the first `stage_count` stages, for the input size of `card`."""
        return cast(Stem, self.create_student(_MINIMAL_GENOME, stage_count, card).net.normalise)

    def create_finalist(
        self, genome: str, weights: dict[str, Any], stem: Stem, card: Card
    ) -> Student:
        """Return the student with `stem` and `weights`, a candidate's state_dict."""
        module = self.create_student(genome, len(stem.stages), card)
        module.load_state_dict(weights | stem.state_dict(prefix="net.normalise."))
        return module

    def profile_stem(self, stage_count: int, card: Card, needs_latency: bool) -> StemProfile:
        """Count the costs of `stage_count` stages, and time them if `needs_latency`."""
        net = self.create_student(_MINIMAL_GENOME, stage_count, card).net
        stem, input_shape = cast(Stem, net.normalise), get_input_shape(card)
        # The counter does not cover the CPU's fused attention kernel.
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            shape = Shape(*stem(torch.zeros(1, *input_shape)).shape[1:])
        parameter_count = sum(parameter.numel() for parameter in stem.parameters())
        # The export folds the product of the projection and whitening matrices into a constant.
        macs = counter.get_total_flops() // 2 - shape.channels**3
        costs = Costs(parameter_count, macs, 0)  # training never runs the stem
        latency = measure_latency_ms(net, input_shape) if needs_latency else 0
        return StemProfile(card, shape, costs, latency)

    def fit_input_size(
        self, stage_count: int, card: Card, settings: SearchSettings, needs_latency: bool
    ) -> StemProfile:
        """Return the largest input up to that of `card` for which the stem is within its limits.

        If there is none, the result exceeds them.
        """
        scale, has_grown = 1.0, False
        if settings.max_latency_ms or settings.max_macs:  # a large input is slow to time
            scale = min(1, PROBE_SIDE / math.sqrt(math.prod(get_input_shape(card)[1:])))
        while True:
            scaled = scale_input(card, scale)
            profile = self.profile_stem(stage_count, scaled, needs_latency)
            ratio = profile.compute_budget_ratio(settings)
            if ratio >= 1 and (has_grown or scale == 1 or ratio < _MIN_GROWTH_RATIO):
                return profile
            if ratio == 0 or (ratio < 1 and max(get_input_shape(scaled)[1:]) == MIN_SIDE):
                return profile
            has_grown |= ratio >= 1
            scale = min(1, scale * 0.98 * math.sqrt(ratio))


def resize_input(card: Card, height: int, width: int) -> Card:
    """Return `card` with an input of `height` x `width` pixels."""
    return replace(card, preprocessing=replace(card.preprocessing, height=height, width=width))


def scale_input(card: Card, scale: float) -> Card:
    """Return `card` with both sides of its input multiplied by `scale`, which is at most 1."""
    sides = (
        max(MIN_SIDE, min(side, SIDE_STEP * round(side * scale / SIDE_STEP) if scale < 1 else side))
        for side in get_input_shape(card)[1:]
    )
    return resize_input(card, *sides)


def create_feature_card(card: Card, features: Frames) -> Card:
    """Return `card` for a network whose input is `features`."""
    height, width, channels = features.pixels.shape[1:]
    preprocessing = replace(card.preprocessing, height=height, width=width, channels=channels)
    return replace(card, preprocessing=preprocessing)


class FeatureExtractor:
    """Computes the outputs of several stems in one pass, with the disk cache of `FeatureStore`.

    Args:
        stems: Of one backbone and for the input size of `card`, in ascending depth.
        image_count: The expected number of images.
    """

    def __init__(
        self, stems: Sequence[Stem], card: Card, image_count: int, device: torch.device
    ) -> None:
        self.stems, deepest = stems, stems[-1]
        levels = [len(stem.stages) for stem in stems]
        net = FrozenStages(deepest.normalizer, deepcopy(deepest.stages), levels).to(device)
        self._store = FeatureStore(net, shape := get_input_shape(card), image_count)
        self._chunk_size = max(1, _CHUNK_PIXELS // (shape.height * shape.width))

    def fit_whitening(self, pixels: Pixels) -> None:
        """Fit each stem's whitening to a sample of `pixels`, uint8 NHWC."""
        count = min(_WHITENING_IMAGE_COUNT, 4 * self._chunk_size + 16)
        indices = np.unique(np.linspace(0, len(pixels) - 1, count).astype(int))
        for stem, maps in zip(self.stems, self._compute_maps(pixels[indices]), strict=True):
            stem.whiten.fit_whitening(maps)

    @torch.no_grad()
    def compute_features(
        self, frames: Frames, data: ImageData | None = None, view_count: int = 1
    ) -> list[Frames]:
        """Return for each stem `view_count` copies of `frames`, with its output as their pixels.

        The features are float16 NHWC. All copies but the first are augmented as `data` specifies.
        """
        arrays: list[Any] = []
        row_index = 0
        for pixels in self._iterate_chunks(frames.pixels, data, view_count):
            pairs = zip(self.stems, self._compute_maps(pixels), strict=True)
            outputs = [convert_to_half(stem.whiten(x)).movedim(1, 3).numpy() for stem, x in pairs]
            arrays = arrays or [
                np.empty((view_count * len(frames), *x.shape[1:]), x.dtype) for x in outputs
            ]
            for array, output in zip(arrays, outputs, strict=True):
                array[row_index : row_index + len(pixels)] = output
            row_index += len(pixels)
        # The features replace the pixels, so those are not copied for each view.
        unloaded = replace(frames, pixels=frames.pixels[:, :0])
        repeated = unloaded.take(np.tile(np.arange(len(frames)), view_count))
        return [replace(repeated, pixels=array) for array in arrays]

    def _iterate_chunks(
        self, pixels: Pixels, data: ImageData | None, view_count: int
    ) -> Iterator[Pixels]:
        starts = range(0, len(pixels), self._chunk_size)
        chunks = [(view, start) for view in range(view_count) for start in starts]
        for view, start in track_progress(chunks, "Running the frozen stages"):
            chunk = pixels[start : start + self._chunk_size]
            yield _augment_pixels(chunk, data) if view and data else chunk

    def _compute_maps(self, pixels: Pixels) -> list[Tensor]:
        """Return each stem's feature map before whitening, NCHW."""
        pairs = zip(self.stems, self._store.get_or_compute(pixels), strict=True)
        return [cast(Stage, stem.stages[-1]).to_feature_map(x.float()) for stem, x in pairs]


def _augment_pixels(pixels: Pixels, data: ImageData) -> Pixels:
    images = data.augment_images(convert_to_input(torch.tensor(pixels)), data.strength)
    return images.round().clamp(0, 255).to(torch.uint8).movedim(1, 3).contiguous().numpy()
