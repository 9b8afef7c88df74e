"""The settings that select, preprocess and split the images of a data set."""

import re
from dataclasses import dataclass
from typing import Literal

from evolens.core.decoding import Preprocessing
from evolens.core.errors import UsageError

MAX_SIDE = 8192


@dataclass(frozen=True)
class DataSettings:
    """Where the data is, how it is read and how it is split.

    Args:
        root: Class directories, train/ and test/, a CSV manifest or a directory of IDX files.
        builtin: The data to use without a root.
        size: The network's input, one side or [height, width]. By default the images' own size,
            shrunk to at most 128 pixels.
        letterbox: Keep each image's shape, between black bars, rather than stretch it to the size.
        channels: 1 for grey or 3 for colour. By default 3 if any training image has colour.
        roi: The region to keep of each image, as [left, top, right, bottom] in pixels.
        bit_depth: The bits in use in 16-bit files, such as 10 or 12.
        normal: The class of good parts. By default it is found by its usual names.
        group_by: A regular expression on the path below the root. Images with the same match,
            or the same captured text, stay in one split.
        val_fraction: The fraction of the training images to validate on, unless the data has a
            validation split.
        test_fraction: The fraction of all images to test on, unless the data has a test split.
        split_seed: The seed of the split.
        earlier: An earlier run's manifest.csv, whose images keep their splits.
        grouping: How much is inferred from pixels: repeat shots and copies, copies only, or
            nothing. Explicit groups always apply.
        columns: The column names of a label file where they are unusual, as in
            {path: file, label: defect}.
    """

    root: str | None = None
    builtin: Literal["mnist", "tabs"] = "tabs"
    size: int | tuple[int, int] | None = None
    letterbox: bool = False
    channels: int | None = None
    roi: tuple[int, int, int, int] | None = None
    bit_depth: int | None = None
    normal: str | None = None
    group_by: str | None = None
    val_fraction: float = 0.2
    test_fraction: float = 0.2
    split_seed: int = 0
    earlier: str | None = None
    grouping: Literal["auto", "copies", "off"] = "auto"
    columns: dict[str, str | int] | None = None

    def __post_init__(self) -> None:
        # YAML and JSON give lists, and a class named 0 arrives as a number.
        for name, value_type in (("size", list), ("roi", list), ("normal", int)):
            if isinstance(value := getattr(self, name), value_type):
                converted = tuple(value) if isinstance(value, list) else str(value)
                object.__setattr__(self, name, converted)
        left, top, right, bottom = self.roi or (0, 0, 1, 1)
        rules = {
            "root": (self.root != "", "a directory or a CSV file"),
            "size": (all(0 < side <= MAX_SIDE for side in self.shape or ()), f"1 to {MAX_SIDE}"),
            "channels": (self.channels in (None, 1, 3), "1 or 3"),
            "roi": (0 <= left < right and 0 <= top < bottom, "[left, top, right, bottom]"),
            "bit_depth": (self.bit_depth in (None, *range(8, 17)), "8 to 16"),
            "val_fraction": (0 <= self.val_fraction < 1, "at least 0 and below 1"),
            "test_fraction": (0 <= self.test_fraction < 1, "at least 0 and below 1"),
            "split_seed": (self.split_seed >= 0, "0 or more"),
            "grouping": (self.grouping in ("auto", "copies", "off"), "auto, copies or off"),
        }
        for name, (is_valid, expected) in rules.items():
            if not is_valid:
                raise UsageError(f"{name} must be {expected}, got {getattr(self, name)!r}")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise UsageError(f"group_by is not a regular expression: {error}") from None

    def create_preprocessing(self, shape: tuple[int, int], channels: int = 1) -> Preprocessing:
        """Return the preprocessing for frames of `shape`, height and width, and `channels`."""
        return Preprocessing(*shape, channels, self.roi, self.bit_depth, self.letterbox)

    @property
    def shape(self) -> tuple[int, int] | None:
        """Height and width, if a size is set."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size
