"""`evolens inspect`. Some lines start it once per frame, so its imports are few and deferred.

It uses argparse for the same reason: jsonargparse takes 0.1 s to import.
"""

import argparse
import glob
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn

from evolens.core.errors import UsageError, require


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n`{self.prog} --help` lists the settings.")


def _create_parser() -> _Parser:
    parser = _Parser("evolens inspect", description="Classify images with a model file.")
    add_argument = parser.add_argument
    add_path = partial(add_argument, type=_parse_path)
    add_path("model", help="a file from `evolens export`")
    add_path("paths", nargs="+", help="images, and directories to search recursively")
    styles = parser.add_mutually_exclusive_group()
    styles.add_argument("--json", action="store_true", help="print JSON Lines, not a table")
    styles.add_argument("--csv", action="store_true", help="print CSV, not a table")
    add_argument("--threads", type=int, metavar="N", help="use at most N cores (default: all)")
    add_path("--sort", metavar="DIR", help="copy frames that do not pass into class directories")
    add_path("--heatmaps", metavar="DIR", help="write a heat map for each frame")
    add_argument("--watch", action="store_true", help="classify each new frame in the directories")
    add_argument(
        "--reload", action="store_true", help="with --watch, switch to a replaced model file"
    )
    add_path("--state", metavar="DIR", help="where --watch records processed files")
    add_argument(
        "--settle",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="seconds that --watch waits for a file that may be incomplete (default: 5)",
    )
    return parser


def _parse_path(text: str) -> Path:
    if not text:  # an unset variable in a script, which Path would read as "."
        raise argparse.ArgumentTypeError("the path is empty")
    # Path.expanduser raises on a file named "~frame.png".
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _expand_wildcards(path: Path) -> list[Path]:
    """Expand a glob pattern, which Windows shells leave to the program."""
    matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
    return [Path(match) for match in matches] or [path]


def _validate_options(options: argparse.Namespace, paths: Sequence[Path]) -> None:
    require(options.settle >= 0, "settle", ">= 0 seconds", options.settle)
    if options.reload and not options.watch:
        raise UsageError("--reload requires --watch")
    sort, heatmaps = (path and path.resolve() for path in (options.sort, options.heatmaps))
    if sort and heatmaps and heatmaps.is_relative_to(sort):
        raise UsageError(
            f"--heatmaps must be outside --sort, whose files become training images, "
            f"got {options.heatmaps}"
        )
    for path in paths:
        if options.watch and not path.is_dir():
            raise UsageError(f"--watch requires directories, got {path}")
        for flag, directory in (("--sort", sort), ("--heatmaps", heatmaps)):
            if directory and directory == path.resolve():
                raise UsageError(f"{flag} must name a directory other than the input {path}")


def main(args: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    options = _create_parser().parse_intermixed_args(args)
    paths = [path for pattern in options.paths for path in _expand_wildcards(pattern)]
    _validate_options(options, paths)

    # NumPy's thread pool would exceed --threads, and has no large operation to run here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from evolens.runtime.inspection_job import InspectionJob
    from evolens.runtime.inspector import Inspector
    from evolens.runtime.printing import Style

    is_single_file = len(paths) == 1 and not paths[0].is_dir()
    inspector = Inspector(
        options.model, options.threads, low_latency=is_single_file or options.watch
    )
    style: Style = "json" if options.json else "csv" if options.csv else "table"
    job = InspectionJob(inspector, style, options.sort, options.heatmaps, options.reload)
    if options.watch:
        with inspector.auto_reload() if options.reload else nullcontext():
            job.watch(paths, options.state, options.settle)
    job.run(paths, quiet=is_single_file)
    return int(job.outcome_counts["error"] > 0)
