"""Finding new and changed image files in a directory tree without rescanning all of it."""

import logging
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evolens.core.file_discovery import is_ignored_name, is_image_file
from evolens.core.files import get_change_time_ns

logger = logging.getLogger(__name__)

# FAT timestamps have a resolution of 2 s, and a second write within it keeps the signature.
TIMESTAMP_RESOLUTION_SECONDS = 2.5
_TIME_SLICE_SECONDS = 0.01


def get_signature(path: str, status: os.stat_result) -> str:
    """Return a string that changes when `path` is written. Its format is stored in state files."""
    change_time_ns = get_change_time_ns(path, status)
    return f"{status.st_size} {status.st_mtime_ns} {change_time_ns} {status.st_ino}"


@dataclass
class _Directory:
    ancestors: frozenset[str]  # real paths, its own included, to detect symlink cycles
    version: tuple[int, int, int] | None = None
    changed_at: float = 0.0
    names: set[str] = field(default_factory=set)


class _ThrottledScan:
    """Repeats a scan in time slices that use at most `duty_cycle` of one core."""

    def __init__(self, scan: Callable[[], Iterator[None]], duty_cycle: float) -> None:
        self._scan, self._duty_cycle = scan, duty_cycle
        self._steps = scan()
        self._resume_at = 0.0

    def advance(self) -> None:
        if (start := time.monotonic()) < self._resume_at:
            return
        cpu_start = time.thread_time()  # wall time would slow the scan twice on a busy machine
        for _ in self._steps:
            if time.monotonic() - start > _TIME_SLICE_SECONDS:
                break
        else:
            self._steps = self._scan()
        self._resume_at = start + (time.thread_time() - cpu_start) / self._duty_cycle


class DirectoryIndex:
    """The signatures of the image files under `root`, kept current by two periodic scans.

    The directory scan lists only directories whose timestamps changed, which finds new files.
    The slower file scan calls `stat` on every file, which finds overwritten ones. Neither needs
    file system events. `on_change(path, signature, status)` is called for each new version.
    """

    def __init__(
        self,
        root: Path,
        excluded_directories: Sequence[Path],
        on_change: Callable[[str, str, os.stat_result], None],
    ) -> None:
        self.signatures: dict[str, str] = {}
        self._root, self._on_change = str(root), on_change
        self._excluded = set(map(os.path.realpath, excluded_directories))
        real_root = os.path.realpath(root)
        self._directories = {self._root: _Directory(frozenset({real_root}))}
        self._logged_errors: set[str] = set()
        self._directory_scan = _ThrottledScan(self._scan_directories, duty_cycle=0.2)
        self._file_scan = _ThrottledScan(self._scan_files, duty_cycle=0.1)
        self._list_directory(self._root)

    def scan(self, has_events: bool) -> None:
        """Advance the scans by one time slice. With `has_events`, new files need no listing."""
        if not has_events:
            self._directory_scan.advance()
        self._file_scan.advance()

    def refresh(self, path: str) -> None:
        """Update the entry of one file or directory, which need not exist."""
        parent_path, name = os.path.split(path)
        if (parent := self._directories.get(parent_path)) is None or is_ignored_name(name):
            return
        parent.names.add(name)
        try:
            status = os.stat(path)  # noqa: PTH116
            if stat.S_ISDIR(status.st_mode):
                self._add_directory(path, parent)
            elif stat.S_ISREG(status.st_mode) and (path in self.signatures or is_image_file(path)):
                signature = get_signature(path, status)
                if self.signatures.get(path) != signature:
                    self.signatures[path] = signature
                    self._on_change(path, signature, status)
        except FileNotFoundError:
            parent.names.discard(name)
            self._remove(path)
        except OSError as error:
            self._log_error(error)

    def _scan_directories(self) -> Iterator[None]:
        for path in list(self._directories):
            self._list_directory(path, only_if_changed=True)
            yield

    def _scan_files(self) -> Iterator[None]:
        for path, directory in list(self._directories.items()):
            self._list_directory(path)  # some file systems never update directory timestamps
            yield
            for name in list(directory.names):
                self.refresh(os.path.join(path, name))  # noqa: PTH118
                yield

    def _add_directory(self, path: str, parent: _Directory) -> None:
        if path in self._directories:
            return
        real_path = os.path.realpath(path)
        if real_path not in self._excluded and real_path not in parent.ancestors:
            self._directories[path] = _Directory(parent.ancestors | {real_path})
            self._list_directory(path)

    def _list_directory(self, path: str, only_if_changed: bool = False) -> None:
        if (directory := self._directories.get(path)) is None:
            return
        now = time.monotonic()
        try:
            status = os.stat(path)  # noqa: PTH116
            version = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            if version != directory.version:
                directory.version, directory.changed_at = version, now
            elif only_if_changed and now - directory.changed_at > TIMESTAMP_RESOLUTION_SECONDS:
                return
            names = set(os.listdir(path))  # noqa: PTH208
        except OSError as error:
            directory.version = None
            if path == self._root or not isinstance(error, FileNotFoundError):
                self._log_error(error)
            return
        for name in directory.names ^ names:
            self.refresh(os.path.join(path, name))  # noqa: PTH118

    def _remove(self, path: str) -> None:
        self.signatures.pop(path, None)
        if directory := self._directories.pop(path, None):
            for name in directory.names:
                self._remove(os.path.join(path, name))  # noqa: PTH118

    def _log_error(self, error: OSError) -> None:
        if str(error) not in self._logged_errors:
            self._logged_errors.add(str(error))
            logger.warning("Cannot read %s: %s. Will retry.", error.filename, error.strerror)
