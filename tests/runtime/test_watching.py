import errno
import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from evolens import EvolensError, Inspector
from evolens.runtime import directory_index, file_events, processed_files, watcher

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify's close events")


class WatcherHarness:
    """A watcher on a fake clock. It gets no file system events, as on a network share."""

    def __init__(self, model, root):
        self.inspector = Inspector(model)
        self.directory, self.state_directory = root / "frames", root / "state"
        self.directory.mkdir()
        self.now, self.rows = 0.0, []

    def open_watcher(self):
        return watcher.Watcher(self.inspector, self.directory, self.state_directory, 5)

    def restart(self):
        self.watcher.close()
        self.watcher = self.open_watcher()

    def write_file(self, name, data):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_bytes(data)

    def advance_clock(self, seconds):
        """Poll every 0.1 s, and return the labels of the new rows."""
        start = len(self.rows)
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            self.watcher.poll(lambda frame: self.rows.append(frame.row))
        return [getattr(row, "label", "error") for row in self.rows[start:]]


@pytest.fixture
def harness(grey_model, tmp_path, monkeypatch):
    harness = WatcherHarness(grey_model, tmp_path)
    fake_time = SimpleNamespace(monotonic=lambda: harness.now, thread_time=lambda: 0.0)
    for module in (watcher, directory_index):
        monkeypatch.setattr(module, "time", fake_time)
    with monkeypatch.context() as harness.event_patch:
        harness.event_patch.setattr(file_events.FileEventMonitor, "start", lambda *_: None)
        harness.watcher = harness.open_watcher()
        yield harness
    harness.watcher.close()


@pytest.fixture
def monitor(harness):
    """Turn on the file system events of `harness`."""
    harness.event_patch.undo()
    harness.restart()
    return harness.watcher._events


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the condition was not met in 30 s")


def encode_pixels(pixels, image_format="BMP", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def draw_good_frame(seed, shape=(250, 250)):
    return np.random.default_rng(seed).integers(118, 124, shape, np.uint8)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP", "TIFF", "WEBP"])
@pytest.mark.parametrize("is_preallocated", [False, True])
def test_a_partial_file_waits(harness, encoded, image_format, is_preallocated):
    data, name = encoded(210, image_format), f"a.{image_format}"
    for written_size in (0, len(data) // 2):
        harness.write_file(name, data[:written_size].ljust(len(data) * is_preallocated, b"\0"))
        assert harness.advance_clock(4) == []
    harness.write_file(name, data)
    assert harness.advance_clock(0.3) == ["bright"]
    assert harness.advance_clock(12) == []


@pytest.mark.parametrize(
    "image_format", ["BMP", "TIFF", "PPM", "JPEG", "PNG", "GIF", "WEBP", "AVIF", "JPEG2000"]
)
def test_a_stalled_preallocated_file_never_passes(harness, image_format):
    data = encode_pixels(draw_good_frame(0), image_format, quality=95)
    harness.write_file("a.0001", data[:-600].ljust(len(data), b"\0"))
    assert harness.advance_clock(30) == ["error"]


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
@pytest.mark.parametrize(("stall_seconds", "expected"), [(6.5, []), (30, ["error"])])
def test_a_stalled_overwrite_never_passes(harness, image_format, stall_seconds, expected):
    name, pixels = f"a.{image_format}", draw_good_frame(1)
    pixels[slice(120) if image_format == "BMP" else slice(130, None)] = 255  # written last
    old, new = encode_pixels(draw_good_frame(0), image_format), encode_pixels(pixels, image_format)
    harness.write_file(name, old)
    assert harness.advance_clock(0.3) == ["good"]
    harness.write_file(name, new[: len(new) // 2] + old[len(new) // 2 :])
    assert harness.advance_clock(stall_seconds) == expected
    harness.write_file(name, new)
    assert harness.advance_clock(0.3) == ["bright"]


def test_a_stale_suffix_is_found_behind_a_constant_border_and_after_a_restart(harness):
    frames = [draw_good_frame(seed) for seed in (0, 1)]
    for pixels in frames:
        pixels[:20] = 255
    old, new = map(encode_pixels, frames)
    harness.write_file("a.bmp", old)
    assert harness.advance_clock(0.3) == ["good"]
    harness.write_file("a.bmp", new[:30_000] + old[30_000:])
    assert harness.advance_clock(12) == ["error"]
    harness.restart()
    assert harness.advance_clock(12) == []
    os.utime(harness.directory / "a.bmp", (1000, 1000))
    assert harness.advance_clock(12) == ["error"]
    harness.write_file("a.bmp", new)
    assert harness.advance_clock(5.3) == ["good"]


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
@pytest.mark.parametrize("border", ["bar", "background"])
def test_complete_frames_with_a_black_border_pass(harness, image_format, border):
    for seed in range(2):
        pixels = draw_good_frame(seed)
        pixels[:20] = pixels[-20:] = 0
        if border == "background":
            pixels[:, :20] = pixels[:, -20:] = 0
        harness.write_file(f"a.{image_format}", encode_pixels(pixels, image_format))
        assert harness.advance_clock(5.3) == ["good"]


@pytest.mark.parametrize("image_format", ["BMP", "TIFF", "WEBP"])
def test_zero_padding_after_the_pixels_is_not_an_error(harness, image_format):
    data = encode_pixels(draw_good_frame(0), image_format)
    harness.write_file(f"a.{image_format}", data + bytes(4096))
    assert harness.advance_clock(5.3) == ["good"]


def test_a_file_replaced_by_a_rename_is_not_compared_with_its_predecessor(harness):
    pixels = draw_good_frame(0)
    for pixels[-1, 0] in (0, 1):
        harness.write_file("a.part", encode_pixels(pixels))
        (harness.directory / "a.part").replace(harness.directory / "a.bmp")
        assert harness.advance_clock(0.3) == ["good"]


@linux_only
def test_a_file_that_its_writer_has_open_never_passes(harness, monitor):
    data, path = encode_pixels(draw_good_frame(0)), harness.directory / "a.bmp"
    with path.open("wb", buffering=0) as file:
        file.write(data)  # nothing in the bytes shows that more writes may follow
        wait_until(lambda: monitor.is_being_written(str(path)))
        assert harness.advance_clock(9) == []
        assert harness.advance_clock(20) == ["error"]
    wait_until(lambda: not monitor.is_being_written(str(path)))
    assert harness.advance_clock(0.3) == ["good"]


def test_events_find_files_without_a_scan(harness, monitor, encoded, monkeypatch):
    monkeypatch.setattr(directory_index.DirectoryIndex, "scan", lambda _, has_events: None)
    for grey, label in [(30, "dark"), (210, "bright")]:
        harness.write_file("day/hour/a.png", encoded(grey))
        wait_until(lambda: harness.advance_clock(0.1))
        assert harness.rows[-1].label == label


def test_polling_continues_if_events_are_unavailable(harness, encoded, monkeypatch):
    def raise_watch_limit(*args, **kwargs):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    harness.event_patch.undo()
    monkeypatch.setattr(file_events.Observer, "schedule", raise_watch_limit)
    harness.restart()
    harness.write_file("a.png", encoded(30))
    assert harness.advance_clock(0.3) == ["dark"]


@pytest.mark.parametrize("directory_count", [1, 5])
def test_finding_a_new_file_reads_no_old_file(harness, encoded, monkeypatch, directory_count):
    for index in range(20):
        harness.write_file(f"{index % directory_count}/{index}.png", encoded(120))
    assert len(harness.advance_clock(3)) == 20
    monkeypatch.setattr(directory_index.DirectoryIndex, "_scan_files", lambda _: iter(()))
    harness.restart()
    harness.advance_clock(3)
    checked_names = set()

    def record_call(path, status, get_signature=directory_index.get_signature):
        checked_names.add(Path(path).name)
        return get_signature(path, status)

    monkeypatch.setattr(directory_index, "get_signature", record_call)
    harness.write_file("0/new.png", encoded(30))
    assert harness.advance_clock(0.3) == ["dark"]
    assert checked_names == {"new.png"}


def test_a_directory_that_returns_repeats_nothing(harness, encoded, tmp_path):
    harness.write_file("day/a.png", encoded(30))
    assert harness.advance_clock(0.3) == ["dark"]
    harness.directory.rename(tmp_path / "unmounted")
    assert harness.advance_clock(3) == []
    (tmp_path / "unmounted").rename(harness.directory)
    harness.write_file("day/b.png", encoded(210))
    assert harness.advance_clock(3) == ["bright"]
    shutil.rmtree(harness.directory / "day")
    harness.write_file("day/a.png", encoded(120))
    assert harness.advance_clock(3) == ["good"]


@pytest.mark.skipif(os.name == "nt", reason="symlinks need a privilege")
def test_symlinks_are_followed_without_cycles(harness, encoded, tmp_path):
    (tmp_path / "camera").mkdir()
    (harness.directory / "camera").symlink_to(tmp_path / "camera")
    (tmp_path / "camera" / "parent").symlink_to(harness.directory)
    harness.write_file("camera/a.png", encoded(30))
    assert harness.advance_clock(3) == ["dark"]


def test_every_image_file_gets_a_row(harness, encoded):
    harness.write_file("a.jfif", encoded(30, "JPEG"))
    harness.write_file("b.0001", encoded(210))
    harness.write_file("c.heic", b"\0\0\0\x18ftypheic" + bytes(range(100)))
    for name in ("notes.txt", ".hidden.png", ".cache/a.png"):
        harness.write_file(name, encoded(120))
    assert harness.advance_clock(12) == ["dark", "bright", "error"]


def test_a_truncated_file_gets_one_error_and_a_verdict_once_complete(harness, encoded):
    harness.write_file("a.png", encoded(120)[:300])
    assert harness.advance_clock(9) == []
    assert harness.advance_clock(9) == ["error"]
    harness.restart()
    assert harness.advance_clock(12) == []
    harness.write_file("a.png", encoded(120))
    assert harness.advance_clock(1) == ["good"]


def test_a_restart_neither_misses_nor_repeats(harness, encoded):
    harness.write_file("a.png", encoded(30))
    harness.write_file("b.png", encoded(30))
    assert harness.advance_clock(0.3) == ["dark", "dark"]
    harness.write_file("b.png", encoded(120))
    harness.write_file("c.png", encoded(210))
    harness.restart()
    assert harness.advance_clock(5) == ["good", "bright"]
    (harness.directory / "a.png").chmod(0o600)
    harness.restart()
    assert harness.advance_clock(5) == []


def test_a_format_1_record_detects_a_stalled_overwrite(harness):
    old, new = (encode_pixels(draw_good_frame(seed)) for seed in (0, 1))
    harness.write_file("a.bmp", old)
    assert harness.advance_clock(3) == ["good"]
    harness.watcher.close()
    with closing(sqlite3.connect(next(harness.state_directory.glob("*.sqlite")))) as database:
        for column in ("blocks", "inode", "unread"):
            database.execute(f"ALTER TABLE files DROP COLUMN {column}")
        database.execute("PRAGMA user_version = 1")
    harness.restart()
    assert harness.advance_clock(3) == []
    harness.write_file("a.bmp", new[:30_000] + old[30_000:])
    assert harness.advance_clock(12) == ["error"]


def test_only_the_records_of_missing_files_expire(harness, encoded, monkeypatch):
    for name in ("day/present.png", "day/missing.png"):
        harness.write_file(name, encoded(30))
    harness.advance_clock(3)
    (harness.directory / "day/missing.png").unlink()
    next_month = time.time() + 30 * 24 * 3600
    monkeypatch.setattr(processed_files, "time", SimpleNamespace(time=lambda: next_month))
    harness.restart()
    harness.advance_clock(0.1)
    assert harness.watcher._store.get_record("day/present.png") is not None
    assert harness.watcher._store.get_record("day/missing.png") is None


def test_an_overwrite_is_found_despite_equal_size_and_mtime(harness, encoded, monkeypatch):
    for module in (watcher, directory_index):
        monkeypatch.setattr(module, "get_signature", lambda _, status: str(status.st_size))
    for grey, label, seconds in [(30, "dark", 0.3), (210, "bright", 3)]:
        harness.write_file("a.bmp", encoded(grey, "BMP"))
        os.utime(harness.directory / "a.bmp", (1000, 1000))
        assert harness.advance_clock(seconds) == [label]


def test_the_same_bytes_written_again_are_a_new_frame(harness, encoded):
    for mtime in (1000, 1001):
        harness.write_file("a.png", encoded(30))
        os.utime(harness.directory / "a.png", (mtime, mtime))
        assert harness.advance_clock(0.3) == ["dark"]


def test_a_frame_whose_row_was_lost_is_inspected_again(harness, encoded):
    def raise_broken_pipe(frame):
        raise BrokenPipeError

    harness.write_file("a.png", encoded(30))
    harness.advance_clock(0.1)
    harness.now += 1
    with pytest.raises(BrokenPipeError):
        harness.watcher.poll(raise_broken_pipe)
    harness.restart()
    assert harness.advance_clock(1) == ["dark"]


def test_sigint_cannot_separate_a_row_from_its_record(harness, encoded):
    harness.write_file("a.png", encoded(30))
    harness.advance_clock(0.1)
    harness.now += 1
    with pytest.raises(KeyboardInterrupt):
        harness.watcher.poll(lambda *_: signal.raise_signal(signal.SIGINT))
    harness.restart()
    assert harness.advance_clock(5) == []


def test_a_second_watcher_is_refused(harness):
    harness.restart()
    with pytest.raises(EvolensError, match="being watched already"):
        harness.open_watcher()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_the_command_resumes_after_a_restart(grey_model, encoded, tmp_path):
    command = [sys.executable, "-m", "evolens", "inspect", grey_model, ".", "--watch", "--json"]
    command += ["--state", ".state", "--sort", "review"]
    for grey, label in [(30, "dark"), (210, "bright")]:
        (tmp_path / f"{grey}.png").write_bytes(encoded(grey))
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
            try:
                row = json.loads(process.stdout.readline())
                assert (row["path"], row["label"]) == (f"{grey}.png", label)
            finally:
                process.terminate()
            assert (process.stdout.read(), process.wait()) == (b"", 143)
        assert (tmp_path / "review" / label / f"{grey}.png").read_bytes() == encoded(grey)


def test_padding_after_the_end_marker_causes_no_delay(harness, encoded):
    harness.write_file("a.jpg", encoded(120, "JPEG") + bytes(500))
    assert harness.advance_clock(0.3) == ["good"]


def test_a_locked_file_is_inspected_once_it_opens(harness, encoded, monkeypatch):
    def raise_sharing_violation(path):
        raise PermissionError(errno.EACCES, "in use by another process")

    harness.write_file("a.png", encoded(120))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", raise_sharing_violation)
        assert harness.advance_clock(9) == []
        assert harness.advance_clock(9) == ["error"]
    assert harness.advance_clock(1) == ["good"]
