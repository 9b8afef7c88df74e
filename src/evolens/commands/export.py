"""`evolens export`."""

from collections.abc import Sequence
from functools import partial

from evolens.core.console import quote_argument, stdout_console
from evolens.core.importing import pause_garbage_collection
from evolens.workflows.model_request import parse_model_request


def main(args: Sequence[str]) -> None:
    request = parse_model_request("export", args)

    with pause_garbage_collection():
        from evolens.workflows.export import run_export

    print_line = partial(stdout_console.print, soft_wrap=True)
    path = run_export(request, print_line)
    print_line(f"Wrote {path}. Next: evolens inspect {quote_argument(path.as_posix())} DIRECTORY")
