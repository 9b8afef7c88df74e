"""--optimizer and --lr_scheduler: replacing a module's `configure_optimizers`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI, instantiate_class
from torch.optim import Optimizer

from evolens.core.errors import UsageError

# A `class_path` with `init_args`, or a function of the parameters or of the optimizer.
Factory = Mapping[str, Any] | Callable[[Any], Any]


def override_optimizers(
    module: LightningModule, optimizer: Factory | None, scheduler: Factory | None
) -> None:
    """Make `module` train with `optimizer` and `scheduler`; a lone `scheduler` gets its own.

    Unlike in LightningCLI, they are created when training starts: the network is built late.
    """
    if getattr(module.configure_optimizers, "func", None) is _configure_optimizers:
        del module.configure_optimizers  # from an earlier `fit` of this object
    if optimizer or scheduler:
        method = partial(_configure_optimizers, module, optimizer, scheduler)
        module.configure_optimizers = method  # type: ignore[method-assign]


def _configure_optimizers(
    module: LightningModule, optimizer_factory: Factory | None, scheduler_factory: Factory | None
) -> Any:
    if optimizer_factory:
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = _call_factory(optimizer_factory, parameters, "--optimizer")
    elif hasattr(module, "create_optimizer"):
        optimizer = module.create_optimizer()  # type: ignore[operator]
    elif not isinstance(optimizer := type(module).configure_optimizers(module), Optimizer):
        raise UsageError(
            f"--lr_scheduler needs --optimizer, since {type(module).__name__}.configure_optimizers "
            f"returns a {type(optimizer).__name__} rather than one optimizer"
        )
    scheduler = None
    if scheduler_factory:
        scheduler = _call_factory(scheduler_factory, optimizer, "--lr_scheduler")
    return LightningCLI.configure_optimizers(module, optimizer, scheduler)


def _call_factory(factory: Factory, argument: Any, flag: str) -> Any:
    try:
        if isinstance(factory, Mapping):
            return instantiate_class(argument, dict(factory))
        return factory(argument)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag} cannot be created: {error}") from error
