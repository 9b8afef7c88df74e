"""`evolens prepare`: rename, split and oversample in one step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from evolens.commands.arguments import parse_function_args
from evolens.commands.audit import print_counts
from evolens.core.allocator import configure_allocator
from evolens.core.console import quote_argument
from evolens.core.errors import require
from evolens.data.pipeline import count_images
from evolens.data.preparation.oversampling import Method
from evolens.data.preparation.writer import prepare_dataset
from evolens.data.settings import DataSettings


def prepare(
    src: str,
    dst: str,
    test_fraction: float = DataSettings.test_fraction,
    val_fraction: float = 0.0,
    ratio: float = 0.5,
    top_up: Method = "safe",
    seed: int = 0,
    group_by: str | None = None,
    grouping: Literal["auto", "copies", "off"] = "auto",
    columns: dict[str, str | int] | None = None,
    bit_depth: int | None = None,
    earlier: str | None = None,
) -> None:
    """Write a renamed, split and topped-up copy of a data set, or add to such a copy.

    Args:
        src: A directory of images or a label file. Its own splits are ignored.
        dst: A new directory, or one that this command wrote.
        test_fraction: The fraction of the images for test/.
        val_fraction: The fraction of the rest for val/. Without one, training carves its own.
        ratio: Oversample each training class to this fraction of the largest; 0 for none.
        top_up: safe scales and translates the frame slightly; crop is the classic random crop.
        seed: The seed of the split and the oversampling.
        group_by: A regular expression; paths with the same match stay in one split.
        grouping: What is inferred from pixels: repeat shots and copies, copies only, or nothing.
        columns: The column names of a label file, as in {path: file, label: defect}.
        bit_depth: The bits in use in 16-bit files, such as 10 or 12.
        earlier: An earlier run's directory or manifest.csv, whose images keep their splits.
    """
    require(0 <= ratio <= 1, "ratio", "from 0 to 1", ratio)
    settings = DataSettings(
        root=src,
        test_fraction=test_fraction,
        val_fraction=val_fraction,
        split_seed=seed,
        group_by=group_by,
        grouping=grouping,
        columns=columns,
        bit_depth=bit_depth,
        earlier=earlier,
    )
    rows = prepare_dataset(settings, Path(dst), ratio, top_up).rows
    print_counts(count_images(rows))
    copy_count = sum(bool(row.top_up) for row in rows)
    print(f"{dst} holds {len(rows)} images, {copy_count} of them top-ups.")
    flags = f" --data.bit_depth {bit_depth}" if bit_depth else ""
    flags += f" --data.grouping {grouping}" if grouping != "auto" else ""
    print(f"Next: evolens fit --config tabs.yaml --data.root {quote_argument(dst)}{flags}")


def main(args: Sequence[str]) -> None:
    """Run the command. It also takes the `--data.*` spellings that error messages suggest."""
    configure_allocator()
    flags = [arg.replace("data.", "", 1) if arg.startswith("--data.") else arg for arg in args]
    prepare(**parse_function_args("prepare", prepare, flags))
