"""DP-SGD (Abadi et al., 2016) on Opacus's optimizer, paid for from a ledger."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from sojourn.errors import RefusedError
from sojourn.privacy import nested, torch_models
from sojourn.privacy.clipping import Method, Sums, add, clipped_sum, clipped_sum_of_records
from sojourn.privacy.ledger import Ledger, Noise, SeededNoise, noise_for
from sojourn.privacy.losses import Loss
from sojourn.privacy.nested import Batches, Nested
from sojourn.privacy.torch_models import frozen_layers, start_training, unfuse_where_wrong
from sojourn.privacy.verification import choose_method

MAX_PHYSICAL_BATCH = 128  # samples whose gradients are held at once

log = logging.getLogger("flwr.sojourn")
_chosen: WeakKeyDictionary[nn.Module, tuple[object, Method]] = WeakKeyDictionary()


class PrivateOptimizer(DPOptimizer):  # type: ignore[misc]
    """Opacus's optimizer, given sums that are already clipped, and noise that can be secure."""

    generator: torch.Generator | None

    def __init__(self, optimizer: torch.optim.Optimizer, noise: Noise, **settings: Any) -> None:
        unfuse_where_wrong(optimizer)
        super().__init__(optimizer, **settings)
        self._noise = noise
        self._sums: Sums = {}

    def accumulate(self, sums: Sums) -> None:
        add(self._sums, sums)

    def pre_step(self, closure: Any = None) -> bool:
        """Set each parameter's gradient to its clipped sum plus noise."""
        deviation = self.noise_multiplier * self.max_grad_norm
        parameters, sums, self._sums = self.params, self._sums, {}
        sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in parameters]
        noise = self._normal(sum(sizes)).mul_(deviation).split(sizes)
        for parameter, drawn in zip(parameters, noise, strict=True):
            if parameter.is_complex():  # or its imaginary part would leave with no noise
                drawn = torch.complex(*drawn.chunk(2))
            # Only the noised result is rounded to 16 bits, or rounding could undo the clipping.
            wide = drawn.to(parameter.device, torch.promote_types(parameter.dtype, drawn.dtype))
            # In the parameter's own memory order, on which fused optimizers rely.
            gradient = wide.as_strided(parameter.shape, parameter.stride())
            if parameter in sums:
                gradient += sums[parameter]
            if self.loss_reduction == "mean":
                gradient /= self.expected_batch_size
            parameter.grad = gradient.to(parameter.dtype)
        if self.step_hook:
            self.step_hook(self)
        return True

    def _normal(self, count: int) -> Tensor:
        if not isinstance(self._noise, SeededNoise):
            return torch.from_numpy(self._noise.normal(count))
        if self.generator is None:  # torch's own is several times as fast as NumPy's
            self.generator = torch.Generator().manual_seed(int(self._noise.uniform(1)[0] * 2**32))
        return torch.randn(count, generator=self.generator)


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
    timeout_s: float = math.inf,
    method: Method | None = None,
) -> int:
    """Charge the ledger, take the steps that it grants, and return their number.

    batches: returns the inputs and targets of the given rows, of which there are `records`.
    cap: a lifetime number of steps below the budget's own.
    seeded: draws batches and noise that repeat. Only a simulation may give it.
    before_step: may add to the noised gradients what does not depend on the data.
    timeout_s: training stops after this many real seconds. What was charged stays spent.
    method: what `choose_method` gave for this model and loss. By default it is chosen here,
        on made-up records shaped like a batch of no rows.
    """
    stop_s = time.monotonic() + timeout_s
    start_training(model, frozen_layers(model))
    torch_models.check(model)
    account, noise = ledger.account(), noise_for(ledger.vault, seeded)
    budget = account.budget
    granted = ledger.charge(steps, cap)
    method = method or _method_for(model, loss, batches)
    private = PrivateOptimizer(
        optimizer,
        noise,
        noise_multiplier=budget.noise,
        max_grad_norm=clip,
        expected_batch_size=budget.sample_rate * account.examples,
        loss_reduction="mean" if method.averaged else "sum",
    )
    if before_step:
        private.attach_step_hook(lambda _: before_step())

    def sum_of(rows: NDArray[np.int64]) -> Sums:
        """Leave out a record that fails, found by halving, since an error would reveal it."""
        with contextlib.suppress(Exception):
            if method.batched and method.collated:
                return clipped_sum_of_records(
                    model, loss, map(batches, rows[:, None]), clip, method
                )
            if method.batched:
                return clipped_sum(model, loss, *batches(rows), clip, method)
        sums: Sums = {}
        if len(rows) > 1:
            for half in np.array_split(rows, 2):
                add(sums, sum_of(half))
            return sums
        with contextlib.suppress(Exception):
            sums = clipped_sum_of_records(model, loss, [batches(rows)], clip, method)
        return sums

    for taken in range(1, granted + 1):
        rows = np.flatnonzero(noise.uniform(records) < budget.sample_rate)
        chunks = math.ceil(len(rows) / MAX_PHYSICAL_BATCH)
        for chunk in np.array_split(rows, chunks) if chunks else ():
            private.accumulate(sum_of(chunk))
        private.step()  # an empty batch is noised too
        if time.monotonic() > stop_s:
            return taken
    return granted


def _method_for(model: nn.Module, loss: Loss, batches: Batches) -> Method:
    """Choose the method once, and again only if the model or the loss has changed."""
    setup = (
        loss,
        [(p.shape, p.dtype, p.requires_grad) for p in model.parameters()],
        [(id(m), m.training, *m._forward_pre_hooks, *m._forward_hooks) for m in model.modules()],
    )
    if model not in _chosen or _chosen[model][0] != setup:
        _chosen[model] = setup, _choose_without_records(model, loss, batches)
    return _chosen[model][1]


def _choose_without_records(model: nn.Module, loss: Loss, batches: Batches) -> Method:
    """Take the records' shapes and types from an empty batch, unless it is a bare empty list."""
    empty = None
    with contextlib.suppress(Exception):
        empty = nested.take(batches(np.empty(0, np.int64)), slice(0))
    if empty and nested.row_count(empty) == 0 and not _may_be_empty_list(empty[0]):
        try:
            return choose_method(model, loss, *empty)
        except Exception as error:
            # Made-up lengths and masks need not fit the tensors that they come with.
            are_plain = len(nested.tensors(empty)) == 2 and not _may_be_empty_list(empty[1])
            if isinstance(error, RefusedError) or are_plain:
                raise
    log.warning(
        "DP-SGD could not try the model out on records shaped like an empty batch, so it takes one "
        "record at a time. To check the model, pass method=choose_method(...) to train_privately."
    )
    return Method(batched=False)


def _may_be_empty_list(part: Nested) -> bool:
    return isinstance(part, Tensor) and part.ndim == 1 and part.is_floating_point()
