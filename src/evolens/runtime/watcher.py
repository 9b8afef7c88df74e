"""Watching a camera's output directory: one row for each complete version of each image file."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from evolens.runtime.completeness import (
    Completeness,
    Fingerprint,
    check_completeness,
    compute_fingerprint,
)
from evolens.runtime.directory_index import (
    TIMESTAMP_RESOLUTION_SECONDS,
    DirectoryIndex,
    get_signature,
)
from evolens.runtime.file_events import FileEventMonitor
from evolens.runtime.inspected_frame import InspectedFrame, inspect_frame
from evolens.runtime.inspector import Inspector
from evolens.runtime.processed_files import FileRecord, ProcessedFileStore
from evolens.runtime.verdicts import Failure, Verdict

Report = Callable[[InspectedFrame], None]

POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.2
_EVENT_TRUST_SECONDS = 2.0  # the directory scan pauses this long after an image file's event
_PRUNE_INTERVAL_SECONDS = 3600
_INCOMPLETE_CAUSES = {
    Completeness.UNWRITTEN_SUFFIX: "its image data ends in unwritten zeros",
    Completeness.STALE_SUFFIX: "its end still holds the pixels of the frame that it overwrites",
}


@dataclass
class _PendingFile:
    """A version of a file that awaits a read. Times are from `time.monotonic`."""

    path: str
    signature: str
    modified_ns: int
    inode: str
    first_seen_at: float
    due_at: float
    record: FileRecord | None

    def get_overwritten_record(self) -> FileRecord | None:
        """Return `record`, unless the file was replaced rather than overwritten."""
        return self.record if self.record and self.record.inode in (None, self.inode) else None


class _Result(NamedTuple):
    record: FileRecord
    frame: InspectedFrame | None  # None if this version has been reported already


class Watcher:
    """Inspects the new and changed image files under `directory` at each `poll`.

    A file that may be incomplete is inspected after `settle_seconds` without a change. One that
    is incomplete or unreadable gets an error row after twice that time. Files under
    `excluded_directories` are ignored. `with_overlays` renders a heat map for each frame.
    """

    def __init__(
        self,
        inspector: Inspector,
        directory: Path,
        state_directory: Path,
        settle_seconds: float,
        excluded_directories: Sequence[Path] = (),
        with_overlays: bool = False,
    ) -> None:
        self._with_overlays = with_overlays
        self._inspector, self._prefix = inspector, os.path.join(directory, "")  # noqa: PTH118
        self._settle_seconds, self._timeout_seconds = settle_seconds, 2 * settle_seconds
        self._pending: dict[str, _PendingFile] = {}
        self._prune_at = self._events_expire_at = 0.0
        with ExitStack() as stack:
            self._store = ProcessedFileStore(state_directory, directory)
            stack.callback(self._store.close)
            self._events = FileEventMonitor()
            stack.callback(self._events.stop)
            self._events.start(directory)
            self._index = DirectoryIndex(directory, excluded_directories, self._schedule_file)
            self._resources = stack.pop_all()

    def poll(self, report: Report) -> None:
        """Call `report` for each file that is ready, oldest first."""
        for path in self._events.pop_changed_paths():
            self._index.refresh(path)
            if path in self._index.signatures:
                self._events_expire_at = time.monotonic() + _EVENT_TRUST_SECONDS
        self._index.scan(has_events=time.monotonic() < self._events_expire_at)
        now = time.monotonic()
        due_files = self._get_due_files(now)
        with closing(self._inspector.map(self._process_file, due_files)) as results:
            for file, result in zip(due_files, results, strict=True):
                if result is not None:
                    self._commit_result(file, result, report)
        # An empty directory may be a share that is not mounted.
        if now >= self._prune_at and (paths := self._index.signatures):
            self._store.prune_missing(lambda key: self._prefix + key.replace("/", os.sep) in paths)
            self._prune_at = now + _PRUNE_INTERVAL_SECONDS

    def close(self) -> None:
        """Stop the event threads and unlock the state."""
        self._resources.close()

    def _get_key(self, path: str) -> str:
        return path.removeprefix(self._prefix).replace(os.sep, "/")

    def _schedule_file(self, path: str, signature: str, status: os.stat_result) -> None:
        record, now = self._store.get_record(self._get_key(path)), time.monotonic()
        if record is not None and record.signature == signature:
            self._pending.pop(path, None)
            return
        self._pending[path] = _PendingFile(
            path, signature, status.st_mtime_ns, str(status.st_ino), now, now + POLL_SECONDS, record
        )

    def _get_due_files(self, now: float) -> list[_PendingFile]:
        """Return the due files that a second `stat` shows to be unchanged, oldest first."""
        due_files = []
        for file in [file for file in self._pending.values() if file.due_at <= now]:
            self._index.refresh(file.path)
            if file.path not in self._index.signatures:
                self._pending.pop(file.path, None)
            elif self._pending.get(file.path) is file:
                due_files.append(file)
        return sorted(due_files, key=lambda file: (file.modified_ns, file.path))

    def _process_file(self, file: _PendingFile) -> _Result | None:
        """Read and inspect `file`, on a worker thread. Returns None to retry at `file.due_at`."""
        path, now = Path(file.path), time.monotonic()
        age = now - file.first_seen_at
        try:
            if self._events.is_being_written(file.path):
                file.due_at = now  # this check costs nothing, and a close should not wait
                return self._fail_on_timeout(file, "the file is incomplete: its writer has it open")
            data = path.read_bytes()
            if get_signature(file.path, path.stat()) != file.signature:
                return None
        except FileNotFoundError:
            return None
        except OSError as error:  # Windows locks a file while it is written
            file.due_at = now + _RETRY_SECONDS
            return self._fail_on_timeout(file, str(error))

        # A second write within the timestamp resolution keeps the signature, so read it again.
        signature = file.signature if age >= TIMESTAMP_RESOLUTION_SECONDS else ""
        file.due_at = max(now + _RETRY_SECONDS, file.first_seen_at + TIMESTAMP_RESOLUTION_SECONDS)
        fingerprint = compute_fingerprint(data)
        record = FileRecord(signature, file.modified_ns, file.inode, False, fingerprint)
        if (
            file.record is not None
            and not file.record.is_unread
            and file.record.modified_ns == file.modified_ns
            and file.record.fingerprint.digest == fingerprint.digest
        ):
            return _Result(record, None)
        return self._inspect_version(file, record, data, age)

    def _inspect_version(
        self, file: _PendingFile, record: FileRecord, data: bytes, age: float
    ) -> _Result | None:
        previous = file.get_overwritten_record()
        completeness = check_completeness(
            data, record.fingerprint, previous.fingerprint if previous else None
        )
        cause = _INCOMPLETE_CAUSES.get(completeness)
        delay = self._timeout_seconds if cause else self._settle_seconds
        if completeness is not Completeness.COMPLETE and age < delay:
            file.due_at = file.first_seen_at + delay
            return None
        frame = inspect_frame(self._inspector, data, str(Path(file.path)), self._with_overlays)
        row = frame.row
        # A generated frame can share its end with the previous one, so its rejection stands.
        is_rejected = isinstance(row, Verdict) and row.normal is False
        if cause and not (is_rejected and completeness is Completeness.STALE_SUFFIX):
            return self._fail_on_timeout(file, f"the file is incomplete: {cause}", record.signature)
        if isinstance(row, Failure) and age < self._timeout_seconds:
            file.due_at = file.first_seen_at + min(age + 1, self._timeout_seconds)
            return None
        return _Result(record, frame)

    def _fail_on_timeout(
        self, file: _PendingFile, message: str, signature: str = ""
    ) -> _Result | None:
        """Report `message` once for this version. Without a `signature`, it stays pending."""
        if time.monotonic() - file.first_seen_at < self._timeout_seconds:
            return None
        previous = file.get_overwritten_record()
        record = previous or FileRecord("", 0, file.inode, True, Fingerprint("", ""))
        record = replace(record, signature=signature, modified_ns=file.modified_ns, is_unread=True)
        if previous and previous.is_unread and previous.modified_ns == file.modified_ns:
            return _Result(record, None) if signature else None
        return _Result(record, InspectedFrame(Failure(str(Path(file.path)), message)))

    def _commit_result(self, file: _PendingFile, result: _Result, report: Report) -> None:
        # Report first: a power cut between the two steps repeats a row, but loses none.
        with _defer_signals():
            if result.frame is not None:
                report(result.frame)
            self._store.put_record(self._get_key(file.path), result.record)
        file.record = result.record
        if result.record.signature:
            del self._pending[file.path]


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Delay SIGINT and SIGTERM until the block ends."""
    received: list[int] = []
    previous_handlers = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
