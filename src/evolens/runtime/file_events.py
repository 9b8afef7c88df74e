"""File system events for a watched directory.

Network shares deliver none and a full kernel queue drops some, so they only supplement polling.
"""

import logging
import os
import threading
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

logger = logging.getLogger(__name__)

_EVENT_TYPES: list[type[events.FileSystemEvent]] = [
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.EventsLostEvent,
    events.FileClosedEvent,
    events.FileClosedNoWriteEvent,
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.FileOpenedEvent,
]


class FileEventMonitor(events.FileSystemEventHandler):
    """Collects the paths that changed and, on Linux, tracks the files that a writer has open."""

    def __init__(self) -> None:
        self._observer = Observer()
        self._lock = threading.Lock()
        self._changed_paths: set[str] = set()
        self._open_paths: set[str] = set()
        self._unclosed_writes: set[str] = set()

    def start(self, directory: Path) -> None:
        """Subscribe to the events under `directory`."""
        try:
            self._observer.schedule(self, directory, recursive=True, event_filter=_EVENT_TYPES)
            self._observer.start()
        except OSError as error:  # such as the inotify watch limit
            logger.warning("No file system events for %s (%s); polling only.", directory, error)

    def stop(self) -> None:
        """Stop the observer's threads."""
        self._observer.stop()

    def pop_changed_paths(self) -> set[str]:
        """Return the paths that changed since the previous call."""
        with self._lock:
            paths, self._changed_paths = self._changed_paths, set()
        return paths

    def is_being_written(self, path: str) -> bool:
        """Whether a process has written to `path` and has not closed it yet."""
        return path in self._unclosed_writes

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.src_path)
        match event:
            case events.EventsLostEvent():
                self._open_paths.clear()
                self._unclosed_writes.clear()
                return
            case events.FileOpenedEvent():
                self._open_paths.add(path)
                return
            case events.FileClosedNoWriteEvent():
                self._open_paths.discard(path)
                return
            case events.FileModifiedEvent():
                # Setting a timestamp by path is also a modification, and no close follows it.
                if path in self._open_paths:
                    self._unclosed_writes.add(path)
            case events.FileClosedEvent() | events.FileMovedEvent() | events.FileDeletedEvent():
                self._open_paths.discard(path)
                self._unclosed_writes.discard(path)
        with self._lock:
            self._changed_paths.add(os.fsdecode(event.dest_path) or path)
