"""A surrogate model that predicts a genome's error from the candidates trained so far."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from evolens.evolution.costs import Problem
from evolens.evolution.genome import GENES_WITH_WIDTH, GLOBAL, SPATIAL, Genome, trace_shapes
from evolens.evolution.selection import Individual

_MAX_OBSERVATIONS = 300  # the latest ones; the fit takes cubic time
_NOISE_VARIANCE = 0.01  # of one training, relative to the variance between genomes
_REFERENCE_ERROR_RATIO = 5  # the hypervolume's reference point, relative to the least error
_SOFTPLUS_SCALE = 0.05  # in log error; credits predictions slightly behind the front
_OVERHEAD_WORK = 2_000_000  # a training's fixed cost, in units of `Costs.work`


class GaussianProcessSurrogate:
    """A Gaussian process from a genome's features to the logarithm of its error."""

    def __init__(self, problem: Problem, observed: Sequence[Individual], cost_field: str) -> None:
        """Fit to `observed`. `cost_field` is the field of `Costs` that is the second objective."""
        self.cost_field = cost_field
        self.points = [
            (math.log(getattr(individual.costs, cost_field)), math.log(individual.error + 1e-4))
            for individual in observed
        ]
        self.problem, observed = problem, observed[-_MAX_OBSERVATIONS:]
        features = [_extract_features(individual.genome, problem) for individual in observed]
        self.observed_features = np.array(features)
        errors = np.array([error for _, error in self.points[-_MAX_OBSERVATIONS:]])
        self.mean_log_error = errors.mean()
        with threadpool_limits(1, "blas"):  # the other cores are training
            covariance = self._compute_covariance(self.observed_features)
            covariance += _NOISE_VARIANCE * np.eye(len(observed))
            self.weights = np.linalg.solve(covariance, errors - self.mean_log_error)

    def select_lowest_error(self, genomes: Sequence[Genome]) -> Genome:
        """Return the genome with the lowest predicted error."""
        return genomes[int(self._predict_log_errors(genomes).argmin())]

    def select_for_front(self, genomes: Sequence[Genome]) -> Genome:
        """Return the genome with the highest predicted hypervolume gain per training time.

        Its prediction is added to the front, so that the next call fills another gap.
        """
        costs = [self.problem.compute_costs(genome) for genome in genomes]
        errors = self._predict_log_errors(genomes)
        sizes = np.log([getattr(cost, self.cost_field) for cost in costs])
        observed_sizes, observed_errors = np.array(self.points).T
        grid = np.linspace(sizes.min(), max(sizes.max(), observed_sizes.max()) + 0.5, 200)
        reference_error = observed_errors.min() + math.log(_REFERENCE_ERROR_RATIO)
        is_within_size = observed_sizes <= grid[:, None]
        front = np.where(is_within_size, observed_errors, reference_error).min(axis=1)
        margins = np.minimum(front, reference_error) - errors[:, None]
        improvements = _SOFTPLUS_SCALE * np.logaddexp(0, margins / _SOFTPLUS_SCALE)
        areas = (improvements * (grid >= sizes[:, None])).sum(axis=1)
        index = int((areas / [cost.work + _OVERHEAD_WORK for cost in costs]).argmax())
        self.points.append((sizes[index], errors[index]))
        return genomes[index]

    def _predict_log_errors(self, genomes: Sequence[Genome]) -> NDArray[np.float64]:
        features = np.array([_extract_features(genome, self.problem) for genome in genomes])
        return np.asarray(self._compute_covariance(features) @ self.weights + self.mean_log_error)

    def _compute_covariance(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        squared_distances = ((features[:, None] - self.observed_features) ** 2).sum(axis=2)
        return np.asarray(np.exp(-squared_distances / 2))


def _extract_features(genome: Genome, problem: Problem) -> list[float]:
    """Return a network's features, each divided by its kernel length scale."""
    stem_features = []
    if problem.stems:
        stage_count, height, width = genome[0].values
        stem_features = [stage_count / 2, math.log(height * width)]
    problem, genome = problem.split_stem(genome)
    costs, gene_types = problem.compute_costs(genome), [gene.kind for gene in genome]
    receptive_field, total_stride, side, feature_count = 1, 1, 1, 1
    for gene, _, output_shape in trace_shapes(genome, problem.shape, problem.padding):
        if gene.kind in SPATIAL and gene.values:
            receptive_field += (gene.values[0] - 1) * total_stride
            total_stride *= 1 if gene.kind == "R" else gene.values[1]
            side, feature_count = output_shape.height, output_shape.size
    widths = [gene.values[-1] for gene in genome if gene.kind in GENES_WITH_WIDTH]
    linear_width = min((gene.values[0] for gene in genome if gene.kind == "F"), default=64)
    return [
        *stem_features,
        *(math.log(value) / 6 for value in (costs.macs, costs.parameters)),
        *(math.log(value) / 3 for value in (min(widths), widths[0], receptive_field, linear_width)),
        *(math.log(value) / 10 for value in (widths[-1], side, feature_count)),
        *(gene_types.count(gene_type) / 25 for gene_type in SPATIAL),
        *(gene_types.count(gene_type) for gene_type in GLOBAL),
        gene_types.count("F") / 5,
        *(value / 20 for value in genome[0].values[:2]),
        sum(gene.values[0] for gene in genome if gene.kind == "D") / 300,
    ]
