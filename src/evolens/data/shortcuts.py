"""File properties that predict the label, which a model could learn in place of the fault."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from evolens.data.findings import Finding
from evolens.data.manifest import Row
from evolens.data.metadata import ImageMetadata

_SIGNIFICANCE_LEVEL = 0.01  # for each property, after a Bonferroni correction
_MAX_EXCEPTION_RATIO = 0.1  # images of other classes, over the count expected by chance
_FORMAT_NAMES = {"JPG": "JPEG", "JPE": "JPEG", "JFIF": "JPEG", "TIF": "TIFF"}


def find_shortcuts(
    rows: Sequence[Row], metadata: Sequence[ImageMetadata], normal: str | None
) -> list[Finding]:
    """Report each property with a value that occurs in only one class, or only in faulty ones.

    Args:
        rows: The images. Those with one `group` count as one observation.
        metadata: One for each of `rows`.
        normal: The class of good parts, if any.
    """
    samples = [(row, image) for row, image in zip(rows, metadata, strict=True) if not row.top_up]
    rows = [row for row, _ in samples]
    extensions = (row.path.rpartition(".")[2].upper() if "." in row.path else "" for row in rows)
    properties = {
        "size": [f"{image.width} x {image.height}" for _, image in samples],
        "file format": [_FORMAT_NAMES.get(extension, extension) for extension in extensions],
        "bit depth": [f"{image.bits} bits" for _, image in samples],
        "colour mode": ["colour" if image.colour else "grey" for _, image in samples],
    }
    advice = (
        "A model can learn that in place of the fault, and its scores would not show it; "
        "capture and store all classes alike"
    )
    return [
        Finding("shortcut", f"The {name} of an image predicts its label", advice, items)
        for name, values in properties.items()
        if len(set(values)) > 1 and (items := _find_predictive_values(rows, values, normal))
    ]


def _find_predictive_values(
    rows: Sequence[Row], values: Sequence[str], normal: str | None
) -> list[str]:
    """Describe the values whose labels are too uniform for chance, by a binomial test."""
    observations = {
        (row.group or row.path, row.label, value) for row, value in zip(rows, values, strict=True)
    }
    label_counts = Counter(label for _, label, _ in observations)
    counts_by_value: dict[str, Counter[str]] = defaultdict(Counter)
    for _, label, value in sorted(observations):
        counts_by_value[value][label] += 1
    if len(counts_by_value) > 2:  # values that are each too rare to be significant
        usual_value = max(counts_by_value, key=lambda value: counts_by_value[value].total())
        other_counts = label_counts - counts_by_value[usual_value]
        counts_by_value[f"other than {usual_value}"] = other_counts

    items = []
    for value, counts in counts_by_value.items():
        label = counts.most_common(1)[0][0]
        hypotheses = [(label, counts[label], label_counts[label])]
        if normal is not None and len(label_counts) > 2:
            faulty_count = len(observations) - label_counts[normal]
            hypotheses.append(("faulty", counts.total() - counts[normal], faulty_count))
        test_count = len(counts_by_value) * len(label_counts)
        for name, count, class_count in hypotheses:
            prior, total = class_count / len(observations), counts.total()
            is_uniform = total - count <= _MAX_EXCEPTION_RATIO * (1 - prior) * total
            if (
                is_uniform
                and _compute_binomial_tail(count, total, prior) * test_count < _SIGNIFICANCE_LEVEL
            ):
                items.append(f"{value}: {count} of {total} parts are {name}")
                break
    return items


def _compute_binomial_tail(count: int, total: int, probability: float) -> float:
    """Return the probability of at least `count` successes in `total` trials."""
    from scipy.special import bdtrc  # slow to import, and rarely needed

    return float(bdtrc(count - 1, total, probability))
