"""`evolens fit`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evolens.commands.arguments import extract_configs
from evolens.core.console import quote_argument, stdout_console
from evolens.core.errors import UsageError
from evolens.core.importing import pause_garbage_collection
from evolens.workflows.model_request import format_export_refusal

if TYPE_CHECKING:
    from evolens.workflows.lifecycle import RunResult


def main(args: Sequence[str]) -> None:
    if not args:
        raise UsageError(
            "name a preset or a file of settings, as in: evolens fit --config tabs.yaml"
        )
    configs, flags = extract_configs(args)

    with pause_garbage_collection():
        from evolens.workflows.fit import run_fit
        from evolens.workflows.fit_cli import FitCLI

    if run_fit(FitCLI("fit", configs, flags).create_config(), _print_result) is None:
        stdout_console.print("--trainer.fast_dev_run passed. No run was written.")


def _print_result(result: RunResult) -> None:
    run, validation = result
    if validation and validation.failure:
        message = format_export_refusal(run, validation.failure)
    else:
        path = quote_argument((run.directory if validation else run.best).as_posix())
        arguments = path if validation else f"--ckpt_path {path}"
        message = f"Trained {run.best}. Next: evolens test {arguments}"
    stdout_console.print(message, soft_wrap=True)
