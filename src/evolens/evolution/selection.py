"""Survivor selection and parent selection."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from operator import attrgetter
from random import Random

from evolens.evolution.costs import Costs
from evolens.evolution.genome import Genome
from evolens.evolution.jobs import Result

LARGE_COST_RATIO = 2.5  # a network is large within this factor of the costliest


@dataclass(frozen=True)
class Individual:
    """A genome that has been trained. Both objectives are to be minimised."""

    genome: Genome
    costs: Costs
    result: Result
    error: float
    cost: float

    @property
    def seconds_per_image(self) -> float:
        """The measured training time."""
        return max(self.result.seconds, 1e-6) / max(self.result.images, 1)


def get_sort_key(individual: Individual) -> tuple[object, ...]:
    """Return a total order, best first, that does not depend on the order of results."""
    return individual.error, individual.cost, individual.genome


def get_final_sort_key(individual: Individual) -> tuple[object, ...]:
    """Return the order of finalists: loss x error rate, as a few outliers dominate the loss."""
    return individual.error * (1 - individual.result.accuracy), *get_sort_key(individual)


def sort_non_dominated(individuals: Sequence[Individual]) -> list[list[Individual]]:
    """Return the Pareto fronts, best first, each in ascending cost."""
    fronts: list[list[Individual]] = []
    min_errors: list[float] = []  # per front, so ascending
    for individual in sorted(individuals, key=attrgetter("cost", "error", "genome")):
        rank = bisect_right(min_errors, individual.error)
        if rank == len(fronts):
            fronts.append([])
        fronts[rank].append(individual)
        min_errors[rank : rank + 1] = [individual.error]
    return fronts


def rank_individuals(individuals: Sequence[Individual]) -> list[Individual]:
    """Sort best first, as in NSGA-II: by front, then by descending crowding distance."""
    order = []
    for front in sort_non_dominated(individuals):
        gaps = [
            math.log(b.cost / a.cost) + math.log((a.error + 1e-9) / (b.error + 1e-9))
            for a, b in pairwise(front)
        ]
        distances = [before + after for before, after in pairwise([math.inf, *gaps, math.inf])]
        order += [front[i] for i in sorted(range(len(front)), key=lambda i: (-distances[i], -i))]
    return order


def select_survivors(individuals: Sequence[Individual], count: int) -> list[Individual]:
    """Return the best `count`, with at most three of one topology.

    A sixth are the best large networks, which short trainings underrate.
    """
    largest = max((member.cost for member in individuals if member.cost < math.inf), default=0)
    large = (member for member in individuals if LARGE_COST_RATIO * member.cost >= largest)
    order = rank_individuals(individuals)
    for index, individual in enumerate(sorted(large, key=get_sort_key)[: count // 6]):
        order.insert(4 * index + 1, individual)
    topology_counts: Counter[tuple[object, ...]] = Counter()
    survivors: list[Individual] = []
    for individual in dict.fromkeys(order):
        topology_counts[topology := get_topology(individual.genome)] += 1
        if topology_counts[topology] <= 3:
            survivors.append(individual)
    return survivors[:count]


def get_topology(genome: Genome) -> tuple[object, ...]:
    """Return `genome` without its widths."""
    return tuple((gene.kind, gene.values[:2] if gene.kind != "F" else ()) for gene in genome)


def select_by_tournament(
    best_first: Sequence[Individual], generation: int, rng: Random
) -> Individual:
    """Return the best of a random sample, whose size grows from 1 to 4 with `generation`."""
    size = 1 + 3 * generation / (generation + 6)
    draw_count = int(size) + (rng.random() < size % 1)
    return best_first[min(rng.randrange(len(best_first)) for _ in range(draw_count))]


def compute_roulette_weights(accuracies: Sequence[float]) -> list[float]:
    """Return weights exponential above 98% and 0 below; `accuracies` if under two exceed it."""
    weights = [
        10 ** (10 * (accuracy - 0.98)) if accuracy > 0.98 else 0.0 for accuracy in accuracies
    ]
    if sum(weight > 0 for weight in weights) >= 2:
        return weights
    return list(accuracies) if any(accuracies) else [1.0] * len(accuracies)


def select_by_roulette(individuals: Sequence[Individual], rng: Random) -> Individual:
    """Sample one individual, weighted by `compute_roulette_weights`."""
    weights = compute_roulette_weights([individual.result.accuracy for individual in individuals])
    return rng.choices(individuals, weights)[0]


def compute_diversity(genomes: Sequence[Genome]) -> float:
    """Return the mean fraction of genes in which two genomes differ; 0 if all are equal."""
    pairs = list(combinations([set(enumerate(genome)) for genome in genomes[:100]], 2))
    return sum(len(a ^ b) / (len(a) + len(b)) for a, b in pairs) / max(1, len(pairs))
