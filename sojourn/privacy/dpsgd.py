"""DP-SGD (Abadi et al., 2016) on Opacus's optimizer, paid for from a ledger."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from sojourn.errors import RefusedError
from sojourn.privacy import conversion
from sojourn.privacy.clipping import Loss, clipped_sum
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.noise import Noise, SeededNoise, noise_for

CHUNK = 128  # samples whose gradients are held at once

Batches = Callable[[NDArray[np.int64]], tuple[Tensor, Tensor]]


class PrivateOptimizer(DPOptimizer):  # type: ignore[misc]
    """Opacus's optimizer, given sums that are already clipped, and noise that can be secure."""

    accumulated_iterations = 1
    generator: torch.Generator | None

    def __init__(self, optimizer: torch.optim.Optimizer, noise: Noise, **settings: Any) -> None:
        super().__init__(optimizer, **settings)
        self._noise = noise

    def accumulate(self, sums: dict[Tensor, Tensor]) -> None:
        for parameter in self.params:
            if (part := sums.get(parameter)) is not None:
                before = parameter.summed_grad
                parameter.summed_grad = part if before is None else before.add_(part)

    def add_noise(self) -> None:
        deviation = self.noise_multiplier * self.max_grad_norm
        parameters = self.params
        sizes = [parameter.numel() for parameter in parameters]
        noise = self._normal(sum(sizes)).mul_(deviation).split(sizes)
        for parameter, drawn in zip(parameters, noise, strict=True):
            # In the parameter's own memory order, on which fused optimizers rely.
            parameter.grad = drawn.to(parameter).as_strided(parameter.shape, parameter.stride())
            if parameter.summed_grad is not None:
                parameter.grad.add_(parameter.summed_grad)
            parameter.summed_grad = None

    def _normal(self, count: int) -> Tensor:
        if not isinstance(self._noise, SeededNoise):
            return torch.from_numpy(self._noise.normal(count))
        if self.generator is None:  # torch's own is several times as fast as NumPy's
            self.generator = torch.Generator().manual_seed(int(self._noise.uniform(1)[0] * 2**32))
        return torch.randn(count, generator=self.generator)

    def pre_step(self, closure: Any = None) -> bool:
        self.add_noise()
        self.scale_grad()
        if self.step_hook:
            self.step_hook(self)
        return True


def train_privately(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Loss,
    batches: Batches,
    records: int,
    ledger: Ledger,
    steps: int,
    *,
    clip: float = 1.0,
    cap: int | None = None,
    seeded: np.random.Generator | None = None,
    before_step: Callable[[], None] | None = None,
    most_s: float = math.inf,
) -> int:
    """Charge the ledger, take the steps that it grants, and return their number.

    batches: the inputs and targets of the given rows, out of `records`.
    cap: a lifetime number of steps below the budget's own.
    seeded: makes a simulation repeatable.
    before_step: may add to the noised gradients what does not depend on the data.
    most_s: it stops early after this many real seconds. What was charged stays spent.
    """
    stop_s = time.monotonic() + most_s
    model.train()
    conversion.check(model)
    account, noise = ledger.account(), noise_for(ledger.vault, seeded)
    budget = account.budget
    private = PrivateOptimizer(
        optimizer,
        noise,
        noise_multiplier=budget.noise,
        max_grad_norm=clip,
        expected_batch_size=budget.sample_rate * account.examples,
    )
    if before_step:
        private.attach_step_hook(lambda _: before_step())
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    granted, checked = ledger.charge(steps, cap), False

    def accumulate(rows: NDArray[np.int64]) -> None:
        nonlocal checked
        batch = None
        try:
            batch = batches(rows)
            sums = clipped_sum(model, loss, *batch, clip)
        except Exception:
            # Failing on one record would tell on it, so it is left out. A broken model is not.
            if batch:
                clipped_sum(model, loss, conversion.dummy(batch[0]), _zeros(batch[1]), clip)
            sums = {}
            for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                accumulate(half)
        if batch and not checked:
            if conversion.mixes_samples(model, conversion.dummy(batch[0])):
                raise RefusedError("in its model, one sample's output depends on the others")
            checked = True
        private.accumulate(sums)
        # A buffer that followed the data would carry it out, with no noise on it.
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])

    for taken in range(1, granted + 1):
        rows = np.flatnonzero(noise.uniform(records) < budget.sample_rate)
        for chunk in np.array_split(rows, math.ceil(len(rows) / CHUNK)) if len(rows) else ():
            accumulate(chunk)
        private.step()  # an empty batch too
        if time.monotonic() > stop_s:
            return taken
    return granted


def _zeros(targets: Tensor) -> Tensor:
    return targets.new_zeros(conversion.DUMMY_ROWS, *targets.shape[1:])
