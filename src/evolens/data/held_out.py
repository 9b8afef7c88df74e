"""Loads a test set that is not the run's own split, excluding the model's training images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evolens.core.camera import CameraMismatchError
from evolens.core.card import Card
from evolens.core.errors import EvolensError, UsageError
from evolens.data.findings import Finding, create_findings, report_findings
from evolens.data.frames import Frames
from evolens.data.grouping.evidence import collect_evidence
from evolens.data.grouping.links import flag_connected, label_components
from evolens.data.manifest import Row
from evolens.data.pipeline import decode_frames
from evolens.data.scanning import ScannedImages, open_images
from evolens.data.seen_images import apply_preprocessing, match_seen_images
from evolens.data.settings import DataSettings
from evolens.data.signatures import Match
from evolens.data.sources import ORIGINS, resolve_root
from evolens.data.tasks import find_unknown_labels


def load_held_out(root: Path | None, card: Card, settings: DataSettings | None = None) -> Frames:
    """Return the test split at `root`, or all its images if it has no splits.

    The model's training and validation images, their copies and other shots of their parts are
    excluded. Unverified matches are flagged as doubtful.

    Args:
        root: The data set; None for the built-in one that the model was trained on.
        card: The model's.
        settings: Supplies `group_by`, `grouping` and `columns`.
    """
    settings = apply_preprocessing(settings or DataSettings(), card)
    root = root or _resolve_builtin_root(card)
    with open_images(root, settings, card.classes, _is_test_row) as images:
        rows = images.manifest.rows
        indices = [index for index, row in enumerate(rows) if _is_test_row(row) and not row.top_up]
        if not indices:
            raise EvolensError(f"{root} has no test split: give a directory of class directories")
        indices, findings = _filter_compatible(images, indices, card)
        report_findings([*images.findings, *findings])

        seen = set(card.seen)
        trained = {index for index, image in enumerate(images.metadata) if image.digest in seen}
        unseen = [index for index in indices if index not in trained]
        matches = match_seen_images(images, unseen, card) if settings.grouping != "off" else {}
        trained.update(index for index, match in matches.items() if match is Match.COPY)
        # An image is leaked if certain or verified links connect it to a trained one.
        evidence = collect_evidence(images, settings)
        verified = evidence.verify(trained, set(range(len(rows))) - trained)
        is_leaked = flag_connected(len(rows), evidence.certain + verified, trained)
        if leaked_count := sum(is_leaked[index] for index in indices):
            findings.append(
                Finding(
                    "training_images",
                    f"Left out {leaked_count} images that the model was trained on, "
                    "or that show the same parts",
                    "Only new images are scored; --data.grouping off leaves out exact copies only",
                    [rows[index].path for index in unseen if is_leaked[index]],
                )
            )
            report_findings(findings[-1:])

        is_matched = flag_connected(len(rows), evidence.probable, trained)
        links = [link for link in evidence.probable if not any(is_leaked[index] for index in link)]
        groups = label_components(len(rows), evidence.certain + links)

        def update_row(index: int) -> Row:
            is_similar = settings.grouping == "auto" and matches.get(index) is Match.DOUBTFUL
            doubtful = "1" if is_similar or is_matched[index] else ""
            return rows[index]._replace(group=str(groups[index]), doubtful=doubtful)

        test_rows = [update_row(index) for index in indices if not is_leaked[index]]
        if not test_rows:
            raise EvolensError(f"{root} has no image of the model's classes that is new to it")
        frames = decode_frames(images, test_rows, card)
        return replace(frames, findings=[*images.findings, *findings])


def _is_test_row(row: Row) -> bool:
    return row.split in ("test", "")


def _resolve_builtin_root(card: Card) -> Path:
    if card.origin not in ORIGINS.values():
        raise UsageError("give the images to test on with --data.root")
    return resolve_root(
        DataSettings(builtin="mnist" if card.origin == ORIGINS["mnist"] else "tabs")
    )


def _filter_compatible(
    images: ScannedImages, indices: Sequence[int], card: Card
) -> tuple[list[int], list[Finding]]:
    """Return the `indices` with a class and a camera format of the model, and what was dropped."""
    compatible, unknown_labels, mismatches = [], set[str](), []
    for index in indices:
        row = images.manifest.rows[index]
        if labels := find_unknown_labels(row, card):
            unknown_labels |= labels
            continue
        try:
            card.check_source(images.metadata[index])
        except CameraMismatchError as error:
            mismatches.append(f"{row.path}: {error}")
        else:
            compatible.append(index)
    return compatible, [
        *create_findings(
            "unknown_classes",
            sorted(unknown_labels),
            "Unknown classes",
            f"Their images are left out; the model knows {', '.join(card.classes)}",
        ),
        *create_findings(
            "camera_mismatch",
            mismatches,
            "Images in another format than the training images",
            "They are left out",
            fatal=not compatible,
        ),
    ]
