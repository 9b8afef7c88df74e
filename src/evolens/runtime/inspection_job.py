"""One run of `inspect`: from files and directories to output rows, sorted copies and overlays."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

import platformdirs

from evolens.core.console import track_progress
from evolens.core.errors import EvolensError
from evolens.core.file_discovery import find_images
from evolens.runtime.drift_monitor import DriftMonitor
from evolens.runtime.inspected_frame import InspectedFrame, inspect_frame
from evolens.runtime.inspector import Inspector
from evolens.runtime.printing import Style, create_printer, get_outcome
from evolens.runtime.sorting import copy_rejected_frame, save_overlay
from evolens.runtime.verdicts import Failure, Verdict

logger = logging.getLogger(__name__)


class InspectionJob:
    """Classifies, prints and sorts frames, and counts the outcomes.

    `may_reload` adds the model to a table, as the other styles always do.
    """

    def __init__(
        self,
        inspector: Inspector,
        style: Style,
        sort_directory: Path | None = None,
        heatmap_directory: Path | None = None,
        may_reload: bool = False,
    ) -> None:
        if heatmap_directory and not inspector.model_file.has_maps:
            raise EvolensError(
                f"cannot write heat maps: {inspector.model_file.path} has no class activation "
                "maps. Use a model from `evolens fit`, or omit --heatmaps"
            )
        self._inspector, self._with_overlays = inspector, heatmap_directory is not None
        self._sort_directory, self._heatmap_directory = sort_directory, heatmap_directory
        self._output_directories = [path for path in (sort_directory, heatmap_directory) if path]
        self.outcome_counts: Counter[str] = Counter()
        for directory in self._output_directories:
            directory.mkdir(parents=True, exist_ok=True)
        self._print_row = create_printer(inspector.card, style, may_reload)

    def run(self, paths: Sequence[Path], quiet: bool = False) -> None:
        """Classify the images at `paths` in order. `quiet` omits the progress bar and summary."""
        start_time = time.perf_counter()
        with closing(self._inspector.map(self._classify, self._expand_paths(paths))) as stream:
            results: Iterator[InspectedFrame] = stream
            if not quiet and sys.stderr.isatty():
                image_count = sum(1 for _ in self._expand_paths(paths))
                results = track_progress(stream, "Inspecting", image_count)
            for frame in results:
                self._report(frame)
        if not quiet:
            counts = sorted(self.outcome_counts.items())
            summary = ", ".join(f"{count} {outcome}" for outcome, count in counts)
            print(f"{summary}, in {time.perf_counter() - start_time:.1f} s", file=sys.stderr)

    def watch(
        self, directories: Sequence[Path], state_directory: Path | None, settle_seconds: float
    ) -> NoReturn:
        """Classify each new frame in `directories` once, until a signal ends the process.

        `state_directory` defaults to the user's state directory.
        """
        # Imported late: its dependencies would slow the startup for a single frame.
        from evolens.runtime.watcher import POLL_SECONDS, Watcher

        state_directory = state_directory or platformdirs.user_state_path("evolens") / "watch"
        resolved = {directory.resolve(): directory for directory in directories}
        roots = [root for path, root in resolved.items() if set(path.parents).isdisjoint(resolved)]
        drift_monitor = DriftMonitor(self._inspector)

        def report(frame: InspectedFrame) -> None:
            self._report(frame)
            if frame.examination:
                drift_monitor.observe(frame.examination)

        options = state_directory, settle_seconds, self._output_directories, self._with_overlays
        with ExitStack() as stack:
            watchers = [
                stack.enter_context(closing(Watcher(self._inspector, root, *options)))
                for root in roots
            ]
            self._inspector.warm_up()
            names = ", ".join(map(str, roots))
            logger.info("Watching %s; the state is in %s. Ctrl-C stops.", names, state_directory)
            while True:
                for watcher in watchers:
                    watcher.poll(report)
                time.sleep(POLL_SECONDS)

    def _expand_paths(self, paths: Sequence[Path]) -> Iterator[Path | Failure]:
        for path in paths:
            if not path.is_dir():
                yield path
                continue
            errors: list[OSError] = []
            is_empty = True
            for image_path in self._list_images(path, errors):
                is_empty = False
                yield image_path
            yield from (Failure(str(error.filename), str(error.strerror)) for error in errors)
            if is_empty and not errors:
                yield Failure(str(path), "no PNG, JPEG or other image file in this directory")

    def _list_images(self, directory: Path, errors: list[OSError]) -> Iterator[Path]:
        """List the images in `directory` apart from this job's output, appending to `errors`."""
        root = directory.resolve()
        excluded = [
            directory / output.relative_to(root)
            for output in map(Path.resolve, self._output_directories)
            if output.is_relative_to(root)
        ]
        paths = find_images(directory, on_error=errors.append)
        return (path for path in paths if not any(map(path.is_relative_to, excluded)))

    def _classify(self, path: Path | Failure) -> InspectedFrame:
        if isinstance(path, Failure):
            return InspectedFrame(path)
        try:
            # Read once, so that a sorted copy holds the classified bytes.
            source = path.read_bytes() if self._sort_directory else path
        except OSError as error:
            return InspectedFrame(Failure(str(path), str(error.strerror)))
        return inspect_frame(self._inspector, source, str(path), self._with_overlays)

    def _report(self, frame: InspectedFrame) -> None:
        if isinstance(frame.row, Verdict):
            if self._sort_directory:
                copy_rejected_frame(self._sort_directory, frame.row, frame.data)
            if self._heatmap_directory and frame.overlay:
                save_overlay(self._heatmap_directory, frame.row, frame.overlay)
        self._print_row(frame.row)
        self.outcome_counts[get_outcome(frame.row)] += 1
