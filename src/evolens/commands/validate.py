"""`evolens validate`."""

from collections.abc import Sequence

from evolens.commands.model_arguments import parse_model_arguments
from evolens.reporting.terminal import print_metrics
from evolens.workflows.evaluate import run_validation


def main(args: Sequence[str]) -> None:
    if request := parse_model_arguments("validate", args):
        print_metrics(run_validation(request))
