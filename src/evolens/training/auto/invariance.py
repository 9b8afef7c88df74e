"""Tests of whether brightness and sharpness are classes, or only vary."""

from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from evolens.core.card import Card
from evolens.core.decision import Floats, Ints
from evolens.data.frames import Frames
from evolens.data.perturbations import CAMERA_CHANGES

_IMAGES_PER_CLASS = 100
_CLASS_AUROC = 0.9  # a property that separates a class this well is taken to define it
# The least difference between two classes' median logarithms; a harmless change can be smaller.
_MIN_BRIGHTNESS_GAP, _MIN_SHARPNESS_GAP = 0.15, 0.3
_SIGNIFICANCE_LEVEL = 0.05
_VARYING_EXPOSURE = 0.15  # the standard deviation of the log-brightness


class Invariances(NamedTuple):
    """The classes that brightness and sharpness identify, and whether the exposure varies."""

    brightness_classes: list[str]
    sharpness_classes: list[str]
    has_varying_exposure: bool

    @property
    def is_local(self) -> bool:
        """Whether no class is a property of the whole frame's light or focus."""
        return not (self.brightness_classes or self.sharpness_classes)

    @property
    def harmless_changes(self) -> list[str]:
        light = [] if self.brightness_classes else ["darker", "brighter"]
        return [*CAMERA_CHANGES, *["blur"] * (not self.sharpness_classes), *light]

    def describe(self) -> list[str]:
        """Return one sentence for each property."""
        properties = {"Brightness": self.brightness_classes, "Sharpness": self.sharpness_classes}
        return [
            f"{name} is a class: it identifies {', '.join(classes)}."
            if classes
            else f"{name} identifies no class, so a small change of it counts as harmless."
            for name, classes in properties.items()
        ]


def find_invariances(frames: Frames, card: Card) -> Invariances:
    """Compare each class with the normal class, or without one, with all others."""
    rng = np.random.default_rng(0)
    by_class = (np.flatnonzero(frames.labels == label) for label in np.unique(frames.labels))
    indices = np.concatenate([rng.permutation(rows)[:_IMAGES_PER_CLASS] for rows in by_class])
    brightness, sharpness = np.array([_measure_frame(frames.pixels[i], card) for i in indices]).T
    labels = frames.labels[indices]
    return Invariances(
        _find_separated_classes(brightness, labels, card, _MIN_BRIGHTNESS_GAP),
        _find_separated_classes(sharpness, labels, card, _MIN_SHARPNESS_GAP),
        bool(brightness.std() > _VARYING_EXPOSURE),
    )


def _measure_frame(frame: Ints, card: Card) -> tuple[float, float]:
    """Return the log-brightness, and the log-ratio of the steepest edges at two scales."""
    grey = frame.mean(axis=2, dtype=np.float32)
    if card.preprocessing.letterbox and grey.any():
        grey = grey[grey.any(axis=1)][:, grey.any(axis=0)]

    def measure_edges(step: int) -> float:
        differences = grey[step:] - grey[:-step], grey[:, step:] - grey[:, :-step]
        return sum(float(np.square(np.square(x)).sum()) for x in differences) + 1

    return float(np.log(grey.mean() + 1)), float(np.log(measure_edges(1) / measure_edges(4)))


def _find_separated_classes(values: Floats, labels: Ints, card: Card, min_gap: float) -> list[str]:
    names = []
    for label in np.unique(labels):
        is_reference = labels != label if card.normal is None else labels == card.normal_index
        own, reference = values[labels == label], values[is_reference]
        if label == card.normal_index or not len(reference):
            continue
        statistic, p_value = mannwhitneyu(own, reference)
        auroc = statistic / (len(own) * len(reference))
        is_distant = abs(np.median(own) - np.median(reference)) >= min_gap
        if is_distant and max(auroc, 1 - auroc) >= _CLASS_AUROC and p_value < _SIGNIFICANCE_LEVEL:
            names.append(card.classes[label])
    return names
