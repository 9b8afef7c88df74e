"""glibc malloc settings for a process that repeatedly allocates large arrays."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
_INT_MAX = 2**31 - 1
_DEFAULT_THRESHOLD, _DEFAULT_MMAP_MAX = 128 * 1024, 65536


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Keep freed memory in the heap. No effect without glibc.

    By default glibc unmaps each large array when it is freed, and page-faults it in again one
    training step later.
    """
    if not (glibc := _load_glibc()):
        return
    # glibc <= 2.34 rejects an mmap threshold over 32 MB. The trim threshold alone is slower than
    # the defaults, because setting it fixes the mmap threshold at 128 kB.
    if glibc.mallopt(_M_MMAP_THRESHOLD, _INT_MAX) or glibc.mallopt(_M_MMAP_MAX, 0):
        glibc.mallopt(_M_TRIM_THRESHOLD, _INT_MAX)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Apply `configure_allocator` within the block, then return freed memory to the system.

    For a host process that depends on trimming: Dask pauses or restarts a worker by its RSS.
    """
    configure_allocator()
    try:
        yield
    finally:
        if glibc := _load_glibc():
            trim_threshold = int(os.environ.get("MALLOC_TRIM_THRESHOLD_", _DEFAULT_THRESHOLD))
            glibc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
            glibc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_THRESHOLD)
            glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
            glibc.malloc_trim(0)
