"""The settings of a search, apart from those of its data and its training."""

from dataclasses import dataclass
from typing import Literal

from evolens.core.errors import require
from evolens.evolution.costs import Costs


@dataclass(frozen=True)
class SearchSettings:
    """The objectives, operators and time budget of a search.

    Args:
        minutes: Time for everything, the final trainings included.
        generations: Run this many generations instead; the same seed then gives the same result.
        stop_at: End the evolution at this validation accuracy.
        seed: Seeds the operators and every training.
        cost: The second objective. With `none`, accuracy is the only one.
        max_params: Never train a network with more parameters.
        max_macs: Never train a network with more multiply-adds per image.
        max_latency_ms: Never train a network that takes longer for an image on one CPU thread.
        tiers: Besides the winner, deliver the best network within each of these costs.
            By default two, which follow the image size.
        space: The genes to draw from.
        population: Individuals in a generation.
        selection: How parents are drawn.
        elitist: Draw parents from the best so far, and breed only new genomes.
            Otherwise the children replace their parents.
        crossover_rate: Probability that a child has two parents. In the classic space, the
            probability, for each gene type, that two parents swap some genes.
        mutation_rate: Probability that a child is mutated.
        short_images: Images in a candidate's short training. By default 8,192 at 28 px,
            and fewer for larger images. --trainer.max_epochs overrides it.
        playoff: Candidates of each tier that get a longer training, and more if time allows;
            0 for none.
        strengths: Augmentation strengths to try, as multiples of --data.strength.
        final_epochs: Epochs of the final trainings under --generations. Under --minutes,
            the fewest that the winner should get.
    """

    minutes: float = 20
    generations: int | None = None
    stop_at: float | None = None
    seed: int = 0
    cost: Literal["macs", "parameters", "latency_ms", "none"] = "macs"
    max_params: int | None = None
    max_macs: int | None = None
    max_latency_ms: float | None = None
    tiers: list[float] | None = None
    space: Literal["extended", "classic"] = "extended"
    population: int = 12
    selection: Literal["tournament", "roulette"] = "tournament"
    elitist: bool = True
    crossover_rate: float = 0.2
    mutation_rate: float = 0.9
    short_images: int | None = None
    playoff: int = 3
    strengths: tuple[float, ...] = (0.0, 0.5, 1.0)
    final_epochs: int = 17

    def __post_init__(self) -> None:
        positive_names = "minutes generations max_params max_macs max_latency_ms short_images"
        for name in (*positive_names.split(), "final_epochs"):
            value = getattr(self, name)
            require(value is None or 0 < value < float("inf"), name, "> 0", value)
        for name in ("stop_at", "crossover_rate", "mutation_rate"):
            value = getattr(self, name)
            require(0 <= (value or 0) <= 1, name, "between 0 and 1", value)
        for name in ("seed", "playoff"):
            value = getattr(self, name)
            require(0 <= value < 2**31, name, "between 0 and 2147483647", value)
        require(
            2 <= self.population <= 10_000, "population", "between 2 and 10000", self.population
        )
        require(all(tier > 0 for tier in self.tiers or ()), "tiers", "> 0", self.tiers)
        are_in_range = all(0 <= strength <= 3 for strength in self.strengths)
        require(are_in_range, "strengths", "between 0 and 3", list(self.strengths))

    @property
    def timed(self) -> bool:
        """Whether `minutes`, not `generations`, limits the search."""
        return self.generations is None

    @property
    def measures_latency(self) -> bool:
        return self.cost == "latency_ms" or self.max_latency_ms is not None

    def allows_costs(self, costs: Costs) -> bool:
        """Return whether `costs` are within `max_macs` and `max_params`."""
        limits = ((costs.macs, self.max_macs), (costs.parameters, self.max_params))
        return all(limit is None or cost <= limit for cost, limit in limits)
