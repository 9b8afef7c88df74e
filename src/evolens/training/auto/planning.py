"""The input sizes and the candidate heads that the data and the time allow."""

import math
import time
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from evolens.core.card import Card
from evolens.evolution.genome import Shape
from evolens.nets.blend import HEAD_WIDTH, Extractor
from evolens.nets.latency import measure_latency_ms
from evolens.nets.recipe import MIN_SIDE, BackboneRecipe, HeadRecipe
from evolens.training.auto.invariance import Invariances
from evolens.training.head_fitting import BATCH_SIZE
from evolens.training.inference import Predictor, get_batch_size

Size = tuple[int, int]  # height and width

# Shares of the time budget. The remainder covers decoding, calibration and estimation errors.
FEATURE_SHARE = 0.22  # for each backbone's features
_HEAD_SHARE = 0.06  # for all fits of each head that is trained by gradient descent
_PROBE_SHARE = 0.002  # for timing each backbone
_MAX_FEATURE_BYTES = 3e9  # of one view of all images
_MAX_UPSCALING, _SMALL_FRAME_PIXELS = 16, 50_000  # by area; backbones need some extent
_FRAME_PIXELS = {False: 420_000, True: 200_000}  # the usual maximum, by whether only good images
_MAX_REDUCTION = 20  # by area; a large frame's faults may be small
_TRANSFORMER_AREA = 0.42  # of a CNN's input, since a pixel costs five times as much
_MAX_TILE_PIXELS = 110_000  # attention is quadratic in a tile's area
LAST_DETECTOR_LEVEL = 5  # only the linear heads read a later stage
_PROBE_SIZE = (224, 224)
_STORAGE_OVERHEAD = 1.15  # of hashing, converting and writing the features
_STEP_OVERHEAD_SECONDS, _CONV_COST = 0.004, 3  # the latter relative to a peaks head
_SMALL_SET_COUNT = 100  # images; so few rarely reach the time limit
_LARGE_SET_COUNT = 1000  # images; with more, a classifier's distance heads store fewer patches


class BackboneProfile(NamedTuple):
    """A backbone's structure, and its costs per input pixel on this machine."""

    name: str
    is_transformer: bool
    levels: list[int]
    seconds: float
    latency_ms: float  # on one CPU thread; 0 if it was not measured
    value_counts: dict[int, float]  # of each level's feature map


def profile_backbone(
    name: str,
    planner: Planner,
    weight_files: Mapping[str, str],
    device: torch.device,
    last_level: int = 7,
) -> BackboneProfile:
    """Load the backbone `name` up to `last_level`, and time it on `device`."""
    is_anomaly, needs_latency = planner.is_anomaly, bool(planner.max_latency_ms)
    last_level = min(last_level, LAST_DETECTOR_LEVEL) if is_anomaly else last_level
    recipe = BackboneRecipe(name, _PROBE_SIZE, [n for n in (2, 3, 4, 5, 7) if n <= last_level])
    extractor, pixel_count = Extractor(recipe, 3, True, weight_files), math.prod(_PROBE_SIZE)
    predictor = Predictor(extractor, device, planner.image_count)
    durations: list[float] = []
    probe_seconds = _PROBE_SHARE * planner.seconds if planner.image_count > _SMALL_SET_COUNT else 0
    pixels = np.zeros((get_batch_size(_PROBE_SIZE, device), *_PROBE_SIZE, 3), np.uint8)
    # The first runs export and allocate, and a shared machine can stall for a second.
    while len(durations) < 3 or len(pixels) * sum(durations[1:]) < probe_seconds:
        start = time.perf_counter()
        *_, features = ([x.cpu() for x in batch] for batch in predictor.iterate_outputs(pixels))
        durations.append((time.perf_counter() - start) / len(pixels))
    levels = [n for n in recipe.levels if n >= (4 if extractor.is_transformer else 3)]
    if is_anomaly and extractor.is_transformer:
        levels = [2, *levels]
    return BackboneProfile(
        name,
        extractor.is_transformer,
        levels,
        _STORAGE_OVERHEAD * float(np.quantile(durations[1:], 0.25)) / pixel_count,
        measure_latency_ms(extractor, Shape(3, *_PROBE_SIZE)) / pixel_count if needs_latency else 0,
        {n: x[0].numel() / pixel_count for n, x in zip(recipe.levels, features, strict=True)},
    )


@dataclass(frozen=True)
class Planner:
    """Sizes the work.

    Args:
        source_size: The typical size of the source images.
        image_count: The number of images whose features are computed.
        is_anomaly: There are only good images.
        seconds: The time budget.
        max_latency_ms: The limit on the model's latency.
    """

    source_size: Size
    image_count: int
    is_anomaly: bool
    seconds: float
    max_latency_ms: float | None

    def choose_area(self, profile: BackboneProfile) -> tuple[float, str]:
        """Return the input's area in pixels, and what limits it."""
        source = math.prod(self.source_size)
        area = min(source, max(_FRAME_PIXELS[self.is_anomaly], source / _MAX_REDUCTION))
        area *= _TRANSFORMER_AREA if profile.is_transformer else 1
        area = max(area, min(_SMALL_FRAME_PIXELS, _MAX_UPSCALING * source))
        value_count = sum(profile.value_counts[level] for level in profile.levels)
        limits = {
            "--minutes": FEATURE_SHARE * self.seconds / (self.image_count * profile.seconds),
            "the memory limit": _MAX_FEATURE_BYTES / (2 * value_count * self.image_count),
        }
        if self.max_latency_ms:
            limits["--max_latency_ms"] = 0.7 * self.max_latency_ms / profile.latency_ms
        cause = min(limits, key=limits.__getitem__)
        if limits[cause] >= area:
            return area, "the images' size"
        # Whole steps, so that timing noise rarely changes the size and so misses the cache.
        return area * 1.5 ** -math.ceil(math.log(area / limits[cause], 1.5)), cause

    def create_recipe(self, profile: BackboneProfile, area: float) -> BackboneRecipe:
        """Return a recipe without heads, for an input of about `area` pixels."""
        sides = scale_to_area(self.source_size, area)
        tiles = [1, 1]
        while profile.is_transformer and area / math.prod(tiles) > _MAX_TILE_PIXELS:
            tiles[sides[0] / tiles[0] < sides[1] / tiles[1]] += 1
        step = 14 if profile.is_transformer else 8
        size = [
            count * step * max(math.ceil(MIN_SIDE / step), round(side / count / step))
            for side, count in zip(sides, tiles, strict=True)
        ]
        return BackboneRecipe(profile.name, size, profile.levels, tiles=tuple(tiles))

    def add_heads(
        self,
        recipe: BackboneRecipe,
        profile: BackboneProfile,
        card: Card,
        invariances: Invariances,
        fit_count: int,
        is_main: bool = True,
    ) -> BackboneRecipe:
        """Return `recipe` with the candidate heads, each of which is fitted `fit_count` times."""
        patch_count = self.image_count * math.prod(recipe.size) // 256
        is_large = self.image_count > _LARGE_SET_COUNT and not self.is_anomaly
        capacity = 1024 if self.max_latency_ms or is_large else min(4096, max(64, patch_count // 2))
        levels = [level for level in profile.levels if level <= LAST_DETECTOR_LEVEL]
        neighbors = [HeadRecipe("cosine", levels[-1:], capacity=capacity)]
        if not profile.is_transformer:
            neighbors += [
                HeadRecipe("cosine", levels[-2:-1], capacity=capacity),
                HeadRecipe("euclidean", levels[-1:], capacity=capacity),
            ]
        if self.is_anomaly:  # each backbone has the same weight in all
            return replace(recipe, heads=[replace(h, weight=1 / len(neighbors)) for h in neighbors])

        value_count = math.prod(recipe.size) * sum(profile.value_counts[n] for n in levels)
        step_seconds = _STEP_OVERHEAD_SECONDS + BATCH_SIZE * value_count * _time_head_step()

        def create_detectors(head: HeadRecipe, cost: float) -> HeadRecipe:
            affordable = _HEAD_SHARE * self.seconds / (fit_count * cost * step_seconds)
            useful = 60 + 2.5 * self.image_count**0.7
            return replace(head, steps=10 * max(3, int(min(affordable, useful) / 10)))

        heads = [HeadRecipe("linear", profile.levels, penalty=0.03)]
        overlay = 0.5 * invariances.is_local
        heads.append(create_detectors(HeadRecipe("peaks", levels, overlay=overlay), 1))
        if is_main:
            heads.append(HeadRecipe("linear", profile.levels, penalty=0.001))
            if self.image_count >= 200:
                heads.append(create_detectors(HeadRecipe("conv", levels), _CONV_COST))
            heads += neighbors if card.normal is not None else []
        return replace(recipe, heads=heads)


@cache
def _time_head_step() -> float:
    """Return the seconds that a peaks head's step takes on this CPU, for each feature value."""
    features, weight = torch.zeros(40_000, 96, dtype=torch.half), torch.zeros(96, HEAD_WIDTH)
    durations = timeit.repeat(lambda: features.clone().float() @ weight, number=1, repeat=5)
    return 2 * min(durations) / features.numel()


def scale_to_area(size: Sequence[int], area: float) -> tuple[float, float]:
    """Return the sides of a rectangle of `area` with the aspect ratio of `size`."""
    scale = math.sqrt(area / math.prod(size))
    return size[0] * scale, size[1] * scale
