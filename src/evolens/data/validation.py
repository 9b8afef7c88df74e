"""The validation stage: checks on a split data set, which `audit` and every training run."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from evolens.core.console import quote_argument
from evolens.core.errors import UsageError
from evolens.data.class_names import find_normal_classes, match_class
from evolens.data.copies import compute_copy_keys
from evolens.data.findings import Finding, create_findings
from evolens.data.manifest import Row
from evolens.data.pixel_formats import check_pixel_formats
from evolens.data.scanning import ScannedImages
from evolens.data.settings import DataSettings
from evolens.data.shortcuts import find_shortcuts
from evolens.data.tasks import collect_labels, find_only_normal_class

MAX_IMBALANCE = 5  # training images of the largest class over those of the smallest


def validate_split(
    images: ScannedImages, used_rows: Sequence[Row], classes: Sequence[str], settings: DataSettings
) -> tuple[str | None, list[Finding]]:
    """Return the normal class, and the findings on `images` and on their split.

    Args:
        images: All readable images.
        used_rows: The rows that are in use, each with its group and split.
        classes: The labels that have training images.
        settings: The settings of the split.
    """
    rows = images.manifest.rows
    # With too few classes to train, the findings describe the images as they are given.
    all_labels = sorted(collect_labels(rows))
    only_normal = find_only_normal_class(classes, all_labels, settings.normal)
    can_train = len(classes) > 1 or only_normal is not None
    normal, normal_findings = _resolve_normal_class(
        classes if can_train else all_labels, only_normal or settings.normal if can_train else None
    )
    is_numbered = images.manifest.base is None and normal is None  # as the classes of IDX files
    groups = {row.path: row.group for row in used_rows}
    grouped_rows = [row._replace(group=groups.get(row.path, "")) for row in rows]
    findings = [
        *_find_duplicates(images, settings.bit_depth),
        *check_pixel_formats(rows, images.metadata, settings.bit_depth),
        *(find_shortcuts(grouped_rows, images.metadata, normal) if images.manifest.base else ()),
    ]
    if not can_train:
        return normal, [*findings, _describe_too_few_classes(all_labels, classes, settings)]
    if only_normal is None:
        findings += create_findings(
            "unknown_classes",
            sorted(set(all_labels) - set(classes)),
            "Classes with no image to train on",
            "Their images are left out; check the spelling, or add them to the training images",
        )
    findings += create_findings(
        "label_conflicts",
        [f"{row.path}: {row.label}" for row in rows if row.is_list and normal in row.labels],
        "Images that are labelled both normal and faulty",
        "They count as faulty; remove the wrong label",
    )
    findings += _check_class_counts(rows, used_rows, classes, settings)
    return normal, findings if is_numbered else findings + normal_findings


def _resolve_normal_class(
    classes: Sequence[str], configured_name: str | None
) -> tuple[str | None, list[Finding]]:
    if configured_name is not None:
        if (normal := match_class(configured_name, classes)) is None:
            raise UsageError(
                f"the normal class {configured_name!r} is not among: {', '.join(classes)}"
            )
        return normal, []
    candidates = find_normal_classes(classes)
    if len(candidates) > 1:
        message = f"{' and '.join(candidates)} could each be the normal class"
        advice = f"Merge them, or name one, as in --data.normal {quote_argument(candidates[0])}"
        return None, [Finding("normal_class", message, advice, fatal=True)]
    if candidates:
        return candidates[0], []
    message = "No class has a usual name for good parts, such as good, ok, normal, pass or 正常"
    advice = "The normal/abnormal figures are left out unless --data.normal names one"
    return None, [Finding("normal_class", message, advice)]


def _find_duplicates(images: ScannedImages, bit_depth: int | None) -> list[Finding]:
    rows = images.manifest.rows
    keys = compute_copy_keys(
        [images.manifest.resolve_path(row) for row in rows], images.metadata, bit_depth
    )
    rows_by_key = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        rows_by_key[key].append(row)
    copy_sets = [copies for copies in rows_by_key.values() if len(copies) > 1]

    def list_conflicts(field: str) -> list[str]:
        return [
            " = ".join(row.path for row in copies)
            for copies in copy_sets
            if len({getattr(row, field) for row in copies} - {""}) > 1
        ]

    return create_findings(
        "duplicates_across_splits",
        list_conflicts("split"),
        "Images with a copy in another split",
        "Only the held-out copy is used; delete the others",
    ) + create_findings(
        "duplicates_across_classes",
        list_conflicts("label"),
        "Images with a copy in another class",
        "The copies stay in one split; keep the one with the right label",
    )


def _describe_too_few_classes(
    all_labels: Sequence[str], classes: Sequence[str], settings: DataSettings
) -> Finding:
    message = (
        "Training needs the normal class, or two classes or more, and has "
        f"{', '.join(classes) or 'none'}"
    )
    advice = "Give the directory that holds train/ or the class directories, or a CSV manifest"
    if len(all_labels) > 1:
        advice = (
            "To train on all its classes, split it afresh with "
            f"`evolens prepare {quote_argument(settings.root or 'SRC')} DST`"
        )
    if classes:
        advice += f". If these are good parts, pass --data.normal {quote_argument(classes[0])}"
    return Finding("too_few_classes", message, advice, fatal=True)


def _check_class_counts(
    rows: Sequence[Row], used_rows: Sequence[Row], classes: Sequence[str], settings: DataSettings
) -> list[Finding]:
    findings = []
    counts = Counter((label, row.split) for row in used_rows for label in row.labels)
    given_splits = {row.split for row in rows}
    for split, fraction in (("val", settings.val_fraction), ("test", settings.test_fraction)):
        missing_classes = [name for name in classes if not counts[name, split]]
        is_fatal = split == "val" and len(missing_classes) == len(classes)
        if split in given_splits:
            kind, message = "missing_classes", f"Classes missing from {split}"
            advice = "They get no score there; add images"
        elif fraction:
            kind = "small_classes"
            message = f"Classes too small to give {split} a part of their own"
            advice = "They get no score there; add images of other parts"
        else:
            continue
        findings += create_findings(kind, missing_classes, message, advice, fatal=is_fatal)
    class_sizes = sorted((counts[name, "train"], name) for name in classes)
    (min_count, smallest_class), (max_count, largest_class) = class_sizes[0], class_sizes[-1]
    if max_count >= MAX_IMBALANCE * min_count:
        message = (
            f"The classes are unbalanced: {largest_class} trains on {max_count} images, "
            f"{smallest_class} on {min_count}"
        )
        advice = "Go by the per-class scores, and collect more of the small classes"
        findings.append(Finding("imbalance", message, advice))
    return findings
