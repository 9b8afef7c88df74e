"""Removing the images that would leak across splits which the user or an earlier run fixed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from evolens.data.findings import Finding, create_findings
from evolens.data.grouping.evidence import Evidence
from evolens.data.grouping.links import label_components
from evolens.data.manifest import SPLITS, Row

_LARGE_TWIN_FRACTION = 0.2  # of the training images; above it, the advice is to split again


@dataclass
class LeakResolution:
    """Row indices to leave out, and the split that each constrained row must go to."""

    pinned: list[str]  # empty for a row that the splitter may assign
    twins: set[int] = field(default_factory=set)  # show the same part as a held-out image
    bridges: set[int] = field(default_factory=set)  # new, and would join two earlier splits
    held_out: set[int] = field(default_factory=set)  # their twins are needed for training

    @property
    def removed(self) -> set[int]:
        return self.twins | self.bridges | self.held_out


def resolve_leaks(
    rows: Sequence[Row], evidence: Evidence, earlier: Sequence[str], carved: Collection[str]
) -> LeakResolution:
    """Keep each part in one split, using certain and verified links only.

    Args:
        rows: The images, with the splits that the user gave.
        evidence: The links between `rows`.
        earlier: Each row's split in an earlier run, or an empty string.
        carved: The held-out splits that are carved from the training images.
    """
    fixed = [
        split or ("" if row.split == "train" else row.split)
        for row, split in zip(rows, earlier, strict=True)
    ]

    def can_join(index: int, split: str) -> bool:
        if fixed[index]:
            return fixed[index] == split
        return split == "train" or split in carved or not rows[index].split

    pairs = list(evidence.certain)
    certain_groups = label_components(len(rows), pairs)

    def add_group_members(indices: Iterable[int]) -> set[int]:
        groups = {certain_groups[index] for index in indices}
        return {index for index, group in enumerate(certain_groups) if group in groups}

    for split in ("test", "val") if evidence.probable else ():
        sources = add_group_members(i for i in range(len(rows)) if fixed[i] == split)
        candidates = add_group_members(i for i in range(len(rows)) if not can_join(i, split))
        pairs += evidence.verify(sources, candidates - sources)
    members = defaultdict(list)
    for index, group in enumerate(label_components(len(rows), pairs)):
        members[group].append(index)

    resolution = LeakResolution(list(fixed))
    conflicts = []
    for indices in members.values():
        if not (fixed_splits := {fixed[index] for index in indices} - {""}):
            continue
        new_indices = [index for index in indices if not earlier[index]]
        if len(fixed_splits) > 1 and 0 < len(new_indices) < len(indices):
            resolution.bridges.update(new_indices)
            continue
        split = max(fixed_splits, key=SPLITS.index)
        for index in indices:
            resolution.pinned[index] = split
        if twins := [index for index in indices if not can_join(index, split)]:
            resolution.twins.update(twins)
            conflicts.append(indices)
    if conflicts:
        _restore_depleted_classes(rows, certain_groups, fixed, conflicts, resolution, len(carved))
    return resolution


def _restore_depleted_classes(
    rows: Sequence[Row],
    groups: Sequence[int],
    fixed: Sequence[str],
    conflicts: Sequence[list[int]],
    resolution: LeakResolution,
    carved_count: int,
) -> None:
    """Resolve conflicts in favour of training while a class has too few groups to train on."""
    removed = resolution.removed
    training_groups = defaultdict(set)
    for index, row in enumerate(rows):
        if resolution.pinned[index] in ("", "train") and index not in removed:
            for label in row.labels:
                training_groups[label].add(groups[index])
    for indices in conflicts:
        training = [index for index in indices if fixed[index] in ("", "train")]
        labels = {label for index in training for label in rows[index].labels}
        if all(len(training_groups[label]) > carved_count for label in labels):
            continue
        resolution.twins.difference_update(indices)
        resolution.held_out.update(set(indices).difference(training))
        for index in training:
            resolution.pinned[index] = fixed[index]
            for label in rows[index].labels:
                training_groups[label].add(groups[index])


def describe_leaks(rows: Sequence[Row], resolution: LeakResolution) -> list[Finding]:
    """Return the findings on the removed rows. None is fatal."""

    def get_paths(indices: set[int]) -> list[str]:
        return [rows[index].path for index in sorted(indices)]

    training = {index for index, row in enumerate(rows) if row.split in ("", "train")}
    twin_fraction = len(resolution.twins & training) / max(1, len(training))
    remedy = "`evolens prepare SRC DST` splits the set again, by group"
    twin_advice = "The held-out images stay, and these twins are left out of training"
    if twin_fraction > _LARGE_TWIN_FRACTION:
        twin_advice += (
            f". They are {twin_fraction:.0%} of the training images, as in a set that was "
            f"topped up before it was split: {remedy}"
        )
    return [
        *create_findings(
            "bridges",
            get_paths(resolution.bridges),
            "New images that would join two splits",
            "They are left out, since the old images keep their splits",
        ),
        *create_findings(
            "twins",
            get_paths(resolution.twins),
            "Images that show the same part as a test or validation image",
            twin_advice,
        ),
        *create_findings(
            "twins",
            get_paths(resolution.held_out),
            "Test or validation images that show the last training parts of a class",
            f"They are left out, so that the class can be trained; {remedy}",
        ),
    ]
