"""Files for manual review: copies of the frames that did not pass, and heat map overlays."""

import hashlib
import re
from pathlib import Path

from evolens.core.files import write_bytes
from evolens.runtime.printing import get_outcome
from evolens.runtime.verdicts import Verdict


def copy_rejected_frame(directory: Path, verdict: Verdict, data: bytes) -> None:
    """Write `data` to `directory/LABEL/NAME`, unless the frame passed or was copied before.

    A file that was moved to another class counts as copied, which preserves corrections.
    """
    if verdict.normal or verdict.path is None:
        return
    source = Path(verdict.path)
    digest = hashlib.sha256(data).hexdigest()[:12]
    names = source.name, f"{source.stem[:60]}-{digest}{source.suffix}"
    candidates = [subdirectory / name for subdirectory in directory.glob("*/") for name in names]
    if any(candidate.is_file() and candidate.read_bytes() == data for candidate in candidates):
        return
    # The name is unique across classes, so that moving the file overwrites nothing either.
    is_name_taken = any(path.name == source.name and path.exists() for path in candidates)
    write_bytes(directory / _sanitize_directory_name(verdict.label) / names[is_name_taken], data)


def save_overlay(directory: Path, verdict: Verdict, overlay: bytes) -> None:
    """Write the PNG `overlay` to `directory/OUTCOME/STEM-DIGEST.png`.

    The digest keeps apart equal names in different directories, and frames that reuse a name.
    """
    path = Path(verdict.path or "")
    digest = hashlib.sha256(bytes(path) + overlay).hexdigest()[:8]
    write_bytes(directory / get_outcome(verdict) / f"{path.stem[:60]}-{digest}.png", overlay)


def _sanitize_directory_name(label: str) -> str:
    """Replace the characters of `label` that are invalid in a name or allow path traversal."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", label) or "_"
