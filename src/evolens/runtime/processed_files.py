"""The persistent record of the files processed in one watched directory."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from evolens.core.errors import EvolensError
from evolens.runtime.completeness import Fingerprint

# Migration N takes the schema from format N to format N + 1.
_MIGRATIONS = (
    "CREATE TABLE IF NOT EXISTS files"
    " (name BLOB PRIMARY KEY, stamp, modified, digest, tail, seen) WITHOUT ROWID;",
    "ALTER TABLE files ADD COLUMN blocks DEFAULT x'';"
    "ALTER TABLE files ADD COLUMN inode;"
    "ALTER TABLE files ADD COLUMN unread DEFAULT 0;"
    "UPDATE files SET unread = 1 WHERE digest = '';",
)
FORMAT = len(_MIGRATIONS)
_COLUMNS = "stamp, modified, inode, unread, digest, tail, blocks"
_DAY_SECONDS = 24 * 3600
_RETENTION_SECONDS = 8 * _DAY_SECONDS  # longer than an outage of a network share


@dataclass(frozen=True)
class FileRecord:
    """The last reported version of one file."""

    signature: str  # empty if the file must be read again to rule out a change
    modified_ns: int
    inode: str | None  # text, as it may exceed SQLite's integers; None in format 1
    # The version was locked or incomplete. `inode` and `fingerprint` are of the one before it.
    is_unread: bool
    fingerprint: Fingerprint


class ProcessedFileStore:
    """One SQLite file, whose exclusive lock also keeps out a second watcher.

    Files are keyed by their POSIX path relative to `watched_directory`.
    """

    def __init__(self, state_directory: Path, watched_directory: Path) -> None:
        name = hashlib.sha256(os.fsencode(watched_directory.resolve())).hexdigest()[:16]
        self._path, self._watched_directory = state_directory / f"{name}.sqlite", watched_directory
        state_directory.mkdir(parents=True, exist_ok=True)
        with self._translate_errors():
            self._db = sqlite3.connect(self._path, timeout=0)
            try:
                self._lock_and_migrate()
            except BaseException:
                self.close()
                raise

    def get_record(self, key: str) -> FileRecord | None:
        """Return the last reported version of the file `key`."""
        query = f"SELECT {_COLUMNS} FROM files WHERE name = ?"
        with self._translate_errors():
            row = self._db.execute(query, [os.fsencode(key)]).fetchone()
        return row and FileRecord(row[0], row[1], row[2], bool(row[3]), Fingerprint(*row[4:]))

    def put_record(self, key: str, record: FileRecord) -> None:
        """Store `record` durably."""
        *fields, fingerprint = astuple(record)
        row = [os.fsencode(key), time.time(), *fields, *fingerprint]
        query = f"REPLACE INTO files (name, seen, {_COLUMNS}) VALUES ({', '.join('?' * len(row))})"
        with self._translate_errors(), self._db:
            self._db.execute(query, row)

    def prune_missing(self, is_present: Callable[[str], bool]) -> None:
        """Delete the records of files that have been missing for over a week."""
        now = time.time()
        with self._translate_errors(), self._db:
            rows = self._db.execute("SELECT name FROM files WHERE seen < ?", [now - _DAY_SECONDS])
            updates = [(now, name) for (name,) in rows if is_present(os.fsdecode(name))]
            self._db.executemany("UPDATE files SET seen = ? WHERE name = ?", updates)
            self._db.execute("DELETE FROM files WHERE seen < ?", [now - _RETENTION_SECONDS])

    def close(self) -> None:
        """Release the lock."""
        self._db.close()

    def _lock_and_migrate(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise EvolensError(
                f"{self._path} has format {version}, expected at most {FORMAT}: upgrade Evolens"
            )
        self._db.executescript(
            "PRAGMA journal_mode = WAL; BEGIN EXCLUSIVE;"
            f"{''.join(_MIGRATIONS[version:])} PRAGMA user_version = {FORMAT}; COMMIT"
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise EvolensError(
                    f"{self._watched_directory} is being watched already: stop that process, "
                    "or give another --state"
                ) from None
            raise EvolensError(
                f"cannot access the watcher's state in {self._path}: {error}. "
                "Fix that, or give another --state, which inspects every file again"
            ) from error
