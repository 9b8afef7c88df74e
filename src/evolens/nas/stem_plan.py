"""Whether a search uses pretrained stages, and which depths and input sizes it evolves among."""

import math
import timeit
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from evolens.core.card import Card
from evolens.core.decoding import ImageDecoder
from evolens.core.errors import EvolensError
from evolens.data.folds import find_original_indices, pool_splits
from evolens.data.frames import Dataset
from evolens.data.manifest import SPLITS
from evolens.data.perturbations import COPY_COUNT
from evolens.data.scanning import AUTO_SIDE
from evolens.data.settings import MAX_SIDE
from evolens.evolution.costs import Costs
from evolens.evolution.genome import Gene, Shape
from evolens.nas.config import SearchConfig
from evolens.nas.stems import (
    MAX_VIEW_COUNT,
    PROBE_SIDE,
    StemFactory,
    StemProfile,
    resize_input,
    scale_input,
)
from evolens.nets.backbones.efficientnet import Variant
from evolens.nets.base import get_input_shape
from evolens.runtime.inspector import count_usable_cores
from evolens.training.auto.survey import Survey, survey_images
from evolens.training.calibration import NOVELTY_SAMPLE_COUNT
from evolens.training.datamodule import ImageData

_MIN_SOURCE_SIDE = 160  # of a square with the images' area; from scratch, a search reads 128
_MAX_IMAGE_COUNT = 20_000  # beyond this, the features' memory limit leaves too small an input
_MIN_USEFUL_SIDE = 64  # of a square with the input's area; the stages reduce it to 4 to 8 cells
_STAGE_COUNTS = (3, 4, 5)
_MAX_AREA = 420_000  # pixels of an input
_SIZE_COUNT, _AREA_STEP = 3, 2.5  # input sizes, and their area ratio where no limit sets them
_MIN_AREA_RATIO = 1.2  # sizes that are closer than this count as one
_AREA_SUM = 1.6  # the cost of all sizes, relative to that of the largest with all depths
_FEATURE_SHARE, _DECODING_SHARE = 0.25, 0.15  # of --minutes
_MAX_FEATURE_BYTES = 1.2e9  # of all stems and views
_MIN_VALIDATION_GROUPS = 100  # in each class; with fewer, the fitness is cross-validated
_SMALL_SET_COUNT = 300  # images; up to this, five folds instead of three


@dataclass(frozen=True)
class StemOption:
    """One value of the B gene: its `values`, its output's `shape`, and its costs."""

    values: tuple[int, ...]
    shape: Shape
    costs: Costs
    latency_ms: float  # an estimate, unless the search measures latency

    @property
    def gene(self) -> Gene:
        return Gene("B", self.values)


@dataclass(frozen=True)
class StemPlan:
    """The choices that precede the evolution. Field names are keys of the journal's `graft`.

    Args:
        variant: The EfficientNet that supplies the stages.
        stems: The fastest to train on first, as the first generation tries them in order.
        letterbox: Frames keep their aspect ratio between black bars.
        standardize: Each frame is normalized by its own brightness and contrast.
        fold_count: 0 scores the candidates on the validation split.
        view_count: Views of each training image, the unaugmented one included.
    """

    variant: Variant
    stems: list[StemOption]
    letterbox: bool
    standardize: bool
    fold_count: int
    view_count: int

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        stems = [
            StemOption(tuple(s["values"]), Shape(*s["shape"]), Costs(*s["costs"]), s["latency_ms"])
            for s in fields["stems"]
        ]
        return replace(cls(**fields), stems=stems)


def survey_search_data(config: SearchConfig) -> Survey:
    """Describe the images of `config.data`, which is loaded."""
    data = config.data
    is_shrunk = max(get_input_shape(data.load().card)[1:]) == AUTO_SIDE and not data.settings.size
    has_arrays = type(data).read is not ImageData.read or config.is_data_object
    is_resizable = is_shrunk and not (has_arrays or data.load().is_idx)
    survey = survey_images(ImageData(**asdict(data.settings)) if is_resizable else data)
    splits = data.load().splits
    return survey._replace(image_count=len(splits["train"]) + len(splits["val"]))


def find_reason_for_scratch(config: SearchConfig, survey: Survey) -> str | None:
    """Return why the data or the settings do not suit pretrained stages; None if they do."""
    if config.pretrained is not None:
        return None if config.pretrained else "--pretrained is false"
    if config.settings.space == "classic" or config.data.policy == "classic":
        return "the classic method has no pretrained stages"
    if math.prod(survey.size) < _MIN_SOURCE_SIDE**2:
        return "the images are small, {} x {} px".format(*survey.size)
    if survey.image_count > _MAX_IMAGE_COUNT:
        return f"there are {survey.image_count:,} images, more than {_MAX_IMAGE_COUNT:,}"
    return None


def choose_fold_count(dataset: Dataset) -> int:
    """Return 0 if the validation split has enough groups of each class, else 3 or 5."""
    val, class_indices = dataset.splits["val"], range(len(dataset.card.classes))
    has_class = val.targets.T if val.targets.ndim == 2 else [val.labels == i for i in class_indices]
    if min(len(np.unique(val.groups[mask])) for mask in has_class) >= _MIN_VALIDATION_GROUPS:
        return 0
    return 5 if len(find_original_indices(pool_splits(dataset))) <= _SMALL_SET_COUNT else 3


def choose_variant(config: SearchConfig, survey: Survey) -> Variant:
    """Return B3, unless a limit would shrink its input: B0 reads twice the pixels at one cost."""
    settings = config.settings
    if config.pretrained_variant or config.pretrained_weights:
        return config.pretrained_variant or "b3"
    factory = StemFactory([], "b3", None, None, config.model_arguments)  # costs need no weights
    card = resize_input(config.data.load().card, PROBE_SIDE, PROBE_SIDE)
    profile = factory.profile_stem(_STAGE_COUNTS[1], card, settings.max_latency_ms is not None)
    max_area = profile.compute_budget_ratio(settings) * PROBE_SIDE**2
    return "b3" if max_area >= min(_MAX_AREA, math.prod(survey.size)) else "b0"


def estimate_parallel_speedup() -> float:
    """Return a low estimate of inference speed on all usable cores, relative to one."""
    return math.sqrt(count_usable_cores())


def count_final_predictions(dataset: Dataset) -> int:
    """Return about how many images a finalist runs on, for its calibration and its test."""
    train, val, test = (len(dataset.splits[split]) for split in SPLITS)
    return min(train + val, NOVELTY_SAMPLE_COUNT) + COPY_COUNT + test


def plan_stems(
    config: SearchConfig, survey: Survey, factory: StemFactory, is_cpu: bool
) -> tuple[list[StemOption], int]:
    """Return the stems that the limits, the time and the memory allow, and the view count.

    `is_cpu` is whether a CPU computes their features. Raises EvolensError if there is none.
    """
    settings, data = config.settings, config.data
    card, needs_latency = data.load().card, settings.measures_latency
    probe_card = resize_input(card, PROBE_SIDE, PROBE_SIDE)
    probes = [factory.profile_stem(n, probe_card, n == _STAGE_COUNTS[-1]) for n in _STAGE_COUNTS]
    ms_per_mac = probes[-1].latency_ms / probes[-1].costs.macs
    # Under --generations, a time limit would make the plan depend on a measurement.
    seconds = _FEATURE_SHARE * 60 * settings.minutes if settings.timed and is_cpu else math.inf

    seconds *= estimate_parallel_speedup()
    final_count = count_final_predictions(data.load())

    def count_affordable_passes(values: int, macs: int, extra_count: float) -> float:
        """`values` and `macs` are of one image. A pass also computes `extra_count` more images."""
        return min(
            _MAX_FEATURE_BYTES / (2 * values * survey.image_count),
            1000 * seconds / (macs * ms_per_mac * (survey.image_count + extra_count)),
        )

    card = resize_input(card, *survey.size)
    if not survey.is_size_fixed:
        values = sum(probe.shape.size for probe in probes)
        pass_count = count_affordable_passes(values, probes[-1].costs.macs, final_count)
        max_area = PROBE_SIDE**2 * pass_count
        area = min(_MAX_AREA, max(max_area / _AREA_SUM, _MIN_USEFUL_SIDE**2))
        scale = min(1, math.sqrt(area / math.prod(survey.size)), MAX_SIDE / max(survey.size))
        card = scale_input(card, scale)
    largest = _find_largest_stems(config, factory, card, survey.is_size_fixed)
    cards = [card] if survey.is_size_fixed else _choose_sizes(config, largest, survey.image_count)
    options, mac_count = [], 0
    for card in cards:
        size = get_input_shape(card)[1:]
        counts = [n for n, limit in largest.items() if _get_area(card) <= _get_area(limit.card)]
        for count in reversed(counts):
            profile = largest[count]
            if profile.card != card:
                profile = factory.profile_stem(count, card, needs_latency)
            latency = min(profile.latency_ms, largest[count].latency_ms)  # less noise
            latency = latency or profile.costs.macs * ms_per_mac
            options.append(StemOption((count, *size), profile.shape, profile.costs, latency))
            mac_count += profile.costs.macs * (count == counts[-1])
    view_count = 1
    if data.strength and (data.transforms or data.policy != "none"):
        # The default policy mostly varies sensor noise, for which one more view suffices.
        max_count = MAX_VIEW_COUNT if data.transforms or data.augment else 2
        values = sum(stem.shape.size for stem in options)
        affordable = count_affordable_passes(values, mac_count, final_count / 2)
        view_count = max(1, min(max_count, int(affordable)))
    return sorted(options, key=lambda stem: (stem.shape.size, -stem.values[0])), view_count


def _find_largest_stems(
    config: SearchConfig, factory: StemFactory, card: Card, is_size_fixed: bool
) -> dict[int, StemProfile]:
    """Return, by stage count, the largest input up to that of `card` that the limits allow."""
    settings = config.settings
    profiles: dict[int, StemProfile] = {}
    for count in _STAGE_COUNTS:
        if is_size_fixed:
            profile = factory.profile_stem(count, card, settings.measures_latency)
        else:
            profile = factory.fit_input_size(count, card, settings, settings.measures_latency)
        is_useful = config.pretrained or _get_area(profile.card) >= _MIN_USEFUL_SIDE**2
        if profile.compute_budget_ratio(settings) < 1 or not is_useful:
            break
        # Fewer stages are never slower, so a smaller input for them was timed under load.
        for fewer in [n for n in profiles if _get_area(profiles[n].card) < _get_area(profile.card)]:
            counted = factory.profile_stem(fewer, profile.card, needs_latency=False)
            profiles[fewer] = counted._replace(latency_ms=profile.latency_ms)
        profiles[count] = profile
    if not profiles:
        _, height, width = get_input_shape(profile.card)
        raise EvolensError(
            f"the limits leave no room for pretrained stages: {_STAGE_COUNTS[0]} of them take "
            f"{profile.describe_costs()} at {height} x {width} px"
        )
    return profiles


def _choose_sizes(
    config: SearchConfig, largest: dict[int, StemProfile], image_count: int
) -> list[Card]:
    """Return the largest input of each depth, then smaller ones, as decoding time allows."""
    cards: list[Card] = []
    for profile in reversed(largest.values()):
        if not cards or _get_area(profile.card) >= _MIN_AREA_RATIO * _get_area(cards[-1]):
            cards.append(profile.card)
    smallest = cards[0]
    while len(cards) < _SIZE_COUNT and _get_area(smallest) >= _AREA_STEP * _MIN_USEFUL_SIDE**2:
        cards.append(smallest := scale_input(smallest, _AREA_STEP**-0.5))
    if not config.settings.timed:
        return cards
    path, preprocessing = config.data.load().splits["train"].paths[0], cards[0].preprocessing
    durations = timeit.Timer(lambda: ImageDecoder(path).decode_frame(preprocessing)).repeat(2, 1)
    seconds = _DECODING_SHARE * 60 * config.settings.minutes
    return cards[: max(1, int(seconds / (image_count * min(durations))))]


def _get_area(card: Card) -> int:
    return card.preprocessing.height * card.preprocessing.width
