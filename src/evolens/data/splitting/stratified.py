"""The default splitter: stratified, seeded, and with each group in one split."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence

# Few groups give a high variance, and are cheap to retry.
_MAX_ATTEMPTS, _ATTEMPT_GROUP_BUDGET = 32, 20_000

type ClassCounts = dict[str, int]
type Splitter = Callable[
    [Sequence[str], Sequence[int], dict[int, str], dict[str, float], int], dict[int, str]
]
"""A function with the parameters and the result of `split_groups`."""


def split_groups(
    labels: Sequence[str],
    groups: Sequence[int],
    pinned: dict[int, str],
    fractions: dict[str, float],
    seed: int,
) -> dict[int, str]:
    """Return each group's split, dividing every class as closely as possible by `fractions`.

    Every class gets into "train" first, and then into as many other splits as it has groups for.

    Args:
        labels: Each image's class.
        groups: Each image's group.
        pinned: The groups whose split is fixed. The result includes them unchanged.
        fractions: The target fraction of each split. A split with 0 gets no further group.
        seed: The seed of the random order.
    """
    fractions = {split: fraction for split, fraction in fractions.items() if fraction > 0}
    group_counts: dict[int, ClassCounts] = defaultdict(dict)
    for label, group in zip(labels, groups, strict=True):
        if pinned.get(group, "train") in fractions:
            group_counts[group][label] = group_counts[group].get(label, 0) + 1
    rng = random.Random(seed)
    attempt_count = max(1, min(_MAX_ATTEMPTS, _ATTEMPT_GROUP_BUDGET // max(1, len(group_counts))))
    attempts = (_Attempt(group_counts, pinned, fractions, rng) for _ in range(attempt_count))
    return min(attempts, key=_Attempt.compute_penalty).splits


class _Attempt:
    """One greedy pass over the classes, rarest first, with their groups in random order."""

    def __init__(
        self,
        group_counts: dict[int, ClassCounts],
        pinned: dict[int, str],
        fractions: dict[str, float],
        rng: random.Random,
    ) -> None:
        self.splits = dict(pinned)
        self._group_counts, self._fractions = group_counts, fractions
        self._split_counts: dict[str, ClassCounts] = {name: defaultdict(int) for name in fractions}
        self._totals: ClassCounts = defaultdict(int)
        class_groups = defaultdict(list)
        for group, counts in group_counts.items():
            for label, count in counts.items():
                class_groups[label].append(group)
                self._totals[label] += count
            if group in pinned:
                self._assign_group(group, pinned[group])
        for label in sorted(class_groups, key=lambda label: len(class_groups[label])):
            unassigned = [group for group in class_groups[label] if group not in self.splits]
            rng.shuffle(unassigned)
            for split in fractions:
                if unassigned and not self._split_counts[split][label]:
                    index = self._find_first_fit(unassigned, label, split)
                    self._assign_group(unassigned.pop(index), split)
            for group in unassigned:
                best_split = min(fractions, key=lambda split: self._compute_cost(group, split))
                self._assign_group(group, best_split)

    def compute_penalty(self) -> tuple[int, int, float]:
        """Return the classes missing from "train", those from any split, and the chi-square."""
        cells = [
            (split, self._split_counts[split][label], fraction * total)
            for split, fraction in self._fractions.items()
            for label, total in self._totals.items()
        ]
        empty_cells = [split for split, actual, _ in cells if not actual]
        distance = sum((actual - expected) ** 2 / expected for _, actual, expected in cells)
        return empty_cells.count("train"), len(empty_cells), round(distance, 6)

    def _find_first_fit(self, groups: list[int], label: str, split: str) -> int:
        """Return the index of the first group that fits into `split`, or else of the smallest."""
        expected = self._fractions[split] * self._totals[label]
        sizes: list[int] = []
        for group in groups:
            if (size := self._group_counts[group][label]) <= expected:
                return len(sizes)
            sizes.append(size)
        return sizes.index(min(sizes))

    def _compute_cost(self, group: int, split: str) -> float:
        """Return what `group` would add to the chi-square distance (Sainte-Laguë's rule)."""
        counts, cost = self._split_counts[split], 0.0
        for label, count in self._group_counts[group].items():
            cost += count * (2 * counts[label] + count) / self._totals[label]
        return cost / self._fractions[split]

    def _assign_group(self, group: int, split: str) -> None:
        self.splits[group] = split
        for label, count in self._group_counts[group].items():
            self._split_counts[split][label] += count
