"""A thread pool for image work. NumPy, Pillow and the codecs release the interpreter lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from evolens.core.console import track_progress

WORKERS = min(16, os.process_cpu_count() or 1)


def run_in_threads[T](
    function: Callable[[T], object], items: Sequence[T], description: str
) -> None:
    """Call `function` on each item, with a progress bar. An error or Ctrl-C cancels the rest."""
    pool = ThreadPoolExecutor(WORKERS)
    try:
        for _ in track_progress(pool.map(function, items), description, len(items)):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
