"""Keeping the splits of an earlier run's manifest."""

from collections.abc import Sequence
from pathlib import Path

from evolens.core.errors import EvolensError
from evolens.data.manifest import Manifest, Row, find_known_path


def read_earlier_rows(rows: Sequence[Row], manifest: str | None) -> dict[str, Row]:
    """Return the rows of `manifest`, keyed by the paths that their images have in `rows`."""
    if manifest is None:
        return {}
    paths = {row.path for row in rows}
    earlier_rows = {}
    for row in Manifest.read(Path(manifest).expanduser()).rows:
        if (path := find_known_path(row, paths)) and row.split and not row.top_up:
            earlier_rows[path] = row
    if not earlier_rows:
        raise EvolensError(
            f"{manifest} gives a split to none of these images: is it of other data?"
        )
    return earlier_rows
