"""A directory as a manifest: its labels come from directory names, label files or masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError
from evolens.data.class_names import DEFAULT_NORMAL_CLASS, find_normal_classes, get_class_key
from evolens.data.columns import Columns
from evolens.data.findings import Finding, create_findings
from evolens.data.layouts.label_files import (
    LabelFiles,
    find_label_files,
    has_label_name,
    merge_label_files,
)
from evolens.data.layouts.masks import find_masks, read_mask_labels
from evolens.data.layouts.path_index import list_images
from evolens.data.layouts.tree import has_class_name, is_container_name, read_tree
from evolens.data.manifest import Manifest, Row
from evolens.data.tables import ColumnError

MANIFEST_NAME = "manifest.csv"  # next to the split directories, as `prepare` writes it
_MIN_MASKED_FRACTION = 0.9  # of the images, for masks to supply the labels


def read_directory(
    root: Path, classes: Collection[str], columns: Columns | None
) -> tuple[Manifest, list[Finding]]:
    """Return the labelled images under the absolute path `root`, and findings on the others."""
    paths = list_images(root)
    masks = find_masks(root, paths)
    paths = [path for path in paths if path not in masks]
    findings = create_findings(
        "masks",
        sorted(masks),
        "Segmentation masks",
        "They are not samples. If they are, list the images to use in a CSV file",
    )
    tree_error = None
    try:
        rows, wrapper = read_tree(root, paths, classes)
    except EvolensError as error:  # a label file makes the directory names irrelevant
        rows, wrapper, tree_error = [Row(path, "") for path in paths], "", error

    prefix = f"{wrapper}/" if wrapper else ""
    if prepared_rows := read_prepared_manifest(root / wrapper):
        rows = _apply_prepared_manifest(rows, prepared_rows, prefix)
    else:
        label_files = find_label_files(root, paths, columns, classes)
        if tree_error and all(path.parent != root for path in label_files.rows):
            raise tree_error
        if label_files.rows or label_files.errors:
            rows, label_findings = _apply_label_files(root, rows, label_files, classes, columns)
            findings += label_findings
        elif masks:
            rows, mask_findings = _apply_mask_labels(root, rows, masks, classes)
            findings += mask_findings
        if not (classes or masks or tree_error or label_files.errors):
            rows, normal_findings = _assume_normal_class(rows)
            findings += normal_findings
    if tree_error and not any(row.label for row in rows):
        raise tree_error

    findings += create_findings(
        "unlabelled",
        [row.path for row in rows if not row.label],
        "Images without a class",
        "They are left out; move them into a class directory, or add them to the label file",
    )
    rows = [row for row in rows if row.label]
    if not all(row.path.startswith(prefix) for row in rows):
        return Manifest(rows, root), findings
    rows = [row._replace(path=row.path.removeprefix(prefix)) for row in rows] if prefix else rows
    return Manifest(rows, root / wrapper), findings


def _assume_normal_class(rows: list[Row]) -> tuple[list[Row], list[Finding]]:
    """Label the training images as normal if none of them has a class."""
    training_paths = {row.path for row in rows if row.split in ("", "train")}
    held_out_labels = sorted({row.label for row in rows} - {""})
    names = find_normal_classes(held_out_labels) if held_out_labels else [DEFAULT_NORMAL_CLASS]
    has_training_label = any(row.label for row in rows if row.path in training_paths)
    if has_training_label or not (names and training_paths):
        return rows, []
    finding = Finding(
        "assumed_normal",
        f"No directory or file gives classes, so all {len(training_paths)} images to train on "
        f"count as {names[0]}",
        "If some are faulty, put the images in one directory for each class",
    )
    rows = [row._replace(label=names[0]) if row.path in training_paths else row for row in rows]
    return rows, [finding]


def read_prepared_manifest(directory: Path) -> Sequence[Row]:
    """Return the rows of the manifest that `prepare` wrote in `directory`, or none."""
    if not (directory / MANIFEST_NAME).is_file():
        return []
    try:
        rows = Manifest.read(directory / MANIFEST_NAME, requires_labels=False).rows
    except ColumnError:
        return []
    is_prepared = any(row.source and row.path.startswith(f"{row.split}/") for row in rows)
    return rows if is_prepared else []


def _apply_prepared_manifest(
    rows: Sequence[Row], prepared_rows: Sequence[Row], prefix: str
) -> list[Row]:
    """Add groups and sources. Directories decide class and split, so that files can be moved."""
    rows_by_path = {prefix + row.path: row for row in prepared_rows}
    written_rows = [row for row in prepared_rows if row.source and row.path.count("/") == 2]
    labels_by_directory = {row.path.split("/")[1]: row.labels for row in written_rows}
    rows_by_name = {row.path.rpartition("/")[2]: row for row in written_rows}
    merged_rows = []
    for row in rows:
        listed = rows_by_path.get(row.path) or rows_by_name.get(row.path.rpartition("/")[2], row)
        listed = listed.replace_labels(labels_by_directory.get(row.label, row.labels))
        merged_rows.append(listed._replace(path=row.path, split=row.split or listed.split))
    return merged_rows


def _apply_label_files(
    root: Path,
    rows: Sequence[Row],
    label_files: LabelFiles,
    classes: Collection[str],
    columns: Columns | None,
) -> tuple[list[Row], list[Finding]]:
    """Take the labels from `label_files`, or only groups and splits if directories are classes."""
    names = {row.label for row in rows} - {""}
    is_label_configured = "label" in (columns or {})
    has_known_class = has_class_name(names, classes) and not is_label_configured
    may_be_classes = len(names) > 1 and not all(map(is_container_name, names))
    errors, listed_rows = dict(label_files.errors), []
    # With class directories, multi-label files, such as attribute tables, give no labels.
    list_files = [
        path
        for path, file_rows in label_files.rows.items()
        if any(row.is_list for row in file_rows)
        and (has_known_class or (may_be_classes and not has_label_name(path) and not columns))
    ]
    unlabelled_files = {
        path: [row.replace_labels([""]) for row in label_files.rows[path]] for path in list_files
    }
    try:
        listed_rows = merge_label_files(root, label_files.rows | unlabelled_files)
    except EvolensError as error:
        errors[next(iter(label_files.rows))] = error
    has_labels = any(row.label for row in listed_rows)

    for path, file_error in errors.items():
        is_harmless = False
        if isinstance(file_error, ColumnError):
            # A competition's test.csv has no labels, and metadata may accompany class directories.
            cells = {cell for _, record in file_error.table.records for cell in record}
            is_harmless = has_labels or (may_be_classes and names <= cells and not columns)
        is_label_file = has_label_name(path) or not may_be_classes or is_label_configured
        if is_label_file and not is_harmless and not has_known_class:
            raise file_error
    findings = create_findings(
        "label_file",
        [str(error) for error in errors.values()],
        "Files that list images but cannot be used",
        "They are ignored",
    ) + create_findings(
        "label_lists",
        list(map(str, list_files)),
        "Files that give an image several labels",
        "The class directories decide; to use the labels of such a file, pass it as --data.root",
    )

    rows_by_path = {row.path: row for row in rows}
    if (has_labels and not has_known_class) and (
        is_label_configured or not may_be_classes or _overrides_directories(rows, listed_rows)
    ):
        labelled_rows = [
            row._replace(split=row.split or rows_by_path.get(row.path, row).split)
            for row in listed_rows
            if row.label
        ]
        labelled_paths = {row.path for row in labelled_rows}
        other_rows = [Row(row.path, "") for row in rows if row.path not in labelled_paths]
        return labelled_rows + other_rows, findings

    listed_by_path = {row.path: row for row in listed_rows}
    merged_rows, label_pairs = [], {}
    for row in rows:
        listed = listed_by_path.get(row.path, row)
        split = row.split or listed.split
        merged_rows.append(listed.replace_labels(row.labels)._replace(split=split))
        if row.label and listed.label and listed is not row:
            label_pairs[row.path] = (get_class_key(row.label), get_class_key(listed.label))
    return merged_rows, findings + _find_label_conflicts(label_pairs, label_files)


def _overrides_directories(rows: Sequence[Row], listed_rows: Sequence[Row]) -> bool:
    """Return whether the labels of `listed_rows` show that the directories are not classes."""
    directory_keys = {row.path: get_class_key(row.label) for row in rows if row.label}
    directories_by_label = defaultdict(set)
    matched_rows = [row for row in listed_rows if row.label and row.path in directory_keys]
    for row in matched_rows:
        directories_by_label[row.label].add(directory_keys[row.path])
    listed_keys = set().union(*directories_by_label.values())
    image_count = sum(key in listed_keys for key in directory_keys.values())
    if 2 * len(matched_rows) < image_count or len(directories_by_label) < 2:
        return False
    all_keys = set(directory_keys.values())
    if 2 * sum(get_class_key(row.label) in all_keys for row in matched_rows) > len(matched_rows):
        return False
    # Labels that each stay within one of several directories are their numbers or subclasses.
    crosses_directories = any(len(keys) > 1 for keys in directories_by_label.values())
    has_normal_label = bool(find_normal_classes(directories_by_label))
    return crosses_directories or has_normal_label or len(listed_keys) == 1


def _find_label_conflicts(
    label_pairs: Mapping[str, tuple[str, str]], label_files: LabelFiles
) -> list[Finding]:
    """Report paths whose directory and listed label differ, unless they map one to one."""
    pairs = set(label_pairs.values())
    directory_keys, listed_keys = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    if len(pairs) == len(directory_keys) == len(listed_keys) and not directory_keys & listed_keys:
        return []
    example_path = quote_argument(str(next(iter(label_files.rows), "")))
    return create_findings(
        "label_conflicts",
        [f"{path}: {listed}" for path, (name, listed) in label_pairs.items() if name != listed],
        "Images whose label in a label file differs from their directory",
        f"The directory decides; to use the file's labels, pass --data.root {example_path}",
    )


def _apply_mask_labels(
    root: Path, rows: list[Row], masks: Mapping[str, str], classes: Collection[str]
) -> tuple[list[Row], list[Finding]]:
    """Label images by their masks if there are no class directories, or only one for each part."""
    names = {row.label for row in rows} - {""}
    is_numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1 < len(names)
    masked_count = len(set(masks.values()) - {""})
    if (
        has_class_name(names, classes)
        or (len(names) > 1 and not is_numbered)
        or masked_count < _MIN_MASKED_FRACTION * len(rows)
    ):
        return rows, []
    labels = read_mask_labels(root, masks)
    pairs = {(row.label, labels[row.path]) for row in rows if row.path in labels}
    if len(pairs) <= max(1, 1.5 * len(names)):  # most directories must mix good and faulty images
        return rows, []
    finding = Finding(
        "mask_labels",
        "No directory or file gives classes, so the masks do",
        "An image is good if its mask is blank, and faulty otherwise",
    )
    return [row._replace(label=labels.get(row.path, "")) for row in rows], [finding]
