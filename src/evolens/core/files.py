"""The cache directory, atomic writes, file change times and CSV escaping."""

import csv
import io
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from evolens.core.errors import FileLockedError

logger = logging.getLogger(__name__)

_FORMULA_PREFIX = r"[-=+@\t\r']"
_REPLACE_RETRY_SECONDS = (0.05, 0.15, 0.3, 0.5, 1.0)


def get_cache_directory() -> Path:
    """Return the directory for data that can be recomputed."""
    return Path(os.environ.get("EVOLENS_CACHE") or platformdirs.user_cache_dir("evolens"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path next to `path`, which replaces it if the block succeeds.

    Raises:
        FileLockedError: Another program keeps `path` open, which on Windows blocks replacing it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_with_retries(source: Path, target: Path) -> None:
    """Retry for 2 s, because virus scanners and other readers hold a file only briefly."""
    for delay_seconds in (*_REPLACE_RETRY_SECONDS, None):
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if delay_seconds is None:
                raise FileLockedError(
                    f"cannot replace {target} ({error.strerror}): close it in the program that "
                    "has it open, or check its permissions, and run the command again"
                ) from error
            time.sleep(delay_seconds)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_progress_file(path: Path, text: str) -> None:
    """Write a file that users may open while a job keeps rewriting it, such as history.csv.

    While `path` is locked, `text` goes to NAME.pending.EXT instead, and the job continues.
    """
    pending_path = path.with_suffix(f".pending{path.suffix}")
    try:
        write_text(path, text)
    except FileLockedError:
        if not pending_path.exists():
            logger.warning(f"{path} is open in another program; writing {pending_path} instead.")
        with suppress(FileLockedError):
            write_text(pending_path, text)
    else:
        with suppress(PermissionError):
            pending_path.unlink(missing_ok=True)


def get_change_time_ns(path: str | os.PathLike[str], status: os.stat_result) -> int:
    """Return the time of the last change to a file's content or metadata, which no copy preserves.

    `status` is the result of `stat(path)`. On Windows its `st_ctime` is the creation time, and
    only `fstat` reports the change time, so the file is opened there.
    """
    if sys.platform != "win32":
        return status.st_ctime_ns
    with Path(path).open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_ctime_ns


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text. A cell with a user's text needs `escape_csv_cell` first."""
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def escape_csv_cell(text: str) -> str:
    """Escape a CSV cell that a spreadsheet would otherwise evaluate as a formula."""
    # Where the list separator is a semicolon, Excel starts a new cell after each one.
    return re.sub(rf"(^|;)(?={_FORMULA_PREFIX})", r"\1'", text)


def unescape_csv_cell(cell: str) -> str:
    """Invert `escape_csv_cell`."""
    return re.sub(rf"(^|;)'(?={_FORMULA_PREFIX})", r"\1", cell)
