"""The `evolens` command: a static table, so that only the chosen command is imported."""

import atexit
import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from evolens.core.errors import EvolensError
from evolens.core.importing import freeze_libraries_at_exit

COMMANDS = {
    "search": "evolve a network with a genetic algorithm",
    "fit": "train a network",
    "test": "score a run or a model file, and write its report",
    "compare": "score two models on the images that are new to both",
    "validate": "score a run on its validation split",
    "predict": "print the top three classes of images, from a run",
    "sweep": "create a Weights & Biases sweep, and run its trials",
    "synth": "generate synthetic battery-tab frames",
    "audit": "report what is wrong with a data set",
    "prepare": "write a split, oversampled copy of a data set",
    "export": "write a run's model as one ONNX file",
    "inspect": "classify files and directories with a model file",
    "serve": "serve a model file over HTTP, with a web page",
}

EXTRAS = {
    "train": "torch torchvision torchmetrics lightning efficientnet_pytorch huggingface_hub "
    "cloudpickle safetensors onnx tensorboard timm wandb",
    "augment": "imgaug",
    "serve": "fastapi starlette uvicorn prometheus_client",
    "cluster": "dask distributed",
}

USAGE = "\n".join(
    [
        "usage: evolens COMMAND [ARGS]\n",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        "\n`evolens COMMAND --help` lists a command's settings.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    command, *args = list(sys.argv[1:] if argv is None else argv) or [""]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command == "--version":
        print(import_module("importlib.metadata").version("evolens"))
        return 0
    if command not in COMMANDS:
        cause = f"unknown command {command!r}" if command else "no command"
        return _report_error(f"{cause}\n{USAGE}", 2)

    if argv is None:  # this process ends with the command
        atexit.register(freeze_libraries_at_exit)
    import_module("evolens.core.console").configure_logging()
    _make_main_importable()
    # W&B stops a sweep's trial by SIGTERM (its agent) or SIGINT (its client, and Windows). The
    # agent counts any exit code but 0 as a failure, and aborts the sweep after a few.
    is_sweep_trial = "WANDB_SWEEP_ID" in os.environ and command in ("fit", "search")
    sigint_code, sigterm_code = (0, 0) if is_sweep_trial else (130, 143)
    # SIGTERM unwinds the stack like Ctrl-C, so that temporary files are removed and workers exit.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(sigterm_code))
    try:
        return import_module(f"evolens.commands.{command}").main(args) or 0
    except EvolensError as error:
        return _report_error(str(error), error.exit_code)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((key for key, names in EXTRAS.items() if package in names.split()), None)
        if extra is None:
            raise
        remedy = f'pip install ".[{extra}]", or with its wheel\'s path for the dot'
        return _report_error(f"{package} is missing. In the Evolens directory: {remedy}", 1)
    except BrokenPipeError:
        return 1
    except OSError as error:
        remedy = ". Free some space, and run this again" if error.errno == errno.ENOSPC else ""
        return _report_error(f"{error}{remedy}", 1)
    except KeyboardInterrupt:
        return _report_error("interrupted", sigint_code)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _make_main_importable() -> None:
    """Let DDP restart this program as `python -m NAME`, with NAME from `__main__.__spec__`.

    Windows's evolens.exe is a zip application, whose NAME is the unusable `__main__`.
    """
    main_module = sys.modules["__main__"]
    if getattr(main_module.__spec__, "name", None) == "__main__":
        main_module.__spec__ = find_spec("evolens.__main__")


def _report_error(message: str, exit_code: int) -> int:
    print(f"evolens: {message}", file=sys.stderr)
    return exit_code
