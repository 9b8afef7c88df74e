"""Planning of the playoff and of the final trainings, from the evolved candidates."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from operator import attrgetter
from statistics import median_high

from evolens.evolution.budget import Budget, compute_time_shares
from evolens.evolution.jobs import Job, Result
from evolens.evolution.selection import LARGE_COST_RATIO, Individual, get_sort_key, get_topology

PLAYOFF_LENGTH_FACTOR = 8  # a playoff training's length, in short trainings
TRIAL_EPOCHS = 8
TRIAL_WEIGHT = 2  # the augmentation trial's share of the playoff, relative to the tiers' weights
# A final training is far longer than the earlier ones, so ties go to the stronger augmentation
# and to the larger network. Losses within these ratios are tied.
AUGMENTATION_TIE_RATIO, SIZE_TIE_RATIO = 1.1, 1.15


def group_by_cost_tier(
    individuals: Sequence[Individual], tier_limits: Sequence[float]
) -> list[list[Individual]]:
    """Group by `tier_limits`: the costliest tier, then in ascending cost; each best first."""
    groups: list[list[Individual]] = [[] for _ in range(len(tier_limits) + 1)]
    for individual in sorted(individuals, key=get_sort_key):
        groups[bisect_left(tier_limits, individual.cost)].append(individual)
    return [group for group in (groups[-1], *groups[:-1]) if group]


@dataclass(frozen=True)
class FinalsPlanner:
    """Plans the playoff and the final trainings."""

    budget: Budget
    evolved: Sequence[Individual]
    tiers: Sequence[float]
    policies: Sequence[str] = ()  # augmentations to try besides the data's own

    def _get_eligible(self) -> Sequence[Individual]:
        """Exclude the candidates that are too slow to be trained fully."""
        if not self.budget.settings.timed:
            return self.evolved
        typical = median_high(member.seconds_per_image for member in self.evolved)
        limit = max(1.3 * self.budget.max_seconds_per_image, typical)
        return [member for member in self.evolved if member.seconds_per_image <= limit]

    def _get_top_cost(self) -> float:
        """Return the highest cost among candidates within `SIZE_TIE_RATIO` of the least error."""
        eligible = self._get_eligible()
        max_error = SIZE_TIE_RATIO * min(member.error for member in eligible)
        return max(member.cost for member in eligible if member.error <= max_error)

    def _group_eligible_by_tier(self) -> list[list[Individual]]:
        """Return each tier's candidates. The winner's tier has only large networks."""
        top, *others = group_by_cost_tier(self._get_eligible(), self.compute_tier_limits())
        min_cost = self._get_top_cost() / LARGE_COST_RATIO
        return [[individual for individual in top if individual.cost >= min_cost] or top, *others]

    def compute_tier_limits(self) -> list[float]:
        """Return the tiers within the front's cost range, or else two log-spaced limits."""
        low = min(individual.cost for individual in self._get_eligible())
        high = self._get_top_cost()
        if self.budget.settings.tiers is not None:
            return sorted(self.tiers)
        if usable := [tier for tier in self.tiers if low <= tier < high]:
            return usable
        return [low * (high / low) ** (step / 3) for step in (1, 2)] if high > low else []

    def plan_playoff(self, worker_count: int) -> list[Job]:
        """Return longer trainings of each tier's best, and a trial of each augmentation."""
        budget, settings = self.budget, self.budget.settings
        groups = [_deduplicate_topologies(group) for group in self._group_eligible_by_tier()]
        # The winner matters most, and topology matters most in the cheapest tier.
        weights = [4, 3.5, *[1] * len(groups)][: len(groups)]
        seconds_per_weight = budget.playoff_seconds * worker_count / (sum(weights) + TRIAL_WEIGHT)
        limit = 1.5 * budget.playoff_seconds if settings.timed else None
        jobs = []
        for group, weight in zip(groups, weights, strict=True):
            seconds = weight * seconds_per_weight
            candidates = self._select_playoff_candidates(group, seconds)
            images = self._compute_image_count(candidates, seconds) if len(candidates) > 1 else 0
            if images >= 1.5 * budget.short_images:
                jobs += [
                    _derive_job(individual, stage="playoff", images=images, seconds=limit)
                    for individual in candidates
                ]
        if len(settings.strengths) > 1:
            trial_candidate = min((group[0] for group in groups), key=attrgetter("costs.work"))
            count = len(settings.strengths) + len(self.policies)
            seconds = TRIAL_WEIGHT * seconds_per_weight
            images = self._compute_image_count([trial_candidate] * count, seconds)
            # Augmentation only helps with repeated images, hence a subset and many epochs.
            subset = max(2, images // TRIAL_EPOCHS)
            trial = _derive_job(
                trial_candidate, stage="strength", images=images, seconds=limit, subset=subset
            )
            if images >= budget.short_images:
                jobs += [replace(trial, strength=strength) for strength in settings.strengths]
                jobs += [replace(trial, policy=policy) for policy in self.policies]
        return jobs

    def _select_playoff_candidates(
        self, group: Sequence[Individual], seconds: float
    ) -> Sequence[Individual]:
        """Return the first `settings.playoff` of `group`, or more if `seconds` allow."""
        budget, count = self.budget, self.budget.settings.playoff
        if budget.settings.timed and count:
            duration = PLAYOFF_LENGTH_FACTOR * budget.short_images * group[0].seconds_per_image
            count = max(count, int(seconds / min(duration, budget.playoff_seconds)))
        return group[:count]

    def _compute_image_count(self, candidates: Sequence[Individual], seconds: float) -> int:
        """Return the training images per candidate, if together they have `seconds`."""
        budget, durations = self.budget, [member.seconds_per_image for member in candidates]
        if not budget.settings.timed:
            return PLAYOFF_LENGTH_FACTOR * budget.short_images
        return int(min(seconds / sum(durations), budget.playoff_seconds / max(durations)))

    def plan_finals(
        self, playoff_results: Mapping[Job, Result], worker_count: int, elapsed: float
    ) -> list[Job]:
        """Return final trainings of each tier's best; runners-up occupy spare workers."""
        budget, settings = self.budget, self.budget.settings
        trials = [result for job, result in playoff_results.items() if job.stage == "strength"]
        strength, policy = max(settings.strengths, default=1.0), None
        if trials:
            max_loss = AUGMENTATION_TIE_RATIO * min(trial.loss for trial in trials)
            tied = [trial.job for trial in trials if trial.loss <= max_loss]
            best = max(tied, key=lambda job: (job.policy is not None, job.strength))
            strength, policy = best.strength, best.policy
        playoff = (result for job, result in playoff_results.items() if job.stage == "playoff")
        losses = {result.job.genome: result.loss for result in playoff}
        groups = [
            sorted(group, key=lambda member: losses.get(member.result.job.genome, math.inf))
            for group in self._group_eligible_by_tier()
        ]
        groups[1:] = groups[:0:-1]  # a costlier tier needs more time for the same number of epochs
        queue = [individual for individual in chain(*zip_longest(*groups)) if individual]
        jobs = [
            _derive_job(individual, stage="final", strength=strength, policy=policy)
            for individual in queue
        ]
        if not settings.timed:
            images = settings.final_epochs * budget.train_size
            return [replace(job, images=images) for job in jobs[: len(groups)]]
        shares = compute_time_shares(min(len(jobs), max(len(groups), worker_count)), worker_count)
        durations = [round(share * max(1.0, budget.end - elapsed), 2) for share in shares]
        return [
            replace(
                job,
                images=None,
                seconds=seconds,
                expected_images=math.ceil(seconds / individual.seconds_per_image),
            )
            for individual, job, seconds in zip(queue, jobs, durations, strict=False)
        ]


def _deduplicate_topologies(group: Sequence[Individual]) -> list[Individual]:
    """Keep only the best individual of each topology."""
    best = {get_topology(individual.genome): individual for individual in reversed(group)}
    return sorted(best.values(), key=get_sort_key)


def _derive_job(individual: Individual, **changes: object) -> Job:
    """Return a copy of a candidate's job. A second latency measurement might reject it."""
    job = replace(individual.result.job, measure_latency=False, max_latency_ms=None)
    return replace(job, **changes)  # type: ignore[arg-type]
