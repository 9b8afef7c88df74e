"""The splitting stage: each image's group and split, and which held-out images are doubtful."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from evolens.data.findings import Finding, create_findings
from evolens.data.grouping.evidence import Evidence
from evolens.data.grouping.links import (
    flag_connected,
    label_components,
    link_equal_keys,
    number_keys,
)
from evolens.data.grouping.merging import merge_groups
from evolens.data.manifest import SPLITS, Row
from evolens.data.settings import DataSettings
from evolens.data.splitting.leaks import describe_leaks, resolve_leaks
from evolens.data.splitting.stratified import Splitter
from evolens.data.tasks import collect_labels, find_only_normal_class


@dataclass(frozen=True)
class Split:
    """The rows in use, each with its group, split and doubtful flag."""

    rows: list[Row]
    indices: list[int]  # of each row among the scanned rows
    classes: tuple[str, ...]  # those with training images
    findings: list[Finding]


def assign_splits(
    rows: Sequence[Row],
    evidence: Evidence,
    earlier_rows: Mapping[str, Row],
    settings: DataSettings,
    splitter: Splitter,
) -> Split:
    """Keep the splits that `rows` have, and carve the missing ones from the training images.

    Args:
        rows: The scanned rows.
        evidence: The links between `rows`.
        earlier_rows: By path, the rows of an earlier run, which keep their groups and splits.
        settings: The fractions and the seed.
        splitter: Assigns the groups whose split is not fixed.
    """
    no_row = Row("", "")
    earlier = [earlier_rows.get(row.path, no_row) for row in rows]
    earlier_pairs = link_equal_keys(row.group for row in earlier)
    evidence = replace(evidence, certain=evidence.certain + earlier_pairs)
    carved = _get_carved_splits(_compute_fractions(rows, settings))
    leaks = resolve_leaks(rows, evidence, [row.split for row in earlier], carved)
    removed = leaks.removed
    # A given split that lost all its images is carved like a missing one.
    remaining = [row for index, row in enumerate(rows) if index not in removed]
    fractions = _compute_fractions(remaining, settings)
    groups = _form_groups(rows, evidence, leaks.pinned, removed, _get_carved_splits(fractions))

    pinned = {group: split for group, split in zip(groups, leaks.pinned, strict=True) if split}
    # An image counts once for each of its classes, which stratifies all of them.
    originals = [
        (label, groups[index])
        for index, row in enumerate(rows)
        if index not in removed and not row.top_up
        for label in row.labels
    ]
    group_splits = splitter(
        [label for label, _ in originals],
        [group for _, group in originals],
        pinned,
        fractions,
        settings.split_seed,
    )
    splits = {}
    for index, row in enumerate(rows):
        split = group_splits.get(groups[index], "train")
        # Oversampled copies are excluded from the validation and test splits.
        if index not in removed and (split == "train" or not row.top_up):
            splits[index] = split

    trained = collect_labels(rows[index] for index, split in splits.items() if split == "train")
    if normal := find_only_normal_class(trained, collect_labels(rows), settings.normal):
        # An anomaly model is validated on good parts only, and tested on every kind of fault.
        splits |= {index: "test" for index in splits if rows[index].label != normal}
    else:
        splits = {
            index: split for index, split in splits.items() if trained >= set(rows[index].labels)
        }
    doubtful = _find_doubtful(len(rows), evidence, splits)
    numbers = number_keys(groups[index] for index in splits)
    used_rows = [
        rows[index]._replace(group=str(number), split=split, doubtful="1" * (index in doubtful))
        for (index, split), number in zip(splits.items(), numbers, strict=True)
    ]
    findings = describe_leaks(rows, leaks) + create_findings(
        "doubtful",
        [rows[index].path for index in sorted(doubtful)],
        "Test or validation images that resemble a training image, without proof of the same part",
        "All are used, and `test` also gives the score without them",
    )
    return Split(used_rows, list(splits), sort_classes(trained), findings)


def sort_classes(names: Collection[str]) -> tuple[str, ...]:
    """Return `names` in the order of a model's outputs: text first, then numbers by value."""
    return tuple(sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name)))


def _compute_fractions(rows: Sequence[Row], settings: DataSettings) -> dict[str, float]:
    """Return each split's fraction of the images to carve: 0 for a split that `rows` have."""
    given_splits = {row.split for row in rows}
    training_labels = collect_labels(row for row in rows if row.split in ("", "train"))
    normal = find_only_normal_class(training_labels, collect_labels(rows), settings.normal)
    if normal and not any(row.split == "val" and row.label == normal for row in rows):
        given_splits.discard("val")
    test = 0.0 if "test" in given_splits else settings.test_fraction
    val = 0.0 if "val" in given_splits else settings.val_fraction * (1 - test)
    return {"train": 1 - val - test, "val": val, "test": test}


def _get_carved_splits(fractions: Mapping[str, float]) -> list[str]:
    return [split for split in ("val", "test") if fractions[split] > 0]


def _form_groups(
    rows: Sequence[Row],
    evidence: Evidence,
    pinned: Sequence[str],
    removed: Collection[int],
    carved: Collection[str],
) -> list[int]:
    """Return each row's group from certain and probable links. No group spans two fixed splits."""
    components = label_components(len(rows), evidence.certain)
    # Without its bridges, a component is one group in each split again.
    groups = number_keys(zip(components, pinned, strict=True))
    # A removed row still connects the shots of its part, but only within its pinned split.
    by_given_split = {"": frozenset(SPLITS), "train": frozenset(("train", *carved))}
    allowed_splits = [
        frozenset((split,)) if split else by_given_split[row.split]
        for row, split in zip(rows, pinned, strict=True)
    ]
    label_counts = Counter(label for row in rows for label in row.labels)
    labels = [
        min(row.labels, key=label_counts.__getitem__)
        if row.split in by_given_split and index not in removed
        else None
        for index, row in enumerate(rows)
    ]
    return merge_groups(groups, evidence.probable, labels, allowed_splits, 1 + len(carved))


def _find_doubtful(row_count: int, evidence: Evidence, splits: Mapping[int, str]) -> set[int]:
    """Return the held-out rows that match a row of a split from which the model learns."""
    doubtful: set[int] = set()
    for split, source_splits in (("val", ("train",)), ("test", ("train", "val"))):
        sources = [index for index in splits if splits[index] in source_splits]
        matched = flag_connected(row_count, evidence.probable, sources)
        doubtful.update(index for index in splits if splits[index] == split and matched[index])
    return doubtful
