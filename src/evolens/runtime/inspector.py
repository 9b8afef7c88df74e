"""The runtime's public API: classifies images within a limit on threads."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from evolens.core.card import Card
from evolens.core.decision import Predictions
from evolens.core.decoding import ImageDecoder, Pixels, Source
from evolens.core.errors import ImageError, UsageError
from evolens.runtime.examination import Examination
from evolens.runtime.model_file import ModelFile, compute_model_digest
from evolens.runtime.regions import FrameGeometry
from evolens.runtime.reloading import ModelPoller, poll_in_background
from evolens.runtime.verdicts import Failure, Verdict, create_verdicts

logger = logging.getLogger(__name__)

_BATCH_PIXELS = 100_000  # batching speeds up small frames; large batches exceed the CPU cache


class Inspector:
    """Classifies images with an exported model. Thread-safe.

    However many threads call it, at most `threads` compute at once; the default is one per core.
    Concurrent frames get one thread each, which maximizes throughput. With `low_latency`, a frame
    gets all threads when they are idle, at the cost of a second copy of the weights.
    """

    def __init__(
        self, path: str | os.PathLike[str], threads: int | None = None, low_latency: bool = True
    ) -> None:
        if threads is not None and threads < 1:
            raise UsageError(f"threads must be >= 1, got {threads}")
        self.threads = min(threads or count_usable_cores(), os.cpu_count() or 1)
        self._max_run_threads = self.threads if low_latency else 1
        self._core_semaphore = threading.Semaphore(self.threads)
        self._reload_lock = threading.Lock()
        # A reload replaces this attribute, so each frame must read it only once.
        self.model_file = ModelFile(Path(path), self._max_run_threads)
        self.reload_counts = {"ok": 0, "error": 0}

    @property
    def card(self) -> Card:
        """The current model's classes, preprocessing and decision rule."""
        return self.model_file.card

    @property
    def model(self) -> str:
        """The start of the current model file's SHA-256, as in each verdict."""
        return self.model_file.digest

    @overload
    def inspect(self, images: Source) -> Verdict: ...  # type: ignore[overload-overlap]
    @overload
    def inspect(self, images: Iterable[Source]) -> list[Verdict]: ...
    def inspect(self, images: Source | Iterable[Source]) -> Verdict | list[Verdict]:
        """Classify a path, a file's bytes, an array, or many of them. Raises `ImageError`."""
        if isinstance(images, np.ndarray):
            is_single = images.ndim != 4
        else:
            is_single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike)
        if is_single or not isinstance(images, Iterable):
            return self.examine(images).verdict  # type: ignore[arg-type]
        verdicts: list[Verdict] = []
        with closing(self.stream(images)) as rows:  # type: ignore[arg-type]
            for row in rows:
                if isinstance(row, Failure):
                    raise ImageError(f"{row.path or f'image {len(verdicts)}'}: {row.error}")
                verdicts.append(row)
        return verdicts

    __call__ = inspect

    def stream(self, images: Iterable[Source]) -> Generator[Verdict | Failure]:
        """Classify `images` in order, in constant memory. An invalid one yields a `Failure`."""

        def classify(image: Source) -> Verdict | Failure:
            try:
                return self.examine(image).verdict
            except ImageError as error:
                return Failure(_get_path(image), str(error))

        return self.map(classify, images)

    def examine(
        self,
        image: Source | ImageDecoder,
        path: str | None = None,
        model_file: ModelFile | None = None,
    ) -> Examination:
        """Classify one image with `model_file`, by default the current one.

        `path` is reported in the verdict.
        """
        if isinstance(image, bytearray | memoryview):
            image = bytes(image)
        if not isinstance(image, str | bytes | os.PathLike | np.ndarray | ImageDecoder):
            raise ImageError(f"expected a path, bytes or an array, got {type(image).__name__}")
        path = path or _get_path(image)
        with self._core_semaphore:
            model_file = model_file or self.model_file
            card = model_file.card
            decoder = image if isinstance(image, ImageDecoder) else ImageDecoder(image)
            frame = card.read_frame(decoder)
            geometry = FrameGeometry.from_source_size(
                card.preprocessing, decoder.width, decoder.height
            )
            del decoder  # frees the full-size samples before the network allocates
            predictions = self._run_network(model_file, frame[None])
            [verdict] = create_verdicts(
                card, predictions, [path] if path else None, model_file.digest, [geometry]
            )
        return Examination(verdict, card, frame, predictions, geometry)

    def predict_frames(self, pixels: Pixels) -> Predictions:
        """Run the network on preprocessed frames, shape `(count, height, width, channels)`."""
        model_file = self.model_file

        def predict(batch: NDArray[Any]) -> Predictions:
            with self._core_semaphore:
                return model_file.run(batch, 1)

        batch_size = max(1, _BATCH_PIXELS // (pixels.shape[1] * pixels.shape[2]))
        batches = (
            pixels[start : start + batch_size] for start in range(0, len(pixels), batch_size)
        )
        return Predictions.join(list(self.map(predict, batches)))

    def warm_up(self) -> None:
        """Create and run each session once, so that the first frame has the usual latency."""
        self.model_file.warm_up({1, self._max_run_threads})

    def reload(self, path: str | os.PathLike[str] | None = None) -> bool:
        """Switch to the model at `path`, by default the current path. Returns whether it differs.

        Frames keep using the old model until the new one has loaded and classified a test frame.
        If that fails, this raises `EvolensError` and the old model stays active.
        """
        with self._reload_lock:
            previous = self.model_file
            path = previous.path if path is None else Path(path).absolute()
            try:
                if path.is_file() and compute_model_digest(path) == previous.digest:
                    previous.path = path
                    return False
                model_file = ModelFile(path, self._max_run_threads)
                model_file.warm_up({1, self._max_run_threads})
            except Exception:
                self.reload_counts["error"] += 1
                raise
            self.model_file = model_file
            self.reload_counts["ok"] += 1
        logger.info("Reloaded %s: model %s replaces %s.", path, model_file.digest, previous.digest)
        return True

    def auto_reload(self) -> AbstractContextManager[None]:
        """Within this context, `reload` whenever the model file changes, and log any error."""
        return poll_in_background(ModelPoller(lambda: self.model_file.path, self.reload))

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
        """Like `Executor.map` on this inspector's threads, with a bounded read-ahead."""
        with ThreadPoolExecutor(self.threads) as pool:  # closing the results cancels the rest
            yield from pool.map(function, items, buffersize=2 * self.threads)

    def _run_network(self, model_file: ModelFile, frames: Pixels) -> Predictions:
        """Run on the caller's core, or on all of them if the others are idle."""
        with ExitStack() as acquired_cores:
            for _ in range(self._max_run_threads - 1):
                if not self._core_semaphore.acquire(blocking=False):
                    break
                acquired_cores.callback(self._core_semaphore.release)
            else:
                return model_file.run(frames, self._max_run_threads)
        return model_file.run(frames, 1)


def count_usable_cores() -> int:
    """Return the number of logical cores that this process may run on."""
    return os.process_cpu_count() or 1


def _get_path(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None
