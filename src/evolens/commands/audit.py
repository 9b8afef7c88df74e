"""`evolens audit`: the split that `fit` will use, and the findings on a data set."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import SUPPRESS
from rich.table import Table
from rich.text import Text

from evolens.commands.arguments import extract_configs
from evolens.core.allocator import configure_allocator
from evolens.core.console import stdout_console
from evolens.core.errors import UsageError
from evolens.core.runs import PRESETS, read_config_text
from evolens.data.findings import Finding
from evolens.data.manifest import SPLITS
from evolens.data.pipeline import audit_images, count_images
from evolens.data.scanning import open_images
from evolens.data.settings import DataSettings
from evolens.data.sources import describe_origin, resolve_root
from evolens.workflows.parsing import Parser, expand_boolean_flags

# The parameters of `ImageData`, whose module imports torch. They do not affect the split.
TRAINING_KEYS = ("batch_size", "augment", "strength", "balance", "epoch_fraction", "transform")
_DATA_KEYS = tuple(field.name for field in fields(DataSettings))
_TASK_DESCRIPTIONS = {
    "anomaly": "Training has good parts only: `fit --config auto.yaml` trains an anomaly model, "
    "and every other class is tested as anomaly.",
    "multilabel": "Some images have several faults, and count in each of their classes.",
}


def audit_dataset(settings: DataSettings) -> dict[str, Any]:
    """Return the report that `--json` prints, with `Finding` objects under "findings"."""
    # Only cropping can fail for a frame whose thumbnail was decoded.
    needs_frames = settings.roi is not None
    with open_images(resolve_root(settings), settings, (), lambda _: needs_frames) as images:
        result = audit_images(images, settings)
    rows, findings = result.manifest.rows, list(result.findings)
    group_count = len({row.group for row in rows})
    if len(result.classes) < 2 and result.task != "anomaly":
        # There is no split to show, so show the images as they are given.
        groups = {row.path: row.group for row in rows}
        rows = [row._replace(split=row.split or "train") for row in images.manifest.rows]
        group_count = len({groups.get(row.path, f"/{row.path}") for row in rows})
    elif not any(row.split == "val" for row in rows) and settings.val_fraction == 0:
        message, advice = "Training needs validation images", "Raise --data.val_fraction"
        findings.append(Finding("no_validation", message, advice, fatal=True))
    counts = count_images(rows)
    class_sizes = [split_counts["train"] for split_counts in counts.values()]
    return {
        "origin": describe_origin(settings),
        "usable": not any(finding.fatal for finding in findings),
        "images": len(rows),
        "groups": group_count,
        "normal": result.normal,
        "task": result.task,
        "counts": counts,
        "imbalance": max(class_sizes) / min(class_sizes) if min(class_sizes, default=0) else None,
        "findings": findings,
    }


def print_counts(counts: Mapping[str, Mapping[str, int]]) -> None:
    """Print a table of image counts by class and split."""
    table = Table(box=None, show_footer=True)
    table.add_column("class", "all", overflow="fold")
    for split in SPLITS:
        table.add_column(split, str(sum(row[split] for row in counts.values())), justify="right")
    for name, row in counts.items():
        table.add_row(Text(name), *(str(row[split]) for split in SPLITS))
    stdout_console.print(table)


def _print_report(report: Mapping[str, Any]) -> None:
    usage = " to use" if report["usable"] else ""
    print(
        f"Audit of {report['origin']}: {report['images']} images{usage}, "
        f"in {report['groups']} groups"
    )
    print_counts(report["counts"])
    if report["normal"] is not None:
        print(f"The normal class is {report['normal']}.")
    if report["usable"] and report["task"] in _TASK_DESCRIPTIONS:
        print(_TASK_DESCRIPTIONS[report["task"]])
    for finding in report["findings"]:
        print(f"\n{'Stops training: ' * finding.fatal}{finding.format_text()}")
    if not report["findings"]:
        print("Nothing is wrong.")


def _read_data_section(path: Path) -> dict[str, Any]:
    """Return the `data` settings of a config file, in any of the forms that `fit` accepts."""
    try:
        config = yaml.safe_load(read_config_text(path)) or {}
        section = dict(config.get("data") or {})
        section |= {key[5:]: value for key, value in config.items() if key.startswith("data.")}
        section |= section.pop("init_args", None) or {}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a YAML mapping of settings: {error}") from None
    section = {key.removeprefix("init_args."): value for key, value in section.items()}
    if section.pop("class_path", "ImageData").rpartition(".")[2] != "ImageData":
        # A data module of the user's may have further parameters.
        section = {key: value for key, value in section.items() if key in _DATA_KEYS}
    return section


def _parse_settings(args: Sequence[str]) -> tuple[DataSettings, bool]:
    """Return the settings from the config files and the flags, and the value of `--json`."""
    parser = Parser(
        prog="evolens audit",
        description="Report what is wrong with a data set, and how training would split it.",
    )
    parser.add_argument("root", type=str, nargs="?", help="The same as --data.root.")
    parser.add_argument("--config", help="A preset or a config file, as for fit.")
    parser.add_argument("--json", type=bool, default=False, help="Print one JSON object.")
    parser.add_class_arguments(DataSettings, "data")
    for key in TRAINING_KEYS:
        parser.add_argument(f"--data.{key}", type=Any, help=SUPPRESS)

    config_paths, flags = extract_configs(args)
    if config_paths and config_paths[0].stem.startswith("search"):
        config_paths.insert(0, PRESETS / "search.yaml")  # the base of every search config
    section: dict[str, Any] = {}
    for path in config_paths:
        section |= _read_data_section(path)
    flags = [
        f"--data.{flag[2:]}"
        if flag[:2] == "--" and flag[2:].partition("=")[0] in _DATA_KEYS
        else flag
        for flag in expand_boolean_flags(parser, flags)
    ]
    parsed_args = parser.parse_args(flags, parser.parse_object({"data": section}))
    values = {key: parsed_args.data[key] for key in _DATA_KEYS}
    if parsed_args.root is not None:
        values["root"] = parsed_args.root
    if values["root"] is None and not config_paths and not any("builtin" in flag for flag in flags):
        parser.error("give a data set, as in `evolens audit DIR`, or a --config that names one")
    return DataSettings(**values), parsed_args.json


def main(args: Sequence[str]) -> int:
    """Run the command, and return 1 if the data set would stop a training."""
    configure_allocator()
    settings, prints_json = _parse_settings(args)
    report = audit_dataset(settings)
    if prints_json:
        print(json.dumps(report, ensure_ascii=False, default=asdict))
    else:
        _print_report(report)
    return 0 if report["usable"] else 1
