"""Fits the out-of-distribution detector: probabilistic PCA of the training embeddings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evolens.core.decision import Floats, Ints
from evolens.core.novelty import Novelty

MAX_COMPONENTS = 64
MIN_IMAGE_COUNT = 6
FOLD_COUNT = 3
LIMIT_SIGMAS = 3.0  # standard deviations of the log-distance
TAIL_MARGIN = 1.15  # between a high quantile of held-out distances and the limit
# The covariance includes a perturbation's shift at this multiple of its size, so that the shift
# itself adds almost nothing to a distance.
SHIFT_GAIN = 4.0


class PerturbedEmbeddings(NamedTuple):
    """The embeddings of perturbed copies of training images, and of frames without a part."""

    embedding: Floats  # (copy_count, feature_count)
    source_indices: Ints  # each copy's original, as a row of the training embeddings
    outliers: Floats  # (outlier_count, feature_count): blank and noise frames


def fit_novelty(
    train: Floats, val: Floats, perturbed: PerturbedEmbeddings | None = None
) -> Novelty | None:
    """Fit the covariance on `train`, and the distance limit on held-out embeddings.

    Both arguments have shape `(image_count, feature_count)`. With `perturbed`, the detector
    tolerates those perturbations of any image. Returns None for too few images.
    """
    if len(train) < MIN_IMAGE_COUNT:
        return None
    copies, source_indices, outliers = perturbed or (train[:0], np.zeros(0, int), train[:0])
    shifts = copies - train[source_indices]
    novelty = _fit_ppca(train, shifts)

    # The validation split may be too small to cover the distribution, so also cross-validate.
    folds = np.arange(len(train)) % FOLD_COUNT
    distances, copy_distances = np.zeros(len(train)), np.zeros(len(copies))
    for fold in range(FOLD_COUNT):
        mask, copy_mask = folds == fold, folds[source_indices] == fold
        fold_novelty = _fit_ppca(train[~mask], shifts[~copy_mask])
        distances[mask] = fold_novelty.compute_distances(train[mask])
        copy_distances[copy_mask] = fold_novelty.compute_distances(copies[copy_mask])
    limit = max(1.0, _estimate_limit(distances))  # 1 is the mean training distance
    if len(val):
        limit = max(limit, _estimate_limit(novelty.compute_distances(val)))
    if len(copies):  # they are perturbed more strongly than the detector must tolerate
        limit = max(limit, TAIL_MARGIN * float(np.quantile(copy_distances, 0.9)))
    if len(outliers):
        # A limit from few images is uncertain: raise it where the outliers are far beyond it.
        gap = np.nan_to_num(novelty.compute_distances(outliers), nan=np.inf).min() / limit
        limit *= min(max(1.0, float(gap)) ** 0.25, 1 + 3 / len(train) ** 0.5)
    return replace(novelty, limit=limit)


def _fit_ppca(embedding: Floats, shifts: Floats) -> Novelty:
    """Model `embedding` plus a random one of `shifts`, of either sign, times `SHIFT_GAIN`."""
    image_count, feature_count = embedding.shape
    mean = embedding.mean(axis=0, dtype=float)
    # Weighted so that the Gram matrix of each is a covariance.
    deviations = (embedding - mean) / image_count**0.5
    shifts = shifts.astype(float) / max(1, len(shifts)) ** 0.5
    std = np.sqrt((deviations**2).sum(axis=0) + (shifts**2).sum(axis=0))
    # The added terms keep a near-constant feature from dominating the distance.
    scale = std + 0.05 * std.mean() + 1e-4 * np.abs(mean).mean() + 1e-9
    scaled = np.vstack([deviations, SHIFT_GAIN * shifts]) / scale
    variances, eigenvectors = np.linalg.eigh(scaled.T @ scaled)  # ascending
    variances = variances.clip(min=0) + 1e-3
    minor_count = feature_count - min(MAX_COMPONENTS, len(scaled) // 2, feature_count - 1)
    noise_variance = variances[:minor_count].mean()
    weights = np.sqrt((1 - noise_variance / variances[minor_count:]).clip(min=0))
    components = eigenvectors[:, minor_count:] * weights
    return Novelty.pack(0.0, mean, scale * np.sqrt(noise_variance), components.T)


def _estimate_limit(distances: Floats) -> float:
    """Return an upper limit of in-distribution `distances`, from outlier-robust quantiles."""
    log_distances = np.log(distances.clip(min=1e-3))
    median, percentile_90 = np.quantile(log_distances, [0.5, 0.9])
    sigma = (percentile_90 - median) / 1.2816  # as for a normal distribution
    parametric_limit = min(median + LIMIT_SIGMAS * sigma, log_distances.max() + np.log(1.5))
    # A small class can lie in the tail, beyond the parametric limit.
    tail_limit = np.quantile(log_distances, 0.985, method="lower") + np.log(TAIL_MARGIN)
    return float(np.exp(max(parametric_limit, tail_limit)))
