"""Loads a split of a run's manifest, following the changes made to its files since training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from evolens.core.card import Card
from evolens.core.errors import EvolensError
from evolens.data.cache import FrameCache, open_cache
from evolens.data.findings import Finding, create_findings, report_findings
from evolens.data.frames import Frames
from evolens.data.layouts.idx import is_idx, read_idx
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest, Row
from evolens.data.metadata import ImageMetadata
from evolens.data.pipeline import create_frames, decode_frames, relocate_path
from evolens.data.scanning import ScannedImages, scan_images
from evolens.data.seen_images import apply_preprocessing, match_seen_images
from evolens.data.settings import DataSettings
from evolens.data.signatures import Match
from evolens.data.sources import resolve_root
from evolens.data.tasks import collect_labels, find_unknown_labels


def load_run_split(manifest_path: Path, settings: DataSettings, card: Card, split: str) -> Frames:
    """Return the images that a run's manifest assigns to `split`, under their current labels.

    A moved or renamed file is found by its digest. A replaced file is reported and flagged as
    doubtful. A missing file, or a test file replaced by a training image, raises EvolensError.
    """
    all_rows = Manifest.read(manifest_path).rows
    rows = [row for row in all_rows if row.split == split]
    if unknown_labels := sorted({name for row in rows for name in find_unknown_labels(row, card)}):
        raise EvolensError(f"{manifest_path} has classes that the model lacks: {unknown_labels}")
    root = resolve_root(settings)
    if is_idx(root):
        return _load_idx_rows(root, rows, card)
    rows = [row._replace(path=relocate_path(row.path, root)) for row in rows]
    labels = _read_current_labels(root, settings, card, rows)
    with open_cache(root, card.preprocessing.bit_depth) as cache:
        if missing_rows := [row for row in rows if not Path(row.path).is_file()]:
            listed = {os.path.normpath(relocate_path(row.path, root)) for row in all_rows}
            # A move can overwrite a listed file of the same name; only a digest can tell.
            names = {Path(row.path).name for row in missing_rows if row.digest}
            candidates = [path for path in labels if path not in listed or Path(path).name in names]
            moves = _find_moved_files(missing_rows, candidates, cache)
            overwritten = set(moves.values())
            rows = [
                row._replace(path=moves.get(row.path, row.path))
                for row in rows
                if os.path.normpath(row.path) not in overwritten
            ]
        rows, findings = _update_labels(rows, labels, card)
        images = scan_images(Manifest(rows), apply_preprocessing(settings, card), cache)
        advice = "Put them back, or score other images with --data.root"
        report_findings(replace(finding, advice=advice, fatal=True) for finding in images.findings)
        replaced = [
            index
            for index, (row, metadata) in enumerate(zip(rows, images.metadata, strict=True))
            if row.digest not in ("", metadata.digest)
        ]
        if split == "test":
            paths = _find_training_copies(images, replaced, card)
            title = "Test files that are now training images"
            report_findings(create_findings("seen", paths, title, advice, fatal=True))
        findings += create_findings(
            "replaced",
            [rows[index].path for index in replaced],
            f"Images of the {split} split that were replaced after training",
            "They are used as they are now",
        )
        report_findings(findings)
        for index in replaced:
            rows[index] = rows[index]._replace(doubtful="1")
        return replace(decode_frames(images, rows, card), findings=findings)


def _load_idx_rows(root: Path, rows: Sequence[Row], card: Card) -> Frames:
    idx, paths = read_idx(root), [row.path for row in rows]
    if not {row[:2] for row in idx.manifest.rows}.issuperset(row[:2] for row in rows):
        raise EvolensError(f"{root} no longer holds this run's images: give --data.root")
    return create_frames(idx.frames(paths, card.preprocessing), rows, paths, card)


def _read_current_labels(
    root: Path, settings: DataSettings, card: Card, rows: Sequence[Row]
) -> dict[str, list[str]]:
    """Return the labels of each file at `root` by normalized path.

    The result is empty, so that the labels of `rows` apply, if the layout no longer yields any
    of them: an earlier release may have read it differently.
    """
    try:
        manifest, _ = read_layout(root, card.classes, settings.columns)
    except EvolensError:
        return {}
    labels = {os.path.normpath(manifest.resolve_path(row)): row.labels for row in manifest.rows}
    return {} if collect_labels(manifest.rows).isdisjoint(collect_labels(rows)) else labels


def _find_moved_files(
    missing_rows: Sequence[Row], candidates: Sequence[str], cache: FrameCache
) -> dict[str, str]:
    """Map the paths of `missing_rows` to `candidates`, by digest or else by a unique file name."""
    by_digest: dict[str, list[str]] = {}
    by_name: dict[str, list[str]] = {}
    for path, metadata in zip(candidates, cache.scan(candidates, None), strict=True):
        if isinstance(metadata, ImageMetadata):
            by_digest.setdefault(metadata.digest, []).append(path)
            by_name.setdefault(Path(path).name, []).append(path)
    moves: dict[str, str] = {}
    assigned: set[str] = set()
    for row in missing_rows:
        namesakes = by_name.get(Path(row.path).name, [])
        copies = sorted(by_digest.get(row.digest, []), key=lambda path: path not in namesakes)
        # The manifests of earlier releases have no digests.
        matches = copies if row.digest else namesakes if len(namesakes) == 1 else []
        if path := next((path for path in matches if path not in assigned), ""):
            moves[row.path] = path
            assigned.add(path)
    return moves


def _update_labels(
    rows: Sequence[Row], labels: Mapping[str, list[str]], card: Card
) -> tuple[list[Row], list[Finding]]:
    """Apply `labels`, and drop the rows whose new label is not a class of `card`."""
    updated_rows: list[Row] = []
    relabelled: list[str] = []
    dropped: list[str] = []
    for row in rows:
        updated = row.replace_labels(labels.get(os.path.normpath(row.path), row.labels))
        is_known = not find_unknown_labels(updated, card)
        if is_known:
            updated_rows.append(updated)
        if updated.label != row.label:
            changes = relabelled if is_known else dropped
            changes.append(f"{row.path}: {row.label} -> {updated.label}")
    return updated_rows, [
        *create_findings(
            "relabelled", relabelled, "Images relabelled after training", "The new labels apply"
        ),
        *create_findings(
            "unknown_classes",
            dropped,
            "Images moved to a class that the model lacks",
            "They are left out",
        ),
    ]


def _find_training_copies(images: ScannedImages, replaced: Sequence[int], card: Card) -> list[str]:
    """Return the paths of the changed files that are copies of training images."""
    seen, matches = set(card.seen), match_seen_images(images, replaced, card)
    samples = enumerate(zip(images.manifest.rows, images.metadata, strict=True))
    return [
        row.path
        for index, (row, metadata) in samples
        if metadata.digest != row.digest
        and (metadata.digest in seen or matches.get(index) is Match.COPY)
    ]
