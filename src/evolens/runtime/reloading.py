"""Polling a model file, to reload it when it has been replaced.

Polling also works on network shares and through symbolic links, which events do not.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from evolens.core.errors import EvolensError
from evolens.core.files import get_change_time_ns

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class _FileVersion(NamedTuple):
    inode: int = 0
    size: int = -1  # of a file that is missing or cannot be opened
    modified_ns: int = 0
    changed_ns: int = 0


class ModelPoller:
    """Calls `reload` once for each version of the file `get_path()` that two polls have seen."""

    def __init__(self, get_path: Callable[[], Path], reload: Callable[[], object]) -> None:
        self._get_path, self._reload = get_path, reload
        self._polled: _FileVersion | None = None
        self._attempted: _FileVersion | None = None
        self._failed: _FileVersion | None = None

    def poll(self) -> None:
        """Check the file once. A failed reload is logged, not raised."""
        version, previous = _get_version(self._get_path()), self._polled
        self._polled = version
        if version != previous or version == self._attempted:
            return
        self._attempted, failed, self._failed = version, self._failed, None
        try:
            self._reload()
        except (EvolensError, OSError, MemoryError) as error:
            self._failed = version
            # A slow copy stalls at many sizes, and gets one error for all of them.
            if not (failed and failed.inode == version.inode and failed.size < version.size):
                logger.error("Reload error, the current model stays in place: %s", error)


@contextmanager
def poll_in_background(poller: ModelPoller) -> Iterator[None]:
    """Poll every `POLL_SECONDS` on a thread, until the block ends."""
    stop_event = threading.Event()

    def poll_until_stopped() -> None:
        while not stop_event.wait(POLL_SECONDS):
            poller.poll()

    thread = threading.Thread(target=poll_until_stopped, name="evolens-reload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _get_version(path: Path) -> _FileVersion:
    try:
        status = path.stat()
        changed_ns = get_change_time_ns(path, status)
    except OSError:
        return _FileVersion()
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, changed_ns)
