"""Several labels for one image in a label file: a list in one cell, or repeated rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from evolens.data.class_names import get_class_key, match_class
from evolens.data.manifest import Row

_LIST_DELIMITER = re.compile(r"\s*[;|；]\s*")


def merge_repeated_rows(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows that differ only in their labels, in the order of first occurrence."""
    labels_by_row: dict[Row, list[str]] = defaultdict(list)
    for row in rows:
        labels_by_row[row.replace_labels([""])] += row.labels
    return [row.replace_labels(labels) for row, labels in labels_by_row.items()]


def split_label_lists(rows: Sequence[Row], classes: Collection[str]) -> list[Row]:
    """Split labels such as "dent;scratch" into their classes.

    They stay whole, as class names that contain a delimiter, if they are among a model's
    `classes`, or if no element of any list occurs in another label or in `classes`.
    """
    if any(row.digest for row in rows):  # a run's manifest marks its lists
        return list(rows)
    elements = {
        label: [label]
        if match_class(label, classes)
        else list(filter(None, _LIST_DELIMITER.split(label))) or [label]
        for label in {label for row in rows for label in row.labels}
    }
    counts = Counter(map(get_class_key, classes))
    counts.update(key for names in elements.values() for key in set(map(get_class_key, names)))
    lists = [names for label, names in elements.items() if names != [label]]
    if all(counts[get_class_key(name)] == 1 for names in lists for name in names):
        return list(rows)
    return [
        row.replace_labels(name for label in row.labels for name in elements[label]) for row in rows
    ]
