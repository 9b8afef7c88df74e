"""The two command lines of validate, test and predict."""

from collections.abc import Sequence
from pathlib import Path

from evolens.commands.arguments import extract_configs
from evolens.core.card import CARD_KEY
from evolens.core.errors import UsageError
from evolens.core.runs import Run
from evolens.data.stored import StoredData
from evolens.workflows.model_request import ModelRequest, parse_model_request


def parse_model_arguments(command: str, args: Sequence[str]) -> ModelRequest | None:
    """Parse `COMMAND RUN ...`, or Lightning's form with --config and --ckpt_path.

    Returns None after running a user's own LightningModule with Lightning's Trainer.
    """
    configs, flags = extract_configs(args)
    if configs or any(flag.startswith("--ckpt_path") for flag in flags):
        return _parse_lightning_args(command, configs, flags)
    return parse_model_request(command, args)


def _parse_lightning_args(
    command: str, configs: Sequence[Path], flags: Sequence[str]
) -> ModelRequest | None:
    from evolens.workflows.fit_cli import FitCLI

    cli = FitCLI(command, configs, flags)
    parsed_args = cli.given
    if cli.start_path is None:
        raise UsageError(f"name the model, as in `evolens {command} RUN`, or add --ckpt_path")
    if CARD_KEY not in cli.checkpoint:
        results = cli.run_stock_trainer()
        if command == "predict":
            print(*results, sep="\n")
        return None
    flag_names = {flag.partition("=")[0] for flag in flags}
    root = parsed_args.get("data.init_args.root")
    return ModelRequest(
        cli.start_path,
        root=None if root and StoredData(Run(cli.start_path.parent)).is_rooted_at(root) else root,
        group_by=parsed_args.get("data.init_args.group_by"),
        grouping=parsed_args.get("data.init_args.grouping"),
        columns=parsed_args.get("data.init_args.columns"),
        # In a config, `out` names the run directory of a training.
        out=parsed_args.out if "--out" in flag_names else None,
        max_escape=parsed_args.max_escape if "--max_escape" in flag_names else None,
        max_overkill=parsed_args.get("max_overkill") if "--max_overkill" in flag_names else None,
        accelerator=parsed_args.trainer.accelerator,
    )
