"""Out-of-distribution detection by the Mahalanobis distance of an embedding."""

import base64
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Novelty:
    """A probabilistic PCA model of the training embeddings, and a limit on the distance.

    `matrix` is little-endian float32 in base64, with a column for each feature. Its rows are the
    mean, each feature's scale, and then the principal components. A component's squared norm is
    the fraction by which squared distances along it are discounted.
    """

    limit: float
    features: int
    matrix: str = field(repr=False)

    @staticmethod
    def pack(limit: float, mean: Floats, scale: Floats, components: Floats) -> Novelty:
        """Encode the arrays as base64."""
        buffer = np.vstack([mean, scale, components]).astype("<f4").tobytes()
        return Novelty(limit, len(mean), base64.b64encode(buffer).decode("ascii"))

    @cached_property
    def _parameters(self) -> Floats:
        buffer = np.frombuffer(base64.b64decode(self.matrix), "<f4")
        return buffer.reshape(-1, self.features).astype(np.float64)

    def compute_distances(self, embedding: Floats) -> Floats:
        """Return each image's squared Mahalanobis distance from the mean, per feature."""
        scaled = (embedding - self._parameters[0]) / self._parameters[1]
        # Unlike a matrix product, einsum starts no threads and is independent of the batch size.
        projections = np.einsum("if,af->ia", scaled, self._parameters[2:])
        distances: Floats = ((scaled**2).sum(axis=1) - (projections**2).sum(axis=1)) / self.features
        return distances
