"""The argument parser of all commands, and Python overrides in the form that it reads."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentParser

from evolens.core.errors import UsageError
from evolens.core.runs import OBJECTS_KEY, get_class_path

_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler")
# jsonargparse lists every type that it tried. These lines of its message tell a user nothing.
_UNINFORMATIVE_LINE = re.compile(
    "Does not validate|Subtypes:|Errors:|Given value type|NestedArg|NoneType|Expected a path but"
)
# A restricted number's error, which has the value in one of two positions.
_RESTRICTION_ERROR = re.compile(
    r'Parser key "(\S+)":\s+Not of type \w+: (?:(\S+) )?does not conform to restriction '
    r"v([<>]=?)(\S+)(?:\s+Given value: (\S+))?"
)


class Parser(ArgumentParser):
    """Raises `UsageError` with one message, without the usage text."""

    def error(self, message: str, ex: Exception | None = None) -> Any:
        if not self.exit_on_error:
            return super().error(message, ex)
        lines = (line for line in message.splitlines() if not _UNINFORMATIVE_LINE.search(line))
        message = "\n  ".join(filter(None, (line.strip().removeprefix("- ") for line in lines)))
        message = re.sub(r"<class '([\w.]+)'>", r"\1", message).replace("typing.Literal", "")
        message = _RESTRICTION_ERROR.sub(r"--\1 must be \3 \4, got \2\5", message)
        if "No module named" in message:
            message += "\nFor a class of your own, put its directory on PYTHONPATH."
        raise UsageError(f"{message}\n`{self.prog} --help` lists the settings.")


def expand_boolean_flags(parser: ArgumentParser, args: Sequence[str]) -> list[str]:
    """Rewrite each boolean flag without a value, such as `--json`, as `--json=true`."""
    boolean_flags = {
        option
        for action in parser._actions
        if getattr(action, "_typehint", None) is bool
        for option in action.option_strings
    }
    return [
        f"{arg}=true" if arg in boolean_flags and next_arg.lower() not in ("true", "false") else arg
        for arg, next_arg in zip(args, [*args[1:], ""], strict=False)
    ]


def convert_overrides(overrides: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return `overrides` as flags, and by key those values that have no textual form."""
    flags, objects = [], {}
    # A section's class comes before its arguments.
    for key, value in sorted(_flatten_settings(overrides), key=lambda item: "." in item[0]):
        try:
            plain_value = _convert_to_plain(value)
        except TypeError:
            objects[key] = value
        else:
            text = plain_value if isinstance(plain_value, str) else json.dumps(plain_value)
            flags.append(f"--{key}={text}")
    return flags, objects


def get_flag_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `settings` by flag, with its description in place of each Python object."""
    values = dict(_flatten_settings(settings))
    objects = values.pop(OBJECTS_KEY, {})
    return {f"--{name}": value for name, value in (values | objects).items()}


def _flatten_settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield nested settings by flag name, as in ("model", class path) and ("model.lr", 0.1)."""
    for key, value in settings.items():
        if key not in _SECTIONS or not isinstance(value, Mapping):
            yield key.replace(".init_args.", "."), value
            continue
        for name, argument in {**value, **value.get("init_args", {})}.items():
            if name != "init_args":
                yield (key if name == "class_path" else f"{key}.{name}"), argument


def _convert_to_plain(value: Any) -> Any:
    """Return `value` as JSON data. Raise TypeError if it is or contains another object."""
    match value:
        case None | str() | int() | float():
            return value
        case os.PathLike():
            return os.fspath(value)
        case type():
            return get_class_path(value)
        case Mapping():
            return {key: _convert_to_plain(item) for key, item in value.items()}
        case list() | tuple() if not callable(value):  # an imgaug Sequential is a list
            return [_convert_to_plain(item) for item in value]
        case _ if hasattr(value, "tolist"):  # a NumPy or torch value
            return value.tolist()
    raise TypeError(value)
