"""SGD with momentum, as one fused call a step.

It takes `torch.optim.SGD`'s very steps. That class imports the compiler for a second, and then
spends longer on its hooks than a small model does on the update.
"""

import torch
from torch import Tensor


class SGD:
    def __init__(self, parameters: list[Tensor], learning_rate: float, momentum: float) -> None:
        self._learning_rate, self._momentum = learning_rate, momentum
        self._velocities = {p: torch.zeros_like(p) if momentum else p for p in parameters}

    def step(self) -> None:
        if moved := [p for p in self._velocities if p.grad is not None]:
            with torch.no_grad():
                torch._fused_sgd_(
                    moved,
                    [p.grad for p in moved],  # type: ignore[misc]
                    [self._velocities[p] for p in moved] if self._momentum else [],
                    lr=self._learning_rate,
                    momentum=self._momentum,
                    weight_decay=0.0,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                    is_first_step=False,
                )
