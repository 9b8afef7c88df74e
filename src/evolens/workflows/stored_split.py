"""Resuming on a run's stored split, whatever grouping and splitting would now produce."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evolens.core.card import Card
from evolens.core.errors import EvolensError
from evolens.core.files import get_change_time_ns, write_text
from evolens.core.runs import Run
from evolens.data.frames import Dataset
from evolens.data.layouts.idx import is_idx
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest
from evolens.data.metadata import compute_digest
from evolens.data.pipeline import load_stored_dataset
from evolens.data.settings import DataSettings
from evolens.data.sources import resolve_root
from evolens.data.stored import write_frames
from evolens.training.datamodule import ImageData

logger = logging.getLogger(__name__)


class StoredSplit(NamedTuple):
    """The arguments of `restore_split` that describe a run."""

    run: Run
    fingerprint: str
    card: Card | None = None


def write_split(run: Run, dataset: Dataset, data: ImageData, is_data_object: bool) -> None:
    """Write the run's manifest, with the digest of `data`'s file listing or else its frames."""
    manifest = dataset.manifest
    if manifest:
        manifest.write(run.manifest)
    run.frames.unlink(missing_ok=True)
    is_stock_reader = type(data).read is ImageData.read
    if is_stock_reader and manifest and manifest.base:
        write_text(run.listing_digest, _compute_listing_digest(_list_images(data.settings)))
    elif is_data_object and not (is_stock_reader and dataset.is_idx):
        write_frames(run, dataset)


def restore_split(data: ImageData, run: Run, fingerprint: str, card: Card | None = None) -> bool:
    """Set `run`'s stored split on `data`, and return True, if the images are still the same.

    Args:
        data: Its settings must equal the run's, apart from where the images are.
        run: The run whose manifest is loaded.
        fingerprint: The run's `Dataset.fingerprint`, which covers pixels and labels.
        card: The card of one of the run's checkpoints, if it has any.
    """
    # IDX files and a user's arrays are split by index or digest, which needs no restoring.
    if not run.manifest.is_file() or type(data).read is not ImageData.read:
        return False
    if is_idx(root := resolve_root(data.settings)):
        return False
    listing, has_digest = _list_images(data.settings), run.listing_digest.is_file()
    if has_digest and not _matches_listing_digest(run, listing):
        return False
    try:
        dataset = load_stored_dataset(run.manifest, data.settings, card)
    except EvolensError as error:
        logger.info(f"The split of {run.directory} cannot be restored: {error}")
        return False
    if dataset.fingerprint != fingerprint or dataset.manifest is None:
        return False
    if not has_digest and not _matches_listing(run, dataset.manifest, listing, root):
        return False
    data.set_dataset(dataset)
    return True


def has_same_listing(run: Run, data: object) -> bool:
    """Return False if files were added to, removed from or relabelled in `data` since `run`."""
    if not (isinstance(data, ImageData) and run.listing_digest.is_file()):
        return True
    return _matches_listing_digest(run, _list_images(data.settings))


def _matches_listing_digest(run: Run, listing: Manifest) -> bool:
    return run.listing_digest.read_text("utf-8") == _compute_listing_digest(listing)


def _list_images(settings: DataSettings) -> Manifest:
    """Return the images under the root; none if its layout is refused, which loading reports."""
    with suppress(EvolensError):
        return read_layout(resolve_root(settings), columns=settings.columns)[0]
    return Manifest([])


def _compute_listing_digest(listing: Manifest) -> str:
    rows = sorted((row.path, row.label, row.group, row.split) for row in listing.rows)
    return compute_digest(repr(rows).encode())


def _matches_listing(run: Run, manifest: Manifest, listing: Manifest, root: Path) -> bool:
    """Compare the `manifest` of a run that has no listing digest with the present `listing`.

    An image that is absent from the manifest was either excluded by the audit or added later.
    """
    stored_labels, listed_labels = _get_labels_by_file(manifest), _get_labels_by_file(listing)
    for file, label in stored_labels.items():
        default_label = label if file.is_relative_to(os.path.abspath(root)) else None  # noqa: PTH100
        if listed_labels.get(file, default_label) != label:
            return False
    if not (extra_files := listed_labels.keys() - stored_labels.keys()):
        return True
    has_moved = _get_labels_by_file(Manifest.read(run.manifest)).keys() != stored_labels.keys()
    if has_moved and not (run.unfinished.exists() or run.journal.exists()):
        return False  # a finished `fit` is being continued on another, larger directory
    # Timestamps are evidence only if the stored images still predate the manifest.
    split_time = run.manifest.stat().st_mtime_ns
    if _get_latest_change(stored_labels) <= split_time < _get_latest_change(extra_files):
        return False
    logger.warning(
        f"{len(extra_files)} images, such as {min(extra_files)}, are not in {run.manifest} and "
        "stay unused. To train on images that were added since, choose another --out."
    )
    return True


def _get_labels_by_file(manifest: Manifest) -> dict[Path, str]:
    return {Path(os.path.abspath(manifest.resolve_path(row))): row.label for row in manifest.rows}  # noqa: PTH100


def _get_latest_change(files: Iterable[Path]) -> int:
    """Return the latest time, in ns, at which one of `files` was written or moved."""
    statuses = ((file, file.stat()) for file in files if file.exists())
    times = (max(status.st_mtime_ns, get_change_time_ns(file, status)) for file, status in statuses)
    return max(times, default=0)
