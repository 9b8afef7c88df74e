"""Breeding of the next generation from the earlier ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from evolens.core.errors import EvolensError
from evolens.evolution.costs import Costs, Problem
from evolens.evolution.genome import EXTENDED, GENES_WITH_WIDTH, Genome, format_genome
from evolens.evolution.operators import cross_genomes, deepen_genome, mutate_genome, sample_genome
from evolens.evolution.selection import (
    LARGE_COST_RATIO,
    Individual,
    select_by_roulette,
    select_by_tournament,
)
from evolens.evolution.settings import SearchSettings
from evolens.evolution.surrogate import GaussianProcessSurrogate

CostPredicate = Callable[[Costs], bool]

ATTEMPTS_PER_CHILD = 60
IMMIGRANT_FRACTION = 0.15  # of an elitist generation, sampled without parents
MIN_INITIAL_WIDTH = 8  # channels
LOG2_SIZE_STD = 1.6  # of a child's size relative to its parent's
REPEAT_MUTATION_PROBABILITY = 0.5
STEM_FRONT_PROBABILITY = 0.25  # that a child on a stem fills a gap in the front
OFFSPRING_POOL_SIZE = 12  # per trained child; doubled when filling a gap in the front


@dataclass(frozen=True)
class Breeder:
    """Breeds genomes within the hard limits."""

    settings: SearchSettings
    problem: Problem
    tiers: Sequence[float]
    max_work: float  # the largest `Costs.work` that the time budget can train fully

    def breed_generation(
        self,
        generation_index: int,
        parents: Sequence[Individual],
        seen_genomes: set[str],
        rng: Random,
        surrogate: GaussianProcessSurrogate | None = None,
    ) -> list[Genome]:
        """Return the children of `parents`, which are sorted best first; random genomes if empty.

        An elitist generation excludes `seen_genomes`, so it is empty once the space is exhausted.
        """
        size, elitist = self.settings.population, self.settings.elitist
        children: list[Genome] = []

        def is_admissible(child: Genome) -> bool:
            is_duplicate = elitist and (format_genome(child) in seen_genomes or child in children)
            costs = self.problem.compute_costs(child)
            return not is_duplicate and self.settings.allows_costs(costs)

        for attempt_index in range(ATTEMPTS_PER_CHILD * size):
            is_immigrant = not parents or (elitist and rng.random() < IMMIGRANT_FRACTION)
            arguments = [] if is_immigrant else parents, generation_index, rng
            if self.problem.space is not EXTENDED:
                offspring = self._breed_classic(*arguments)
            elif not self.problem.stems:
                offspring = self._breed_extended(*arguments, is_admissible, surrogate)
            elif surrogate:
                offspring = self._breed_on_stems(*arguments, is_admissible, surrogate)
            else:
                offspring = self._sample_on_stem(attempt_index, rng)
            children.extend(filter(is_admissible, offspring))
            if len(children) >= size:
                break
        if not children and not seen_genomes:
            raise EvolensError(
                "no network for these images fits --max_params and --max_macs: raise the limit, "
                "or lower --data.size"
            )
        return children[:size]

    def _select_parent(
        self, generation_index: int, parents: Sequence[Individual], rng: Random
    ) -> Individual:
        if self.settings.selection == "roulette":
            return select_by_roulette(parents, rng)
        return select_by_tournament(parents, generation_index, rng)

    def _breed_classic(
        self, parents: Sequence[Individual], generation_index: int, rng: Random
    ) -> list[Genome]:
        """Return one random genome, or the two children of a pair of parents."""
        settings, problem = self.settings, self.problem
        if not parents:
            return [sample_genome(problem, rng)]
        first, second = (self._select_parent(generation_index, parents, rng) for _ in range(2))
        pair = cross_genomes(first.genome, second.genome, settings.crossover_rate, problem, rng)
        return [mutate_genome(child, settings.mutation_rate, problem, rng) for child in pair]

    def _breed_extended(
        self,
        parents: Sequence[Individual],
        generation_index: int,
        rng: Random,
        is_admissible: Callable[[Genome], bool],
        surrogate: GaussianProcessSurrogate | None,
    ) -> list[Genome]:
        """Return the best of an offspring pool by the surrogate; empty if none is admissible."""
        # Early generations mostly fill gaps in the front; later ones target the cost tiers.
        probability = 0.35 + 1.2 / (generation_index + 2)
        explores_front = self.settings.cost != "none" and rng.random() < probability
        if parents and surrogate and explores_front:
            pool = [
                self._breed_child(parents, generation_index, None, rng)
                for _ in range(2 * OFFSPRING_POOL_SIZE)
            ]
            pool = list(filter(is_admissible, pool))
            return [surrogate.select_for_front(pool)] if pool else []
        # The pool shares one size limit, so that only topologies compete.
        is_within_limit = self._sample_size_limit(generation_index, rng)
        pool = [
            self._breed_child(parents, generation_index, is_within_limit, rng)
            if parents
            else self._sample_initial_genome(is_within_limit, rng)
            for _ in range(OFFSPRING_POOL_SIZE if surrogate else 1)
        ]
        pool = list(filter(is_admissible, pool))
        within_limit = [
            genome for genome in pool if is_within_limit(self.problem.compute_costs(genome))
        ]
        pool = within_limit or pool[:1]
        return [surrogate.select_lowest_error(pool)] if surrogate and pool else pool

    def _sample_on_stem(self, index: int, rng: Random) -> list[Genome]:
        """Return a random genome on stem `index`, so that a first generation tries every stem."""
        stem_gene, problem = list(self.problem.stems.items())[index % len(self.problem.stems)]
        pool = [(stem_gene, *sample_genome(problem, rng)) for _ in range(OFFSPRING_POOL_SIZE)]
        return self._drop_slow_genomes(pool)[:1]

    def _breed_on_stems(
        self,
        parents: Sequence[Individual],
        generation_index: int,
        rng: Random,
        is_admissible: Callable[[Genome], bool],
        surrogate: GaussianProcessSurrogate,
    ) -> list[Genome]:
        """Return the best of an offspring pool. The stem sets the cost, so widths evolve freely."""
        settings, problem, pool = self.settings, self.problem, []
        for _ in range(OFFSPRING_POOL_SIZE):
            if not parents:
                pool.append(sample_genome(problem, rng))
                continue
            child, mate = (
                self._select_parent(generation_index, parents, rng).genome for _ in range(2)
            )
            if rng.random() < settings.crossover_rate:
                child, _ = cross_genomes(child, mate, 0.5, problem, rng)
                child = rng.choice((child, (mate[0], *child[1:])))
            pool.append(self._mutate_repeatedly(child, rng))
        pool = [child for child in pool if problem.is_valid(child) and is_admissible(child)]
        if not (pool := self._drop_slow_genomes(pool)):
            return []
        explores_front = settings.cost != "none" and rng.random() < STEM_FRONT_PROBABILITY
        select = surrogate.select_for_front if explores_front else surrogate.select_lowest_error
        return [select(pool)]

    def _drop_slow_genomes(self, pool: list[Genome]) -> list[Genome]:
        """Return the genomes within `max_work`, or else the one that trains fastest."""
        works = [self.problem.compute_costs(genome).work for genome in pool]
        limit = max(self.max_work, min(works, default=0))
        return [genome for genome, work in zip(pool, works, strict=True) if work <= limit]

    def _breed_child(
        self,
        parents: Sequence[Individual],
        generation_index: int,
        is_within_limit: CostPredicate | None,
        rng: Random,
    ) -> Genome:
        """Breed a child as wide as `is_within_limit` allows; if None, near its parent's size."""
        settings, problem = self.settings, self.problem
        parent = self._select_parent(generation_index, parents, rng)
        if is_within_limit is None:
            cost_field = problem.get_cost_field(settings.cost)
            limit = getattr(parent.costs, cost_field) * 2 ** rng.gauss(0, LOG2_SIZE_STD)
            is_within_limit = self._create_cost_predicate(cost_field, limit)
        child = parent.genome
        if rng.random() < settings.crossover_rate:
            # Genes from a far wider or narrower mate would only make a bottleneck.
            pair = child, self._select_parent(generation_index, parents, rng).genome
            child, mate = (problem.scale_genome(genome, is_within_limit) for genome in pair)
            child, _ = cross_genomes(child, mate, 0.5, problem, rng)
        return self._resize_genome(self._mutate_repeatedly(child, rng), is_within_limit, rng)

    def _mutate_repeatedly(self, genome: Genome, rng: Random) -> Genome:
        while rng.random() < REPEAT_MUTATION_PROBABILITY:
            genome = mutate_genome(genome, self.settings.mutation_rate, self.problem, rng)
        return mutate_genome(genome, self.settings.mutation_rate, self.problem, rng)

    def _sample_initial_genome(self, is_within_limit: CostPredicate, rng: Random) -> Genome:
        """Sample a genome, and resample while a layer is narrower than `MIN_INITIAL_WIDTH`."""
        scores: dict[Genome, tuple[bool, int]] = {}
        for _ in range(12):
            genome = self._resize_genome(sample_genome(self.problem, rng), is_within_limit, rng)
            width = min(gene.values[-1] for gene in genome if gene.kind in GENES_WITH_WIDTH)
            scores[genome] = is_within_limit(self.problem.compute_costs(genome)), width
            if width >= MIN_INITIAL_WIDTH:
                break
        return max(scores, key=scores.__getitem__)

    def _resize_genome(self, genome: Genome, is_within_limit: CostPredicate, rng: Random) -> Genome:
        """Widen `genome` to the limit. Deepen large ones: short trainings underrate depth."""
        problem = self.problem
        genome = problem.scale_genome(genome, is_within_limit)
        if problem.stem or LARGE_COST_RATIO * problem.compute_costs(genome).work < self.max_work:
            return genome
        deepened = deepen_genome(genome, problem, rng)
        return genome if deepened == genome else problem.scale_genome(deepened, is_within_limit)

    def _sample_size_limit(self, generation_index: int, rng: Random) -> CostPredicate:
        """Sample a size limit: `max_work`, a cost tier, or a fraction of `max_work`."""
        # Large networks are slow to evaluate, so they are rare until cheap ones have evolved.
        if rng.random() < 0.6 * (generation_index + 1) / (generation_index + 6):
            return self._create_cost_predicate("work", self.max_work)
        has_static_cost = self.settings.cost in Costs._fields
        if self.tiers and has_static_cost and (generation_index or rng.random() < 0.5):
            weights = [1 / math.sqrt(tier) for tier in self.tiers]
            [tier] = rng.choices(self.tiers, weights)
            return self._create_cost_predicate(self.settings.cost, tier)
        # The distribution favours low costs, where the front is steepest.
        return self._create_cost_predicate("work", self.max_work / 150 ** math.sqrt(rng.random()))

    def _create_cost_predicate(self, cost_field: str, limit: float) -> CostPredicate:
        return lambda costs: (
            self.settings.allows_costs(costs)
            and costs.work <= self.max_work
            and getattr(costs, cost_field) <= limit
        )
