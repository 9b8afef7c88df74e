"""Evolens turns images into a trustworthy, fast classifier."""

from importlib import import_module
from typing import TYPE_CHECKING

from evolens.core.environment import set_environment_defaults
from evolens.core.errors import EvolensError, ImageError

if TYPE_CHECKING:
    from evolens.core.runs import Run
    from evolens.evaluation.metrics import Metrics
    from evolens.evaluation.paired import Comparison
    from evolens.runtime.inspector import Inspector
    from evolens.runtime.verdicts import Failure, Verdict
    from evolens.workflows.api import compare, create_run, export, fit, search, test

__all__ = [
    "Comparison",
    "EvolensError",
    "Failure",
    "ImageError",
    "Inspector",
    "Metrics",
    "Run",
    "Verdict",
    "compare",
    "create_run",
    "export",
    "fit",
    "search",
    "test",
]

set_environment_defaults()


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `evolens --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'evolens' has no attribute {name!r}")
    is_runtime = name in ("Failure", "Inspector", "Verdict")
    module_name = "evolens.runtime.inspector" if is_runtime else "evolens.workflows.api"
    return getattr(import_module(module_name), name)
