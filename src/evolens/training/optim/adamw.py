"""AdamW with its learning rate on the device, and a variant that switches to SGD."""

from collections.abc import Callable
from typing import Any

import torch

_SGD_LR_RATIO = 10


class AdamW(torch.optim.AdamW):
    """AdamW whose step reads nothing on the host, so that a CUDA graph can capture it.

    `groups` are parameter groups that are already on their device.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, fused: bool = True) -> None:
        device = next(p.device for group in groups for p in group["params"])
        super().__init__(groups, lr, fused=fused, capturable=device.type == "cuda")
        for group in self.param_groups:
            group.update(initial_lr=group["lr"], lr=torch.full((), group["lr"], device=device))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the moments only: the settings and the device may have changed since."""
        groups = [
            current | {"params": stored["params"]}
            for current, stored in zip(self.param_groups, state_dict["param_groups"], strict=True)
        ]
        # torch expects a step count in every state, which SGD and Muon do not keep.
        state = {key: {"step": torch.zeros(())} | s for key, s in state_dict["state"].items()}
        super().load_state_dict({"state": state, "param_groups": groups})


class AdamThenSGD(AdamW):
    """AdamW until `has_switched()`, then SGD with momentum at ten times the learning rate."""

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, has_switched: Callable[[], bool]
    ) -> None:
        super().__init__(groups, lr, fused=False)
        self.has_switched = has_switched
        self.sgd = torch.optim.SGD([{"params": group["params"]} for group in groups], momentum=0.9)

    def step(self, closure: Any = None) -> Any:
        if not self.has_switched():
            return super().step(closure)
        self.sgd.state = self.state  # so that a checkpoint holds the momentum too
        for sgd_group, adam_group in zip(self.sgd.param_groups, self.param_groups, strict=True):
            sgd_group["lr"] = _SGD_LR_RATIO * float(adam_group["lr"])
        return self.sgd.step(closure)
