"""The output of the data pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from evolens.core.card import Card
from evolens.core.decision import Flags, Ints
from evolens.core.decoding import Pixels
from evolens.core.targets import Targets

if TYPE_CHECKING:
    from evolens.data.findings import Finding
    from evolens.data.manifest import Manifest


@dataclass(frozen=True)
class Frames:
    """The images of one split, ready for a network."""

    pixels: Pixels  # (image_count, height, width, channels); may be a read-only memory map
    labels: Ints  # indices into the card's classes; of several, the rarest in this split
    groups: Ints  # equal for shots of one part
    paths: Sequence[str]
    # True for a held-out image with an unverified match in training; None means all false.
    doubtful: NDArray[np.bool_] | None = None
    findings: Sequence[Finding] = ()  # from loading this split, for the test report
    # All classes, (image_count, class_count); None if `labels` has them all.
    label_matrix: Flags | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> Targets:
        """The ground truth for losses and metrics: `label_matrix` if it is set, else `labels`."""
        return self.labels if self.label_matrix is None else self.label_matrix

    def take(self, indices: Ints) -> Frames:
        """Return the frames at `indices`, with a copy of their pixels unless they are all."""
        if np.array_equal(indices, np.arange(len(self))):
            return self
        return replace(
            self,
            pixels=self.pixels[indices],
            labels=self.labels[indices],
            groups=self.groups[indices],
            paths=[self.paths[index] for index in indices.tolist()],
            doubtful=None if self.doubtful is None else self.doubtful[indices],
            label_matrix=None if self.label_matrix is None else self.label_matrix[indices],
        )


@dataclass(frozen=True)
class Dataset:
    """A split data set, and the card of a model that learns from it."""

    card: Card
    splits: Mapping[str, Frames]  # "train", "val" and "test"; the last may be empty
    manifest: Manifest | None = None
    fingerprint: str = ""  # changes with any training or validation pixel, label or split
    is_idx: bool = False  # read from IDX files
