"""Writes result files without overwriting manual edits."""

import hashlib
import json
import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

from evolens.core.files import write_bytes, write_text

logger = logging.getLogger(__name__)

CHECKSUM_FILE = ".checksums.json"  # SHA-256 of each result file as it was written, by file name


def write_result(path: Path, content: bytes) -> None:
    """Write `content` to `path`. An edited file is first renamed to STEM.backup-N.SUFFIX."""
    if _is_edited(path, content):
        candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        path.rename(backup_path)
        logger.info(f"{path} may contain manual edits, so it is kept as {backup_path.name}.")
    # Skipping an identical file also avoids a sharing violation while Excel has it open.
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)
    checksums = _read_checksums(path.parent) | {path.name: hashlib.sha256(content).hexdigest()}
    write_text(path.with_name(CHECKSUM_FILE), json.dumps(checksums, indent=2))


def choose_unedited_path(path: Path, content: bytes) -> Path:
    """Return `path`, or if it is edited, the first of STEM-2.SUFFIX, STEM-3.SUFFIX... that is not.

    For a file that users work in, which must keep its name.
    """
    if not _is_edited(path, content):
        return path
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    new_path = next(candidate for candidate in candidates if not _is_edited(candidate, content))
    logger.info(f"{path} may contain manual edits, so the new version is {new_path.name}.")
    return new_path


def _is_edited(path: Path, new_content: bytes) -> bool:
    """Return whether replacing `path` could lose an edit. Without a checksum, assume it could."""
    if not path.is_file() or (content := path.read_bytes()) == new_content:
        return False
    return hashlib.sha256(content).hexdigest() != _read_checksums(path.parent).get(path.name)


def _read_checksums(directory: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((directory / CHECKSUM_FILE).read_bytes()))
    return {}
