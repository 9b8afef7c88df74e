"""Merging groups along probable links, as far as every class can still be split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from scipy._lib._disjoint_set import DisjointSet

from evolens.data.grouping.links import Pair, number_keys

_MAX_CLASS_FRACTION = 2 / 3  # a group that holds more of a class leaves too little to hold out
_MIN_DOMINANT_SIZE = 8  # the fraction is not applied to smaller groups
_CUT_CLASS_FRACTION = 0.2  # the maximum fraction of a class in each piece of a group that is cut


def is_dominant(size: int, class_size: int) -> bool:
    """Return whether a group with `size` of a class's images leaves too few to hold out."""
    return size >= _MIN_DOMINANT_SIZE and size > _MAX_CLASS_FRACTION * class_size


def merge_groups(
    groups: Sequence[int],
    links: Sequence[Pair],
    labels: Sequence[str | None],
    allowed_splits: Sequence[frozenset[str]],
    split_count: int,
) -> list[int]:
    """Return each row's group after merging `groups` along `links`.

    A component that would keep a class out of a split is cut at its weakest links.

    Args:
        groups: Each row's group from certain links.
        links: Pairs of row indices, best first.
        labels: Each row's class, or None for a row that is not available for carving.
        allowed_splits: The splits that each row may go to. Rows with none in common stay apart.
        split_count: The number of splits to carve, including the training split.
    """
    if not links:
        return list(groups)
    merged = _merge(groups, links, labels, allowed_splits, lambda *_: True)
    oversized = _find_oversized(groups, merged, labels, split_count)
    if not oversized:
        return merged
    class_sizes = Counter(labels)

    def can_merge(row_index: int, first: Counter[str], second: Counter[str]) -> bool:
        return merged[row_index] not in oversized or all(
            first[label] + second[label] <= _CUT_CLASS_FRACTION * class_sizes[label]
            for label in first.keys() & second.keys()
        )

    internal_links = [link for link in links if merged[link[0]] == merged[link[1]]]
    return _merge(groups, internal_links, labels, allowed_splits, can_merge)


def _merge(
    groups: Sequence[int],
    links: Sequence[Pair],
    labels: Sequence[str | None],
    allowed_splits: Sequence[frozenset[str]],
    can_merge: Callable[[int, Counter[str], Counter[str]], bool],
) -> list[int]:
    """Kruskal's algorithm. `can_merge` gets a linked row and both groups' counts by class."""
    class_counts: dict[int, Counter[str]] = defaultdict(Counter)
    group_splits: dict[int, frozenset[str]] = {}
    linked_groups = {groups[row_index] for link in links for row_index in link}
    for group, label, splits in zip(groups, labels, allowed_splits, strict=True):
        if group not in linked_groups:
            continue
        group_splits[group] = group_splits.get(group, splits) & splits
        if label is not None:
            class_counts[group][label] += 1
    sets = DisjointSet(group_splits)
    for first_row, second_row in links:
        first, second = sets[groups[first_row]], sets[groups[second_row]]
        common_splits = group_splits[first] & group_splits[second]
        if first == second or not common_splits:
            continue
        if can_merge(first_row, class_counts[first], class_counts[second]):
            sets.merge(first, second)
            class_counts[sets[first]] = class_counts[first] + class_counts[second]
            group_splits[sets[first]] = common_splits
    return number_keys(sets[group] if group in linked_groups else group for group in groups)


def _find_oversized(
    groups: Sequence[int], merged: Sequence[int], labels: Sequence[str | None], split_count: int
) -> set[int]:
    """Return the groups of `merged` that dominate a class, or leave it with too few groups."""
    sizes: dict[str, Counter[int]] = defaultdict(Counter)
    first_groups: dict[tuple[str, int], int] = {}  # by label and merged group
    has_several = set()
    for group, merged_group, label in zip(groups, merged, labels, strict=True):
        if label is not None:
            sizes[label][merged_group] += 1
            if first_groups.setdefault((label, merged_group), group) != group:
                has_several.add((label, merged_group))
    oversized = set()
    for label, group_sizes in sizes.items():
        cuttable = [
            group for group, _ in group_sizes.most_common() if (label, group) in has_several
        ]
        if not cuttable or split_count == 1:
            continue
        size = group_sizes[cuttable[0]]
        if is_dominant(size, group_sizes.total()) or len(group_sizes) < split_count:
            oversized.add(cuttable[0])
    return oversized
