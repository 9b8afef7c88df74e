"""The division of a search's time between its stages, and the network size that it allows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from evolens.evolution.selection import Individual
from evolens.evolution.settings import SearchSettings

# The final trainings get the rest: they gain more accuracy per second than more candidates.
EVOLUTION_FRACTION, PLAYOFF_FRACTION = 0.22, 0.12
# Work per second on one CPU core. Used until there are measurements, and always under
# --generations, because measurements would make that nondeterministic.
NOMINAL_SPEED = 1.6e10


@dataclass(frozen=True)
class Budget:
    """The time budget of one round. `start` and the ends are in the search's elapsed seconds."""

    settings: SearchSettings
    start: float
    finalization_seconds: float  # reserved for scoring and reports
    train_size: int
    short_images: int

    @property
    def end(self) -> float:
        """The deadline for all training."""
        return max(self.start + 1, 60 * self.settings.minutes - self.finalization_seconds)

    @property
    def evolution_end(self) -> float:
        return self.start + EVOLUTION_FRACTION * (self.end - self.start)

    @property
    def playoff_seconds(self) -> float:
        return PLAYOFF_FRACTION * (self.end - self.start)

    @property
    def max_short_seconds(self) -> float:
        """The target duration of the slowest short training."""
        return max(1.5, (self.evolution_end - self.start) / 30)

    @property
    def max_seconds_per_image(self) -> float:
        """The training time per image above which a final training would be too short."""
        # A short budget is best spent on fewer epochs as well as on a smaller network.
        epochs = self.settings.final_epochs * min(1, math.sqrt(self.settings.minutes / 20))
        final_seconds = (1 - EVOLUTION_FRACTION - PLAYOFF_FRACTION) * (self.end - self.start)
        return min(
            final_seconds / (epochs * self.train_size), self.max_short_seconds / self.short_images
        )

    def estimate_max_work(self, individuals: Iterable[Individual]) -> float:
        """Return the `Costs.work` at that limit, by the 7 highest measured throughputs."""
        speeds = sorted(member.costs.work / member.seconds_per_image for member in individuals)
        speed = median(speeds[-7:]) if self.settings.timed and speeds else NOMINAL_SPEED
        return self.max_seconds_per_image * speed


def compute_time_shares(job_count: int, worker_count: int) -> list[float]:
    """Return each final job's fraction of the remaining time, in order of priority.

    With several workers, the first job has its own. Jobs that share one get halving fractions.
    """
    groups = [range(job_count)]
    if worker_count > 1:
        shared = (range(index, job_count, worker_count - 1) for index in range(1, worker_count))
        groups = [range(1), *shared]
    shares = {
        job_index: 0.5**position / (2 - 0.5 ** (len(group) - 1))
        for group in groups
        for position, job_index in enumerate(group)
    }
    return [shares[job_index] for job_index in range(job_count)]
