"""`evolens test`."""

from collections.abc import Sequence

from evolens.commands.model_arguments import parse_model_arguments
from evolens.reporting.terminal import print_metrics
from evolens.workflows.evaluate import run_test


def main(args: Sequence[str]) -> None:
    if request := parse_model_arguments("test", args):
        print_metrics(run_test(request))
