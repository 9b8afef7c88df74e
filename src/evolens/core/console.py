"""Console output: results on stdout, messages on stderr. Text is never parsed as markup."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

stdout_console: Console
stderr_console: Console


@cache
def _get_console(stderr: bool, /) -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def __getattr__(name: str) -> Console:
    """Create the two consoles on first use, so that a one-image `inspect` does not import rich."""
    if name not in ("stdout_console", "stderr_console"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _get_console(name == "stderr_console")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _get_console(True).print(record.getMessage(), soft_wrap=True)


def configure_logging() -> None:
    """Send the `evolens` logger's messages, from level INFO, to stderr only."""
    logger = logging.getLogger("evolens")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)


def quote_argument(argument: str) -> str:
    """Quote `argument` for a command that is printed for the user's shell."""
    if sys.platform != "win32":
        return shlex.quote(argument)
    # cmd.exe passes single quotes on. Double quotes work in PowerShell too, and no path has any.
    return argument if re.fullmatch(r"[\w+:./\\-]+", argument) else f'"{argument}"'


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Yield `items` under a progress bar, if stderr is a terminal."""
    stdout_console, stderr_console = _get_console(False), _get_console(True)
    if not stderr_console.is_terminal:
        yield from items
        return
    from rich.progress import Progress

    with Progress(
        console=stderr_console, transient=True, redirect_stdout=stdout_console.is_terminal
    ) as progress:
        yield from progress.track(items, total=total, description=description)
