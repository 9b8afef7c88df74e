"""The latency and CPU use of `inspect --watch` in a directory of many processed files.

python -m benchmarks.watching model.onnx

The old files are entered into the watcher's state directly, as if inspected earlier. Without
events, the watcher has only its scans, as on a network share.
"""

import argparse
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import print_table
from evolens.runtime.directory_index import get_signature
from evolens.runtime.processed_files import ProcessedFileStore

WITHOUT_EVENTS = """
import sys
from evolens.cli import main
from evolens.runtime.file_events import FileEventMonitor
FileEventMonitor.start = lambda *_: None
sys.exit(main(sys.argv[1:]))
"""


def encode_frame(rng):
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (32, 32), np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def create_processed_files(root, file_count, directory_count):
    """Write files under `root / "frames"`, record them in `root / "state"`, and return them."""
    directory, paths = root / "frames", []
    for index in range(directory_count):
        (directory / f"{index // 25}/{index}").mkdir(parents=True)
    rows = []
    for index in range(file_count):
        directory_index = index % directory_count
        key = f"{directory_index // 25}/{directory_index}/{index}.png"
        paths.append(path := f"{directory}/{key}")
        descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o644)
        rows.append((key.encode(), get_signature(path, os.fstat(descriptor)), time.time()))
        os.close(descriptor)
    with closing(ProcessedFileStore(root / "state", directory)) as store, store._db as database:
        query = "INSERT INTO files (name, stamp, seen, digest, tail) VALUES (?, ?, ?, '', '')"
        database.executemany(query, rows)
    return paths


def measure_watcher(model, root, old_paths, has_events, frame_count, overwrite_count):
    rng = np.random.default_rng()
    command = [sys.executable, *(["-m", "evolens"] if has_events else ["-c", WITHOUT_EVENTS])]
    command += ["inspect", model, root / "frames", "--watch", "--json", "--state", root / "state"]

    def measure_latency(path):
        time.sleep(rng.uniform(0.1, 0.6))
        path.write_bytes(encode_frame(rng))
        start = time.perf_counter()
        row = process.stdout.readline()
        assert path.name in row and '"label"' in row, row
        return time.perf_counter() - start

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with psutil.Popen(command, **pipes) as process:
        try:
            assert "Watching" in (line := process.stderr.readline()), line
            startup_seconds = sum(process.cpu_times()[:2])
            samples = [Path(path) for path in random.sample(old_paths, frame_count)]
            new = [measure_latency(p.with_stem(f"{p.stem}-{has_events}")) for p in samples]
            overwritten = [measure_latency(path) for path in samples[:overwrite_count]]
            time.sleep(3)
            idle_percent = process.cpu_percent(5)
        finally:
            process.terminate()
    return {
        "events": has_events,
        "new frame, median s": statistics.median(new),
        "new frame, max s": max(new),
        "overwritten, max s": max(overwritten, default=float("nan")),
        "idle CPU, %": idle_percent,
        "startup CPU, s": startup_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--files", type=int, default=100_000, help="the number of old files")
    parser.add_argument("--frames", type=int, default=20, help="the number of new frames")
    parser.add_argument("--overwrites", type=int, default=3, help="the number of overwrites")
    args = parser.parse_args()
    rows = []
    for directory_count in (1, 1000):
        with tempfile.TemporaryDirectory() as name:
            paths = create_processed_files(Path(name), args.files, directory_count)
            for has_events in (True, False):
                result = measure_watcher(
                    args.model, Path(name), paths, has_events, args.frames, args.overwrites
                )
                rows.append({"directories": directory_count} | result)
    print_table(rows)


if __name__ == "__main__":
    main()
