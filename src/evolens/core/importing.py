"""Faster loading and unloading of large libraries."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector within the block. It takes a fifth of the import of Lightning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_libraries_at_exit() -> None:
    """Exclude live objects from the interpreter's last collections, which take seconds with torch.

    Register it with `atexit` before any library, so that it runs last.
    """
    if "torch" not in sys.modules:
        return
    gc.collect()  # runs the finalizers of the job's own objects
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton would report frozen objects as leaks
