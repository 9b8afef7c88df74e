"""Code that depends on the operating system. Windows and glibc 2.34 are simulated."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from evolens.core import allocator, console, environment, files
from evolens.core.errors import FileLockedError, UsageError, require

WINDOWS = SimpleNamespace(platform="win32")
OPENMP_VARIABLES = ("OMP_WAIT_POLICY", "KMP_LIBRARY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
requires_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@pytest.fixture
def lock_counts(monkeypatch):
    """Maps a file name to the number of `replace` calls that fail as for an open file."""
    counts, replace = {}, Path.replace

    def replace_unless_locked(source, target):
        if counts.get(target.name, 0) > 0:
            counts[target.name] -= 1
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: None))
    return counts


def test_a_briefly_locked_file_is_replaced(tmp_path, lock_counts):
    lock_counts["last.ckpt"] = 3
    files.write_text(tmp_path / "last.ckpt", "new")
    assert (tmp_path / "last.ckpt").read_text() == "new"


def test_a_locked_file_raises_and_keeps_its_content(tmp_path, lock_counts):
    files.write_text(path := tmp_path / "review.csv", "old")
    lock_counts[path.name] = 1000
    with pytest.raises(FileLockedError, match=r"review\.csv.*close it"):
        files.write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_locked_progress_file_loses_no_update(tmp_path, lock_counts):
    files.write_progress_file(path := tmp_path / "history.csv", "1")
    lock_counts[path.name] = 1000
    files.write_progress_file(path, "12")
    assert (tmp_path / "history.pending.csv").read_text() == "12"
    lock_counts.clear()
    files.write_progress_file(path, "123")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "123"


@pytest.mark.skipif(sys.platform == "win32", reason="compares with the POSIX st_ctime")
def test_the_change_time_on_windows_is_not_the_creation_time(tmp_path, monkeypatch):
    (path := tmp_path / "frame.bmp").write_bytes(b"BM")
    windows_status = SimpleNamespace(st_ctime_ns=1)
    monkeypatch.setattr(files, "sys", WINDOWS)
    assert files.get_change_time_ns(path, windows_status) == path.stat().st_ctime_ns


@pytest.mark.parametrize(
    ("argument", "posix", "windows"),
    [
        ("runs/tabs-2", "runs/tabs-2", "runs/tabs-2"),
        ("C:/my runs/a", "'C:/my runs/a'", '"C:/my runs/a"'),
        ("R&D", "'R&D'", '"R&D"'),
    ],
)
def test_arguments_are_quoted_for_the_platforms_shell(monkeypatch, argument, posix, windows):
    for platform_name, expected in (("linux", posix), ("win32", windows)):
        monkeypatch.setattr(console, "sys", SimpleNamespace(platform=platform_name))
        assert console.quote_argument(argument) == expected


def test_require_reports_the_actual_value():
    with pytest.raises(UsageError, match=r"^--count must be > 0, got 0$"):
        require(False, "count", "> 0", 0)


def test_old_glibc_gets_mmap_disabled_in_place_of_the_threshold(monkeypatch):
    accepted_options = {}

    def mallopt(option, value):
        if option == allocator._M_MMAP_THRESHOLD and value > 32 * 2**20:
            return 0
        accepted_options[option] = value
        return 1

    monkeypatch.setattr(allocator, "_load_glibc", lambda: SimpleNamespace(mallopt=mallopt))
    allocator.configure_allocator()
    assert accepted_options == {allocator._M_MMAP_MAX: 0, allocator._M_TRIM_THRESHOLD: 2**31 - 1}


@requires_glibc
def test_freed_memory_is_retained_only_within_the_block():
    script = """
import json, psutil
from evolens.core.allocator import retain_freed_memory

def allocate_and_get_rss_mb():
    b"x" * int(2e8)
    return psutil.Process().memory_info().rss / 1e6

with retain_freed_memory():
    inside = allocate_and_get_rss_mb()
print(json.dumps([inside, psutil.Process().memory_info().rss / 1e6, allocate_and_get_rss_mb()]))
"""
    inside, after, later = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert inside > 200 and after < 100 and later < 100


@pytest.mark.parametrize(
    ("user_variables", "expected_spin_count"),
    [
        ({}, environment.GOMP_SPIN_COUNT),
        ({"GOMP_SPINCOUNT": "77"}, "77"),
        ({"OMP_WAIT_POLICY": "passive"}, None),
    ],
)
def test_the_users_openmp_variables_win(monkeypatch, user_variables, expected_spin_count):
    variables = dict(user_variables)
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(environment, "sys", SimpleNamespace(platform="linux"))
    environment.set_environment_defaults()
    assert variables.get("GOMP_SPINCOUNT") == expected_spin_count
    assert ("KMP_BLOCKTIME" in variables) == (expected_spin_count is not None)


@requires_glibc
def test_torchs_openmp_runtime_uses_the_bounded_spin_count():
    variables = {key: value for key, value in os.environ.items() if key not in OPENMP_VARIABLES}
    output = subprocess.check_output(
        [sys.executable, "-c", "import evolens, torch"],
        env=variables | {"OMP_DISPLAY_ENV": "verbose"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{environment.GOMP_SPIN_COUNT}'" in output
