"""The task that a data set poses, and its labels as a model's classes."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from evolens.core.card import ANOMALY_CLASS, Card, Task
from evolens.data.class_names import find_normal_classes, match_class
from evolens.data.manifest import Row


def collect_labels(rows: Iterable[Row]) -> set[str]:
    """Return the distinct class names of `rows`."""
    return {label for row in rows for label in row.labels}


def find_only_normal_class(
    training_labels: Collection[str], all_labels: Collection[str], configured_name: str | None
) -> str | None:
    """Return the only one of `training_labels` if it is the normal class, and otherwise None."""
    if len(training_labels) != 1 or ANOMALY_CLASS in training_labels:
        return None
    (label,) = training_labels
    if configured_name is not None:
        return match_class(configured_name, [label])
    return label if label in find_normal_classes(all_labels) else None


def infer_task(rows: Iterable[Row], classes: Sequence[str], normal: str | None) -> Task:
    """Return the task of the split `rows`, whose training images have `classes`."""
    if list(classes) == [normal]:
        return "anomaly"
    has_lists = any(len(set(row.labels) - {normal}) > 1 for row in rows if row.split != "test")
    return "multilabel" if has_lists else "multiclass"


def get_row_classes(row: Row, card: Card) -> set[str]:
    """Return the labels of `row` as `card` names them. They may include classes that it lacks.

    A fault overrides the normal class. To an anomaly model, every fault is `ANOMALY_CLASS`.
    """
    if card.task == "anomaly":
        is_normal = all(label == card.normal or _has_normal_name(label) for label in row.labels)
        return {card.classes[0] if is_normal else ANOMALY_CLASS}
    return {label for label in row.labels if label != card.normal} or set(row.labels)


def find_unknown_labels(row: Row, card: Card) -> set[str]:
    """Return the labels of `row` that the model of `card` cannot be scored on."""
    return get_row_classes(row, card).difference(card.classes)


@cache
def _has_normal_name(label: str) -> bool:
    return bool(find_normal_classes([label]))
