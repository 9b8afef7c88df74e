"""The data pipeline: scan -> group -> split -> validate -> decode."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from evolens.core.card import ANOMALY_CLASS, Card, Task
from evolens.core.decoding import Pixels
from evolens.data.cache import open_cache
from evolens.data.class_names import get_display_name
from evolens.data.findings import Finding, report_findings
from evolens.data.frames import Dataset, Frames
from evolens.data.grouping.evidence import collect_evidence
from evolens.data.layouts.idx import is_idx
from evolens.data.manifest import SPLITS, Manifest, Row
from evolens.data.metadata import ImageMetadata, compute_digest, describe_camera
from evolens.data.scanning import ScannedImages, infer_root_shape, open_images, scan_images
from evolens.data.settings import DataSettings
from evolens.data.signatures import encode_signatures
from evolens.data.sources import describe_origin, resolve_root
from evolens.data.splitting.assignment import assign_splits, sort_classes
from evolens.data.splitting.earlier import read_earlier_rows
from evolens.data.splitting.stratified import Splitter, split_groups
from evolens.data.tasks import collect_labels, get_row_classes, infer_task
from evolens.data.validation import validate_split


@dataclass(frozen=True)
class AuditResult:
    """The images that will be used, each with its group and split, and all findings."""

    manifest: Manifest
    metadata: Sequence[ImageMetadata]  # one for each row of `manifest`
    classes: tuple[str, ...]  # those with training images
    normal: str | None
    findings: list[Finding]

    @property
    def task(self) -> Task:
        """The task that the training and validation images pose."""
        return infer_task(self.manifest.rows, self.classes, self.normal)


def count_images(rows: Iterable[Row]) -> dict[str, dict[str, int]]:
    """Return the image counts by class and split. An image counts in each of its classes."""
    counts = Counter((label, row.split) for row in rows for label in row.labels)
    names = sort_classes({label for label, _ in counts})
    return {name: {split: counts[name, split] for split in SPLITS} for name in names}


def load_dataset(settings: DataSettings, splitter: Splitter = split_groups) -> Dataset:
    """Run the whole pipeline. `splitter` assigns the groups whose split the data does not fix."""
    root = resolve_root(settings)
    with open_images(root, settings) as images:
        dataset = build_dataset(images, settings, describe_origin(settings), splitter)
    return replace(dataset, is_idx=is_idx(root))


def build_dataset(
    images: ScannedImages, settings: DataSettings, origin: str, splitter: Splitter = split_groups
) -> Dataset:
    """Group, split, validate and decode `images`. `origin` describes them in reports."""
    audit = audit_images(images, settings, splitter=splitter)
    report_findings(audit.findings)
    return _decode_dataset(images, audit, settings, origin)


def audit_images(
    images: ScannedImages,
    settings: DataSettings,
    previous_rows: Mapping[str, Row] | None = None,
    splitter: Splitter = split_groups,
) -> AuditResult:
    """Group, split and validate `images`, whose cache must still be open.

    `previous_rows`, by path, keep their groups and splits, in place of `settings.earlier`.
    """
    rows = images.manifest.rows
    previous_rows = previous_rows or read_earlier_rows(rows, settings.earlier)
    evidence = collect_evidence(images, settings)
    split = assign_splits(rows, evidence, previous_rows, settings, splitter)
    normal, findings = validate_split(images, split.rows, split.classes, settings)
    return AuditResult(
        Manifest(split.rows, images.manifest.base),
        [images.metadata[index] for index in split.indices],
        split.classes,
        normal,
        [*images.findings, *evidence.findings, *split.findings, *findings],
    )


def load_stored_dataset(
    manifest_path: Path, settings: DataSettings, card: Card | None = None
) -> Dataset:
    """Decode exactly the images of a run's manifest, with its labels, groups and splits.

    The fingerprint equals that of the run unless a training or validation image has changed.
    `card`, the run's, supplies the input size and the channels that `settings` leave unset.
    """
    root = resolve_root(settings)
    if is_idx(root):  # its split depends on nothing but the files and the settings
        return load_dataset(settings)
    rows = Manifest.read(manifest_path).rows
    if card is None:
        shape = infer_root_shape(root, settings)
    else:
        shape = settings.shape or (card.preprocessing.height, card.preprocessing.width)
        settings = replace(settings, channels=settings.channels or card.preprocessing.channels)
    settings = replace(settings, size=shape)
    rows = [row._replace(path=relocate_path(row.path, root)) for row in rows]
    manifest = Manifest(rows, manifest_path.absolute().parent)
    with open_cache(root, settings.bit_depth) as cache:
        images = scan_images(manifest, settings, cache)
        advice = f"{manifest_path} lists them: restore them, or start a new run"
        report_findings(replace(finding, advice=advice, fatal=True) for finding in images.findings)
        classes = sort_classes(collect_labels(row for row in rows if row.split == "train"))
        normal = card.normal if card else validate_split(images, rows, classes, settings)[0]
        audit = AuditResult(manifest, images.metadata, classes, normal, [])
        return _decode_dataset(images, audit, settings, describe_origin(settings))


def relocate_path(path: str, root: Path) -> str:
    """Return the present path of a run's image if its data moved to `root`, or else `path`."""
    directory = root.absolute() if root.is_dir() else root.absolute().parent
    parts = Path(path).parts
    candidates = (directory.joinpath(*parts[start:]) for start in range(max(1, len(parts) - 1)))
    return str(next((candidate for candidate in candidates if candidate.is_file()), path))


def _decode_dataset(
    images: ScannedImages, audit: AuditResult, settings: DataSettings, origin: str
) -> Dataset:
    manifest = audit.manifest
    samples = list(zip(manifest.rows, audit.metadata, strict=True))
    if manifest.base:
        rows = [row._replace(digest=metadata.digest) for row, metadata in samples]
        manifest = replace(manifest, rows=rows)
    seen = [(row, metadata) for row, metadata in samples if row.split != "test"]
    channels = settings.channels or (3 if any(metadata.colour for _, metadata in seen) else 1)
    task = audit.task
    classes = (*audit.classes, ANOMALY_CLASS) if task == "anomaly" else audit.classes
    card = Card(
        classes=classes,
        names=tuple(map(get_display_name, classes)),
        task=task,
        normal=audit.normal,
        preprocessing=settings.create_preprocessing(images.shape, channels),
        origin=origin,
        # Images from arrays cannot occur in a test directory, and they are many.
        seen=tuple(sorted({metadata.digest for _, metadata in seen})) if manifest.base else (),
        signatures=_encode_seen_signatures(images, manifest),
        camera=describe_camera(metadata for row, metadata in seen if not row.top_up),
    )
    splits = {
        split: decode_frames(images, [row for row in manifest.rows if row.split == split], card)
        for split in SPLITS
    }
    # Stored in checkpoints and journals: a change to this formula stops runs from resuming.
    contents = "\n".join(f"{metadata.digest} {row.split} {row.label}" for row, metadata in seen)
    fingerprint = compute_digest(f"{card.preprocessing}\n{contents}".encode())
    return Dataset(card, splits, manifest, fingerprint)


def _encode_seen_signatures(images: ScannedImages, manifest: Manifest) -> tuple[str, ...]:
    if (cache := images.cache) is None:
        return ()
    rows = [row for row in manifest.rows if row.split != "test"]

    def compute() -> bytes:
        thumbnails = map(cache.read_thumbnail, map(images.manifest.resolve_path, rows))
        return " ".join(encode_signatures(thumbnails, (row.group for row in rows))).encode()

    key = compute_digest(b"signatures 1", *(f"{row.digest} {row.group}".encode() for row in rows))
    return tuple(cache.get_or_compute(key, compute).decode().split())


def decode_frames(images: ScannedImages, rows: Sequence[Row], card: Card) -> Frames:
    """Return the frames of `rows`, which are among `images`, in the input format of `card`."""
    files = [images.manifest.resolve_path(row) for row in rows]
    return create_frames(images.frames(files, card.preprocessing), rows, files, card)


def create_frames(pixels: Pixels, rows: Sequence[Row], paths: Sequence[str], card: Card) -> Frames:
    """Attach the labels, groups and doubtful flags of `rows` to `pixels`."""
    class_indices = {label: index for index, label in enumerate(card.classes)}
    matrix = np.zeros((len(rows), len(card.classes)), np.bool_)
    for index, row in enumerate(rows):
        for label in get_row_classes(row, card):
            matrix[index, class_indices[label]] = True
    has_lists = card.task == "multilabel" or matrix.sum() > len(rows)
    return Frames(
        pixels,
        labels=np.where(matrix, matrix.sum(axis=0), len(rows) + 1).argmin(axis=1),
        label_matrix=matrix if has_lists else None,
        groups=np.array([int(row.group) for row in rows], np.int64),
        paths=paths,
        doubtful=np.array([bool(row.doubtful) for row in rows], np.bool_),
    )
