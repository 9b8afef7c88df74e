"""Errors that the user can fix. The command line prints them without a traceback."""


class EvolensError(Exception):
    """An input or a step failed. The message gives the cause and the remedy."""

    exit_code = 1


class UsageError(EvolensError):
    """A command or a setting is invalid."""

    exit_code = 2


class FileLockedError(EvolensError):
    """A file cannot be replaced, usually because another program has it open."""


class ImageError(EvolensError):
    """One image cannot be read. The message gives the cause, without the path."""


class ImageTooLargeError(ImageError):
    """An image has more pixels than the decoder accepts."""


def require(condition: bool, setting: str, expected: str, actual: object = ...) -> None:
    """Raise `UsageError("--SETTING must be EXPECTED, got ACTUAL")` unless `condition` holds."""
    if not condition:
        suffix = "" if actual is ... else f", got {actual}"
        raise UsageError(f"--{setting} must be {expected}{suffix}")
