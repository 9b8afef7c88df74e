"""The search as an ask-and-tell interface. All of its state can be rebuilt from the journal."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from random import Random
from statistics import median

from evolens.core.errors import EvolensError
from evolens.evolution.breeding import Breeder
from evolens.evolution.budget import Budget
from evolens.evolution.costs import Problem
from evolens.evolution.finals import FinalsPlanner, group_by_cost_tier
from evolens.evolution.genome import EXTENDED, format_genome, parse_genome
from evolens.evolution.jobs import Job, Result
from evolens.evolution.journal import Journal
from evolens.evolution.selection import (
    Individual,
    get_final_sort_key,
    rank_individuals,
    select_survivors,
)
from evolens.evolution.settings import SearchSettings
from evolens.evolution.surrogate import GaussianProcessSurrogate


def get_changed_budget(
    settings: SearchSettings, journal: Journal
) -> dict[str, float | None] | None:
    """Return the budget of `settings` if it starts a new round of evolution, else None.

    It does not if it equals the journal's, or is exhausted and the finals are planned.
    """
    budget = {"minutes": settings.minutes, "generations": settings.generations}
    if settings.generations is None:
        is_exhausted = 60 * settings.minutes <= journal.elapsed
    else:
        is_exhausted = settings.generations <= len(journal.generations)
    is_over = is_exhausted and "final" in journal.plans
    return None if is_over or budget == journal.budget else budget


class Engine:
    """Issues the jobs of the evolution, then of the playoff, then of the finals."""

    def __init__(
        self,
        settings: SearchSettings,
        problem: Problem,
        train_size: int,
        journal: Journal,
        elapsed: float = 0.0,
        finalization_seconds: float = 0.0,
        epochs: int | None = None,
        policies: Sequence[str] = (),
    ) -> None:
        """Resume from `journal`, and append the budget to it if that has changed.

        Args:
            train_size: The number of training images.
            elapsed: The search's elapsed seconds.
            finalization_seconds: Time reserved for calibration, testing and reports.
            epochs: The length of a short training, in place of `settings.short_images`.
            policies: Augmentation policies to compare with the data's own.
        """
        self.policies = policies
        self.settings, self.problem, self.journal = settings, problem, journal
        self.running_keys: set[str] = set()
        self._individual_cache: dict[str, Individual] = {}
        if budget := get_changed_budget(settings, journal):
            start = elapsed if journal.budget is None or journal.plans else journal.round_start
            journal.append("budget", elapsed, round_start=start, **budget)
        scale = math.sqrt(problem.shape.height * problem.shape.width) / 28
        images = settings.short_images or round(8192 / min(8, max(1, scale)))
        images = epochs * train_size if epochs else images
        start = journal.round_start
        self.budget = Budget(settings, start, finalization_seconds, train_size, images)
        self.tiers = settings.tiers or []
        if settings.tiers is None and settings.cost == "macs" and not problem.stem:
            self.tiers = [220_000 * scale**1.5, 1_100_000 * scale**1.5]
        planned = list(journal.plans.values()) or journal.generations
        self._queue = deque(job for jobs in planned for job in jobs)

    def ask(self, elapsed: float, worker_count: int) -> Job | None:
        """Return the next job. None means: wait for a running job, or stop if there is none."""
        journal = self.journal
        while True:
            is_evolving = not journal.plans and not self._is_evolution_over_time(elapsed)
            while self._queue and (is_evolving or journal.plans):
                job = self._queue.popleft()
                if job.key not in journal.results and job.key not in self.running_keys:
                    self.running_keys.add(job.key)
                    return job
            # Under a time budget, the next generation starts before this one has finished.
            may_overlap = is_evolving and self.settings.timed and self.settings.elitist
            if (self.running_keys and not may_overlap) or "final" in journal.plans:
                return None
            if is_evolving and (jobs := self._plan_generation()):
                stage = "evolve"
            elif self.running_keys:
                return None
            elif "playoff" not in journal.plans:
                stage, jobs = "playoff", self._create_finals_planner().plan_playoff(worker_count)
            else:
                stage, jobs = "final", self._plan_finals(worker_count, elapsed)
            journal.plan(stage, jobs, elapsed)
            self._queue = deque(jobs)

    def tell(self, result: Result, elapsed: float) -> None:
        """Record a job's result."""
        self.running_keys.discard(result.job.key)
        self.journal.record(result, elapsed)

    def get_individuals(self, jobs: Iterable[Job]) -> list[Individual]:
        """Return an `Individual` for each of `jobs` that succeeded."""
        individuals = (self._get_individual(job) for job in jobs)
        return [individual for individual in individuals if individual]

    def get_evolved(self) -> list[Individual]:
        """Return every successful candidate of the evolution, without duplicates."""
        jobs = {job.key: job for generation in self.journal.generations for job in generation}
        return self.get_individuals(jobs.values())

    def select_finalists(self) -> list[Individual]:
        """Return the best fully trained network of each cost tier, the winner first."""
        jobs = (result.job for result in self.journal.results.values())
        if not (trained := self.get_individuals(job for job in jobs if job.stage == "final")):
            raise self._create_no_result_error("final")
        tiers = group_by_cost_tier(trained, self._create_finals_planner().compute_tier_limits())
        tier_winners = (min(tier, key=get_final_sort_key) for tier in tiers)
        return sorted(tier_winners, key=get_final_sort_key)

    def _get_individual(self, job: Job) -> Individual | None:
        result, settings = self.journal.results.get(job.key), self.settings
        if job.key in self._individual_cache or result is None or result.status != "ok":
            return self._individual_cache.get(job.key)
        genome = parse_genome(job.genome)
        costs, latency = self.problem.compute_costs(genome), self.journal.latencies.get(job.genome)
        cost = {**costs._asdict(), "latency_ms": latency or math.inf, "none": 1}[settings.cost]
        error = 1 - result.accuracy if settings.cost == "none" else result.loss
        individual = Individual(genome, costs, result, error, cost)
        return self._individual_cache.setdefault(job.key, individual)

    def _is_evolution_over_time(self, elapsed: float) -> bool:
        is_late = self.settings.timed and elapsed >= self.budget.evolution_end
        return is_late and bool(self.get_evolved())

    def _plan_generation(self) -> list[Job]:
        """Return the next generation's jobs; empty if the evolution is over."""
        settings, generations, evolved = self.settings, self.journal.generations, self.get_evolved()
        status_counts = Counter(result.status for result in self.journal.results.values())
        failure_count = status_counts["failed"] + status_counts["refused"] / 10
        if not evolved and failure_count >= settings.population:
            raise self._create_no_result_error("evolve")
        best_accuracy = max((individual.result.accuracy for individual in evolved), default=-1.0)
        is_accurate = best_accuracy >= (settings.stop_at or math.inf)
        if evolved and (is_accurate or len(generations) >= (settings.generations or 10_000)):
            return []
        if settings.elitist:
            parents = select_survivors(evolved, settings.population)
        else:
            parents = rank_individuals(self.get_individuals(generations[-1] if generations else []))
        max_work = min(self.budget.estimate_max_work(evolved), self._estimate_work_at_max_latency())
        breeder = Breeder(settings, self.problem, self.tiers, max_work)
        seen_genomes = {job.genome for generation in generations for job in generation}
        # Seeded per generation, so that a resumed search equals an uninterrupted one.
        rng = Random(f"{settings.seed}/{len(generations)}")
        surrogate = None
        if evolved and self.problem.space is EXTENDED:
            cost_field = self.problem.get_cost_field(settings.cost)
            surrogate = GaussianProcessSurrogate(self.problem, evolved, cost_field)
        genomes = breeder.breed_generation(len(generations), parents, seen_genomes, rng, surrogate)
        return [
            Job(
                format_genome(genome),
                "evolve",
                settings.seed,
                self.budget.short_images,
                seconds=4 * self.budget.max_short_seconds if settings.timed else None,
                measure_latency=settings.measures_latency,
                max_latency_ms=settings.max_latency_ms,
            )
            for genome in genomes
        ]

    def _estimate_work_at_max_latency(self) -> float:
        """Extrapolate `Costs.work` to `max_latency_ms` from the 3 nearest measured latencies."""
        limit, latencies = self.settings.max_latency_ms, self.journal.latencies
        # `work` excludes a stem. Until a refusal, small networks' overhead would dominate.
        if self.problem.stem or not limit or max(latencies.values(), default=0) <= limit:
            return math.inf
        nearest = sorted(latencies, key=lambda genome: abs(math.log(latencies[genome] / limit)))
        speed = median(
            self.problem.compute_costs(parse_genome(genome)).work / latencies[genome]
            for genome in nearest[:3]
        )
        return 0.9 * limit * speed  # the margin covers the overhead that does not scale with work

    def _plan_finals(self, worker_count: int, elapsed: float) -> list[Job]:
        """Return the final trainings, given the results of the playoff."""
        results = {job: self.journal.results[job.key] for job in self.journal.plans["playoff"]}
        playoff_results = {job: result for job, result in results.items() if result.status == "ok"}
        return self._create_finals_planner().plan_finals(playoff_results, worker_count, elapsed)

    def _create_finals_planner(self) -> FinalsPlanner:
        if not (evolved := self.get_evolved()):
            raise self._create_no_result_error("evolve")
        return FinalsPlanner(self.budget, evolved, self.tiers, self.policies)

    def _create_no_result_error(self, stage: str) -> EvolensError:
        results = (result for result in self.journal.results.values() if result.error)
        errors = Counter(result.error for result in results if result.job.stage == stage)
        cause = errors.most_common(1)[0][0] if errors else "none was started"
        return EvolensError(
            f"no {'candidate' if stage == 'evolve' else 'finalist'} could be trained: {cause}. "
            "Fix that, and search with a new --out."
        )
