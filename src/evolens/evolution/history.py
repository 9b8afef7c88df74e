"""Statistics of a search by generation."""

from collections.abc import Iterator
from typing import NamedTuple

from evolens.evolution.engine import Engine
from evolens.evolution.selection import compute_diversity, select_survivors


class Generation(NamedTuple):
    """Statistics of the population after a generation. Fitness is validation accuracy."""

    generation: int
    best_fitness: float
    total_fitness: float
    best_loss: float
    diversity: float


def summarize_generations(
    engine: Engine, start: int = 0, stop: int | None = None
) -> Iterator[Generation]:
    """Yield the generations in `range(start, stop)` that have a trained candidate."""
    generations = engine.journal.generations
    for index in range(start, len(generations) if stop is None else stop):
        if not (population := engine.get_individuals(generations[index])):
            continue
        if engine.settings.elitist:
            jobs = (job for earlier in generations[: index + 1] for job in earlier)
            population = select_survivors(engine.get_individuals(jobs), engine.settings.population)
        accuracies = [individual.result.accuracy for individual in population]
        yield Generation(
            index + 1,
            max(accuracies),
            sum(accuracies),
            min(individual.result.loss for individual in population),
            compute_diversity([individual.genome for individual in population]),
        )
