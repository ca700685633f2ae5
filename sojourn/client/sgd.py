"""SGD with momentum, as one fused call a step.

It takes `torch.optim.SGD`'s very steps. That class imports the compiler for a second, and then
spends longer on its hooks than a small model does on the update.
"""

import torch
from torch import Tensor

from sojourn.privacy.torch_models import can_fuse_sgd


class SGD:
    def __init__(self, parameters: list[Tensor], learning_rate: float, momentum: float) -> None:
        self._learning_rate, self._momentum = learning_rate, momentum
        self._velocities = {p: torch.zeros_like(p) if momentum else p for p in parameters}
        self._by_type: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            self._by_type.setdefault(parameter.dtype, []).append(parameter)

    @torch.no_grad()
    def step(self) -> None:
        for parameters in self._by_type.values():
            if moved := [p for p in parameters if p.grad is not None]:
                move = self._move_fused if can_fuse_sgd(moved[0]) else self._move_each
                move(moved, [p.grad for p in moved])  # type: ignore[misc]

    def _move_fused(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        torch._fused_sgd_(
            parameters,
            gradients,
            [self._velocities[p] for p in parameters] if self._momentum else [],
            lr=self._learning_rate,
            momentum=self._momentum,
            weight_decay=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )

    def _move_each(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        for parameter, direction in zip(parameters, gradients, strict=True):
            if self._momentum:
                direction = self._velocities[parameter].mul_(self._momentum).add_(direction)
            parameter.add_(direction, alpha=-self._learning_rate)
