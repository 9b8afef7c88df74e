"""`evolens compare`."""

from collections.abc import Sequence

from evolens.reporting.comparison_report import format_comparison_json, print_comparison
from evolens.workflows.compare import run_comparison
from evolens.workflows.model_request import parse_model_requests


def main(args: Sequence[str]) -> None:
    old_request, new_request = parse_model_requests("compare", args, ("old", "new"))
    comparison = run_comparison(old_request, new_request)
    if new_request.json:
        print(format_comparison_json(comparison))
    else:
        print_comparison(comparison)
