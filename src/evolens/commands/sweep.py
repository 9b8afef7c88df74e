"""`evolens sweep`."""

import logging
import os
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evolens.commands.arguments import extract_configs
from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError, UsageError, require
from evolens.core.runs import PRESETS, read_config_text
from evolens.workflows.parsing import Parser

logger = logging.getLogger(__name__)

_SWEEP_FLAGS = ("--count", "--help", "-h")
_MAX_CONSECUTIVE_FAILURES = 5


def main(args: Sequence[str]) -> None:
    description = "Create a W&B sweep and run its trials. Other flags go to every trial."
    parser = Parser(prog="evolens sweep", description=description)
    parser.add_argument("sweep", type=str, help="tabs, search, or a sweep file of your own.")
    parser.add_argument("--count", type=int, default=30, help="Trials to run on this machine.")
    sweep_args, trial_flags = _split_arguments(args)
    parsed_args = parser.parse_args(sweep_args)
    require(parsed_args.count > 0, "count", "> 0", parsed_args.count)
    sweep_config = build_sweep_config(parsed_args.sweep, trial_flags)

    from evolens.training.wandb_logger import get_project_name, import_wandb

    wandb, project = import_wandb(), get_project_name()
    # The agent looks its command up in PATH, and `make` activates no virtual environment.
    directories = Path(sys.executable).parent, sysconfig.get_path("scripts"), os.environ["PATH"]
    os.environ["PATH"] = os.pathsep.join(map(str, directories))
    try:
        sweep_id = wandb.sweep(sweep_config, project=project)
        command = f"wandb agent --project {quote_argument(project)} {sweep_id}"
        logger.info(f"To run trials on another machine: {command}")
        _run_agent(wandb, sweep_id, project, parsed_args.count)
    except wandb.Error as error:
        raise EvolensError(
            f"W&B cannot run the sweep: {error}\nA sweep needs its server: run `wandb login`."
        ) from error


def _run_agent(wandb: Any, sweep_id: str, project: str, trial_count: int) -> None:
    """Run W&B's agent, and raise if it aborted or was interrupted.

    `wandb.agent` returns normally in both cases; only its log tells that it aborted.
    """
    abort_messages: list[str] = []
    received_signals: list[int] = []

    def record_abort(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "shutting down" in record.getMessage():
            abort_messages.append(record.getMessage())
        return True

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    agent_logger = logging.getLogger("wandb.wandb_agent")
    agent_logger.addFilter(record_abort)
    previous_handlers = {
        number: signal.signal(number, record_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        wandb.agent(
            sweep_id,
            project=project,
            count=trial_count,
            forward_signals=True,
            max_consecutive_failed_runs=min(trial_count, _MAX_CONSECUTIVE_FAILURES),
        )
    finally:
        agent_logger.removeFilter(record_abort)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received_signals:
        sys.exit(128 + received_signals[0])
    if abort_messages:
        raise EvolensError(
            f"the agent of sweep {sweep_id} aborted: {abort_messages[0]} Fix the error that its "
            "trials printed above, and run the command again"
        )


def _split_arguments(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return this command's own arguments, and the flags for the trials."""
    sweep_args, trial_flags, tokens = list(args[:1]), [], iter(args[1:])
    for token in tokens:
        if token.partition("=")[0] not in _SWEEP_FLAGS:
            trial_flags.append(token)
        else:
            sweep_args += [token, next(tokens, "")] if token == "--count" else [token]
    return sweep_args, trial_flags


def build_sweep_config(name: str, trial_flags: Sequence[str]) -> dict[str, Any]:
    """Return the W&B configuration of the sweep `name`, a preset or a path.

    Every trial gets `trial_flags`, which are validated here so that no trial fails on them.
    """
    file_name = f"{name}.yaml"
    candidates = Path(name), Path("configs/sweeps", file_name), PRESETS / "sweeps" / file_name
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        raise UsageError(f"there is no sweep {name!r}: name tabs, search or a sweep file")
    sweep_config: dict[str, Any] = yaml.safe_load(read_config_text(path)) or {}
    command = [str(token) for token in sweep_config.get("command", ())]
    if command[-1:] != ["${args}"] or command[3:4] not in (["fit"], ["search"]):
        raise UsageError(
            f"{path}: `command` must run fit or search and end in ${{args}}, got {command}; "
            f"copy a file from {PRESETS / 'sweeps'}"
        )
    flag_names = {flag.partition("=")[0] for flag in trial_flags}
    if "--out" in flag_names:
        raise UsageError("a sweep takes no --out: each trial gets its own directory under runs/")
    launcher, subcommand, flags = command[:3], command[3], [*command[4:-1], *trial_flags]
    _validate_trial_flags(subcommand, flags)
    if sys.platform == "win32" and launcher[0] == "python":
        # There a child process's `python` is the base interpreter, whatever PATH says.
        launcher = ["evolens"]
    sweep_config["command"] = [*launcher, subcommand, *flags, "${args}"]
    # A parameter that a flag sets is no longer swept.
    sweep_config["parameters"] = {
        key: distribution
        for key, distribution in sweep_config.get("parameters", {}).items()
        if f"--{key}" not in flag_names
    }
    return sweep_config


def _validate_trial_flags(subcommand: str, flags: Sequence[str]) -> None:
    if subcommand == "fit":
        from evolens.workflows.fit_cli import FitCLI

        FitCLI("fit", *extract_configs(flags)).create_config()
    else:
        from evolens.workflows.search_cli import parse_search_config

        parse_search_config(*extract_configs(flags))
