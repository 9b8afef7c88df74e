"""The schedule of a search on pretrained stages. Its trainings are short, so most time evolves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

from evolens.evolution.budget import Budget
from evolens.evolution.engine import Engine
from evolens.evolution.finals import group_by_cost_tier
from evolens.evolution.jobs import Job
from evolens.evolution.selection import Individual, get_sort_key
from evolens.evolution.settings import SearchSettings

FINAL_LENGTH_FACTOR = 2  # a final training's length, in short trainings
_MAX_FINALS_FRACTION = 0.35  # of the time for training
_CONTENDER_COUNT = 4  # the best candidates, whose final trainings select the winner


@dataclass(frozen=True)
class _StemBudget(Budget):
    """Limits a candidate by its share of the whole time, since the finals need little."""

    training_count: int  # of each candidate

    def estimate_max_work(self, individuals: Iterable[Individual]) -> float:
        measured = list(individuals) if self.settings.timed else []
        # Measured speeds cover all folds, but the nominal one does not.
        return super().estimate_max_work(measured) / (1 if measured else self.training_count)

    @property
    def max_short_seconds(self) -> float:
        return max(8, (self.end - self.start) / 40)

    @property
    def max_seconds_per_image(self) -> float:
        return self.max_short_seconds / self.short_images


class StemEngine(Engine):
    """Evolves until only the time for the finals remains. It has no playoff.

    A final job repeats the cross-validation with another seed, so that the winner is not the
    candidate that was luckiest, and then trains on all images.

    Args:
        fold_count: The trainings of each candidate; 0 for one, with a validation split.
    """

    def __init__(self, settings: SearchSettings, fold_count: int, **arguments: Any) -> None:
        super().__init__(replace(settings, playoff=0, strengths=(1,)), **arguments)
        self.budget = _StemBudget(**vars(self.budget), training_count=max(1, fold_count))
        self.fold_count = fold_count
        self._final_images = FINAL_LENGTH_FACTOR * self.budget.short_images
        self._final_cost_factor = 1 + 1 / fold_count if fold_count else 1
        self._worker_count = 1

    def ask(self, elapsed: float, worker_count: int) -> Job | None:
        self._worker_count = worker_count
        return super().ask(elapsed, worker_count)

    def _is_evolution_over_time(self, elapsed: float) -> bool:
        if not (self.settings.timed and (evolved := self.get_evolved())):
            return False
        typical_seconds = sum(individual.result.seconds for individual in evolved) / len(evolved)
        finalists = self._select_contenders(self._max_finals_seconds)
        return elapsed + typical_seconds + self._estimate_makespan(finalists) >= self.budget.end

    def _plan_finals(self, worker_count: int, elapsed: float) -> list[Job]:
        remaining_seconds = max(0.0, self.budget.end - elapsed)
        contenders = self._select_contenders(remaining_seconds)
        # The limit only guards against a machine that has slowed down.
        slack = max(1.3, remaining_seconds / self._estimate_makespan(contenders))
        return [
            Job(
                individual.result.job.genome,
                "final",
                self.settings.seed + 1,
                self._final_images,
                round(slack * self._estimate_seconds(individual) + 1, 2)
                if self.settings.timed
                else None,
            )
            for individual in contenders
        ]

    @property
    def _max_finals_seconds(self) -> float:
        return _MAX_FINALS_FRACTION * (self.budget.end - self.budget.start)

    def _select_contenders(self, seconds: float) -> list[Individual]:
        """Return the best candidates and the best of each cost tier, as far as `seconds` allow."""
        planner = self._create_finals_planner()
        best = sorted(planner.evolved, key=get_sort_key)[:_CONTENDER_COUNT]
        tiers = group_by_cost_tier(planner.evolved, planner.compute_tier_limits())
        queue = chain(*zip_longest(best, (tier[0] for tier in tiers)))
        first, *others = dict.fromkeys(individual for individual in queue if individual)
        contenders, seconds = [first], max(seconds, self._estimate_seconds(first))
        for individual in others:
            if not self.settings.timed or (
                self._estimate_makespan([*contenders, individual]) <= seconds
            ):
                contenders.append(individual)
        return contenders

    def _estimate_seconds(self, individual: Individual) -> float:
        """Return the duration of the final job of `individual`."""
        return self._final_cost_factor * self._final_images * individual.seconds_per_image

    def _estimate_makespan(self, individuals: list[Individual]) -> float:
        """Return the seconds until the workers have run the final jobs of `individuals`."""
        end_times = [0.0] * self._worker_count
        for individual in individuals:
            end_times[end_times.index(min(end_times))] += self._estimate_seconds(individual)
        return max(end_times)
