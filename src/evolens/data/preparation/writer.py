"""A renamed, split and oversampled copy of a data set, new or merged into an earlier one."""

import logging
import math
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice
from pathlib import Path, PurePosixPath

from evolens.core.errors import UsageError
from evolens.core.file_discovery import is_ignored_name
from evolens.core.files import get_cache_directory
from evolens.core.image_formats import READABLE_SUFFIXES
from evolens.data.cache import lock_cache_entry, open_cache
from evolens.data.class_names import get_class_key
from evolens.data.copies import compute_copy_keys
from evolens.data.findings import create_findings, report_findings
from evolens.data.layouts.directory import MANIFEST_NAME, read_prepared_manifest
from evolens.data.layouts.idx import is_idx
from evolens.data.layouts.reader import STAGING_NAME, read_layout
from evolens.data.manifest import Manifest, Row
from evolens.data.metadata import compute_digest
from evolens.data.parallel import run_in_threads
from evolens.data.pipeline import audit_images
from evolens.data.preparation.oversampling import CopyTask, Method, write_augmented_copies
from evolens.data.scanning import ScannedImages, scan_images
from evolens.data.settings import DataSettings
from evolens.data.sources import MARKER, is_synthetic, resolve_root
from evolens.data.splitting.earlier import read_earlier_rows
from evolens.data.tab_classes import TAB_CLASSES

logger = logging.getLogger(__name__)

_PORTABLE_NAME = re.compile(
    r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9]([-\w ]{0,60}\w)?", re.A | re.I
)
_TRAINING_FINDING_KINDS = ("normal_class", "imbalance")  # irrelevant until a model is trained


def prepare_dataset(settings: DataSettings, target: Path, ratio: float, method: Method) -> Manifest:
    """Split the images at `settings.root` afresh, and add them to the directory `target`.

    Each class of the training split is oversampled by `method` to `ratio` times the largest.
    """
    source, target = resolve_root(settings), target.expanduser().resolve()
    _check_paths(source, target)
    staging_directory, seed = target / STAGING_NAME, settings.split_seed
    cache_entry = get_cache_directory() / f"prepare-{compute_digest(os.fsencode(target))}"
    with lock_cache_entry(cache_entry, "a lock file"), ExitStack() as stack:
        _commit_staged_files(staging_directory)  # of an interrupted run
        old_rows = _read_prepared_rows(target)
        source_rows = _split_new_images(source, target, old_rows, settings)
        new_rows = _assign_paths(source_rows, old_rows)
        files = {row.path: str(target / row.path) for row in old_rows}
        files |= {row.path: origin.path for row, origin in zip(new_rows, source_rows, strict=True)}
        copies = list(_plan_copies([*old_rows, *new_rows], ratio, seed))
        manifest = Manifest(sorted([*old_rows, *new_rows, *(row for row, _ in copies)]))

        stack.callback(_commit_staged_files, staging_directory)
        for directory in {(staging_directory / row.path).parent for row in manifest.rows}:
            directory.mkdir(parents=True, exist_ok=True)
        tasks = [
            CopyTask(files[original], staging_directory / row.path, _derive_seed(seed, row.path))
            for row, original in copies
        ]
        write_augmented_copies(tasks, method, settings.bit_depth)
        run_in_threads(
            lambda path: shutil.copyfile(files[path], staging_directory / path),
            [row.path for row in new_rows],
            "Copying",
        )
        if is_synthetic(source):
            (staging_directory / MARKER).touch()
        manifest.write(staging_directory / MANIFEST_NAME, sources=True)
    return manifest


def _check_paths(source: Path, target: Path) -> None:
    real_source = source.resolve()
    if target.is_relative_to(real_source) or real_source.is_relative_to(target):
        raise UsageError(f"{source} and {target} are nested: choose a separate directory")
    if is_idx(source):
        raise UsageError(f"{source} holds IDX files, which fit and search take as they are")


def _commit_staged_files(staging_directory: Path) -> None:
    """Move a complete staging directory into its parent, manifest last. Delete it in any case."""
    manifest_path = staging_directory / MANIFEST_NAME
    if manifest_path.exists():
        paths = [*staging_directory.glob("*/*/*"), *staging_directory.glob(MARKER), manifest_path]
        for path in paths:
            target_path = staging_directory.parent / path.relative_to(staging_directory)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target_path)
    shutil.rmtree(staging_directory, ignore_errors=True)


def _read_prepared_rows(target: Path) -> Sequence[Row]:
    if not target.is_file() and all(is_ignored_name(path.name) for path in target.glob("*")):
        return []
    if not read_prepared_manifest(target):
        raise UsageError(
            f"{target} holds files that `prepare` did not write: choose a new directory"
        )
    return read_layout(target)[0].rows


def _split_new_images(
    source: Path, target: Path, old_rows: Sequence[Row], settings: DataSettings
) -> list[Row]:
    """Return the images of `source` that `target` lacks, with absolute path, group and split."""
    manifest, findings = read_layout(source, {row.label for row in old_rows}, settings.columns)
    originals = {str(target / row.path): row for row in old_rows if not row.top_up}
    rows = [row._replace(path=path, split="") for path, row in originals.items()]
    for row in manifest.rows:
        if not row.top_up:
            path, origin = manifest.resolve_path(row), row.source or row.path
            rows.append(Row(path, row.label, row.group, source=origin, is_list=row.is_list))
    earlier_rows = _read_earlier_split(manifest, settings.earlier)
    split_counts = Counter(row.split for row in earlier_rows.values())
    if split_counts["val"] and not settings.val_fraction:
        # With a val/ directory, training splits off no more, so new classes need a share of it.
        fraction = split_counts["val"] / (split_counts["val"] + split_counts["train"] + 1)
        settings = replace(settings, val_fraction=fraction)
    with open_cache(source, settings.bit_depth) as cache:
        images = scan_images(Manifest(rows, target), settings, cache, needs_frame=lambda _: False)
        if originals:
            images = _exclude_prepared_images(images, originals, settings.bit_depth)
        audit = audit_images(images, settings, earlier_rows | originals)
    findings += audit.findings
    report_findings(finding for finding in findings if finding.kind not in _TRAINING_FINDING_KINDS)

    # Groups keep the names that they came with, so that later images can join them.
    given_groups = {row.path: row.group for row in rows}
    group_names = {
        row.group: given_groups[row.path] for row in audit.manifest.rows if given_groups[row.path]
    }
    new_rows = []
    for row, metadata in zip(audit.manifest.rows, audit.metadata, strict=True):
        if row.path not in originals:
            default_name = f"part-{metadata.digest}"
            group = given_groups[row.path] or group_names.setdefault(row.group, default_name)
            new_rows.append(row._replace(group=group, doubtful=""))
    return new_rows


def _read_earlier_split(manifest: Manifest, earlier: str | None) -> dict[str, Row]:
    """Return the rows of the run or manifest `earlier`, by the absolute paths in `manifest`."""
    if earlier and (directory := Path(earlier).expanduser()).is_dir():
        earlier = str(directory / MANIFEST_NAME)
    # A run numbers its groups, and a number may also be the name of a prepared group.
    return {
        manifest.resolve_path(Row(path, "")): row._replace(
            group=row.group and f"earlier/{row.group}"
        )
        for path, row in read_earlier_rows(manifest.rows, earlier).items()
    }


def _exclude_prepared_images(
    images: ScannedImages, prepared_paths: Container[str], bit_depth: int | None
) -> ScannedImages:
    """Drop the new images whose full-resolution pixels equal those of one of `prepared_paths`."""
    rows = images.manifest.rows
    keys = compute_copy_keys([row.path for row in rows], images.metadata, bit_depth)
    prepared_labels = defaultdict(set)
    for row, key in zip(rows, keys, strict=True):
        if row.path in prepared_paths:
            prepared_labels[key].add(row.label)
    indices, relabelled_paths = [], []
    for index, (row, key) in enumerate(zip(rows, keys, strict=True)):
        if row.path in prepared_paths or key not in prepared_labels:
            indices.append(index)
        elif row.label not in prepared_labels[key]:
            relabelled_paths.append(row.path)
    if len(indices) < len(rows):
        logger.info(f"{len(rows) - len(indices)} images are already in the prepared set.")
    findings = create_findings(
        "relabelled",
        relabelled_paths,
        "Images that the prepared set has under another class",
        "They stay as they are; to relabel one, move it there along with its top-ups",
    )
    return replace(
        images,
        manifest=replace(images.manifest, rows=[rows[index] for index in indices]),
        metadata=[images.metadata[index] for index in indices],
        findings=images.findings + findings,
    )


def _assign_paths(new_rows: Sequence[Row], old_rows: Sequence[Row]) -> list[Row]:
    """Return `new_rows` with ASCII paths, such as train/guoan/guoan_00012.png."""
    directories = {row.label: row.path.split("/")[1] for row in old_rows}
    for label in sorted({row.label for row in new_rows} - set(directories)):
        key = get_class_key(label)
        name = key if not label.isascii() and key in TAB_CLASSES else label
        is_taken = name.lower() in map(str.lower, directories.values())
        if is_taken or not _PORTABLE_NAME.fullmatch(name):
            name = f"class-{compute_digest(label.encode())[:8]}"  # the manifest keeps the label
        directories[label] = name
    used_stems = {PurePosixPath(row.path).stem.partition("_aug")[0] for row in old_rows}
    counters = {label: count(1) for label in directories}
    rows = []
    for row in new_rows:
        directory = directories[row.label]
        stems = (f"{directory}_{number:05d}" for number in counters[row.label])
        stem = next(stem for stem in stems if stem not in used_stems)
        # The decoder detects the format from the content, but discovery needs a known suffix.
        suffix = Path(row.path).suffix.lower()
        suffix = suffix if suffix in READABLE_SUFFIXES else ".png"
        rows.append(row._replace(path=f"{row.split}/{directory}/{stem}{suffix}"))
    return rows


def _plan_copies(rows: Sequence[Row], ratio: float, seed: int) -> Iterator[tuple[Row, str]]:
    """Yield the row of each oversampled copy that is missing, and the path of its original."""
    originals_by_label = defaultdict(list)
    for row in sorted(rows, key=lambda row: _derive_seed(seed, row.path)):
        if row.split == "train" and not row.top_up:
            originals_by_label[row.label].append(row)
    image_counts = Counter(row.label for row in rows if row.split == "train")
    target_count = math.ceil(ratio * max(map(len, originals_by_label.values()), default=0))
    used_paths = {row.path for row in rows}
    for label, originals in originals_by_label.items():
        copies = (
            (row._replace(path=path, top_up=str(number)), row.path)
            for number in count(1)
            for row in originals
            if (path := f"{row.path.rpartition('.')[0]}_aug{number}.png") not in used_paths
        )
        yield from islice(copies, max(0, target_count - image_counts[label]))


def _derive_seed(seed: int, path: str) -> int:
    return int(compute_digest(f"{seed} {path}".encode()), 16) % 2**31
