"""Command lines: flags from a function's signature, and the config files among the arguments."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evolens.core.runs import find_config
from evolens.workflows.parsing import Parser, expand_boolean_flags


def parse_function_args(
    command: str, function: Callable[..., object], args: Sequence[str]
) -> dict[str, Any]:
    """Parse the arguments of `function` from `args`; its required parameters are positional."""
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = Parser(prog=f"evolens {command}", description=summary)
    parser.add_function_arguments(function, as_positional=True, as_group=False)
    return dict(parser.instantiate(parser.parse_args(expand_boolean_flags(parser, args))))


def extract_configs(args: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Split a command line into its `--config` files and the rest.

    Callers put the files first, so that a flag overrides them wherever it stands.
    """
    configs: list[Path] = []
    other_args: list[str] = []
    arg_iterator = iter(args)
    for arg in arg_iterator:
        flag, equals, value = arg.partition("=")
        if flag in ("--config", "-c"):
            configs.append(find_config(value if equals else next(arg_iterator, "")))
        else:
            other_args.append(arg)
    return configs, other_args
