"""A SQLite cache that decodes each image once, in parallel, and detects changed files."""

import json
import math
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from evolens.core.console import track_progress
from evolens.core.decoding import Pixels, Preprocessing
from evolens.core.errors import EvolensError, ImageError
from evolens.core.files import get_cache_directory, get_change_time_ns
from evolens.data.metadata import ImageMetadata, compute_digest, decode_image
from evolens.data.parallel import WORKERS

FORMAT = 4  # part of the file name; increment it when decoded pixels or the schema change
_MAX_IN_MEMORY_BYTES = 256_000_000  # a larger split is memory-mapped
_COMMIT_INTERVAL = 256  # files: bounds the work lost to an interruption, and the memory in use
_SMALL_FILE_BYTES = 4096  # for a smaller file, threads only contend for the interpreter lock

_SCHEMA = """
PRAGMA page_size = 16384;
CREATE TABLE IF NOT EXISTS images
    (path TEXT PRIMARY KEY, stamp TEXT, metadata TEXT, thumbnail BLOB);
CREATE TABLE IF NOT EXISTS frames (path TEXT, format TEXT, pixels BLOB, PRIMARY KEY (path, format));
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB);
"""


class FrameCache:
    """The cache of one data set, as returned by `open_cache`."""

    def __init__(self, database: sqlite3.Connection, bit_depth: int | None) -> None:
        self._database, self.bit_depth = database, bit_depth

    def scan(
        self, files: Sequence[str], preprocessing: Preprocessing | None
    ) -> list[ImageMetadata | ImageError]:
        """Decode new and changed files. Store thumbnails, and frames if `preprocessing` is set."""
        execute = self._database.execute
        frame_format = _get_format_key(preprocessing)
        stamps = {file: _get_stamp(file) for file in files}
        query = "SELECT path FROM frames WHERE format = ?"
        paths_with_frame = {path for (path,) in execute(query, (frame_format,))}
        stored: dict[str, str] = {}
        for path, stamp, metadata in execute("SELECT path, stamp, metadata FROM images").fetchall():
            if stamp != (stamps.get(path) or _get_stamp(path)):
                execute("DELETE FROM images WHERE path = ?", (path,))
                execute("DELETE FROM frames WHERE path = ?", (path,))
            elif preprocessing is None or path in paths_with_frame:
                stored[path] = metadata
        records = json.loads(f"[{','.join(stored.values())}]")  # faster than a call for each
        results: dict[str, ImageMetadata | ImageError] = {
            path: ImageMetadata(*record) for path, record in zip(stored, records, strict=True)
        }
        pending = [file for file in stamps if file not in results]
        decoded = self._decode_files(pending, preprocessing)
        decoded = track_progress(decoded, "Reading images", len(pending))
        for count, (file, result) in enumerate(zip(pending, decoded, strict=True), 1):
            if isinstance(result, ImageError):
                results[file] = result
            else:
                results[file], thumbnail, frame = result
                row = (file, stamps[file], json.dumps(results[file]), thumbnail)
                execute("REPLACE INTO images VALUES (?, ?, ?, ?)", row)
                if preprocessing is not None:
                    execute("REPLACE INTO frames VALUES (?, ?, ?)", (file, frame_format, frame))
            if count % _COMMIT_INTERVAL == 0:
                self._database.commit()
        self._database.commit()
        return [results[file] for file in files]

    def read_thumbnail(self, file: str) -> Pixels:
        """Return the square grey thumbnail of a scanned file. It ignores `roi`."""
        query = "SELECT thumbnail FROM images WHERE path = ?"
        (data,) = self._database.execute(query, (file,)).fetchone()
        return np.frombuffer(data, np.uint8).reshape(math.isqrt(len(data)), -1)

    def read_frames(self, files: Sequence[str], preprocessing: Preprocessing) -> Pixels:
        """Return the frames of scanned files as one array that is independent of the cache.

        A large array is a read-only memory map, which may exceed the physical memory.
        """
        shape = (len(files), preprocessing.height, preprocessing.width, preprocessing.channels)
        if math.prod(shape) <= _MAX_IN_MEMORY_BYTES:
            pixels = np.empty(shape, np.uint8)
            for index, frame in enumerate(self._iterate_frames(files, preprocessing)):
                pixels[index] = frame
            return pixels
        directory = get_cache_directory()
        try:
            with tempfile.TemporaryFile(dir=directory) as spill_file:
                for frame in self._iterate_frames(files, preprocessing):
                    spill_file.write(np.broadcast_to(frame, shape[1:]).tobytes())
                spill_file.flush()
                # Mode "c" would count against the kernel's overcommit limit.
                return np.memmap(spill_file, np.uint8, "r", shape=shape)
        except OSError as error:
            raise create_cache_error(f"{math.prod(shape):,} bytes of frames", error) from None

    def get_or_compute(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """Return the value stored under `key`, calling `compute` if there is none."""
        execute = self._database.execute
        if stored := execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone():
            return bytes(stored[0])
        value = compute()
        execute("INSERT INTO results VALUES (?, ?)", (key, value))
        self._database.commit()
        return value

    def _iterate_frames(
        self, files: Sequence[str], preprocessing: Preprocessing
    ) -> Iterator[Pixels]:
        """Yield each file's frame, with one channel or the number that `preprocessing` has."""
        # One statement for all files, since a query costs more than reading a small frame.
        query = (
            "SELECT pixels FROM json_each(?) AS file LEFT JOIN frames "
            "ON frames.path = file.value AND format = ?"
        )
        parameters = json.dumps(list(files), ensure_ascii=False), _get_format_key(preprocessing)
        shape = preprocessing.height, preprocessing.width, -1
        for (data,) in self._database.execute(query, parameters):
            frame = np.frombuffer(data, np.uint8).reshape(shape)
            if frame.shape[2] > preprocessing.channels:
                frame = np.asarray(Image.fromarray(frame).convert("L"))[..., None]
            yield frame

    def _decode_files(
        self, files: Sequence[str], preprocessing: Preprocessing | None
    ) -> Iterator[tuple[ImageMetadata, bytes, bytes] | ImageError]:
        arguments = files, repeat(preprocessing), repeat(self.bit_depth)
        if all(map(_is_small_file, files[:: 1 + len(files) // 16])):
            yield from map(decode_image, *arguments, strict=False)
            return
        with ThreadPoolExecutor(WORKERS) as pool:  # closing the results cancels the rest
            yield from pool.map(decode_image, *arguments, buffersize=_COMMIT_INTERVAL)


@contextmanager
def open_cache(root: Path, bit_depth: int | None) -> Iterator[FrameCache]:
    """Open the cache of the data at `root`. Other processes wait for its lock."""
    name = compute_digest(os.fsencode(root.resolve()), str(bit_depth).encode())
    path = get_cache_directory() / "frames" / f"{name}-{FORMAT}.sqlite"
    try:
        with lock_cache_entry(path, "the frame cache"), closing(sqlite3.connect(path)) as database:
            database.executescript(_SCHEMA)
            yield FrameCache(database, bit_depth)
    except sqlite3.OperationalError as error:  # a full disk, an I/O error, a read-only file
        raise create_cache_error("the frame cache", error) from None
    except sqlite3.DatabaseError as error:
        raise EvolensError(f"the frame cache {path} is corrupt ({error}): delete it") from None


@contextmanager
def lock_cache_entry(path: Path, content: str) -> Iterator[None]:
    """Hold the lock of `path` in the cache directory. `content` names it in an error message."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock"))
        except OSError as error:
            raise create_cache_error(content, error) from None
        yield


def create_cache_error(content: str, cause: Exception) -> EvolensError:
    """Return the error for a failure to write `content` to the cache directory."""
    return EvolensError(
        f"cannot write {content} to {get_cache_directory()} ({cause}): free disk space there, "
        "or set EVOLENS_CACHE to a writable directory"
    )


def _get_stamp(file: str) -> str:
    # Copying tools restore the modification time, and raw frames all have one size.
    try:
        status = os.stat(file)  # noqa: PTH116
        return f"{status.st_size} {status.st_mtime_ns} {get_change_time_ns(file, status)}"
    except OSError, ValueError:
        return "missing"


def _is_small_file(file: str) -> bool:
    with suppress(OSError, ValueError):  # decoding reports it
        return Path(file).stat().st_size < _SMALL_FILE_BYTES
    return False


def _get_format_key(preprocessing: Preprocessing | None) -> str:
    """Frames keep their own channel count, since the model's depends on all images."""
    return "" if preprocessing is None else repr(replace(preprocessing, channels=0))
