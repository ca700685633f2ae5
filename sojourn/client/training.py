"""A vehicle's local update: its random streams, the trainer, and the trainer's optimizer."""

import ctypes
import itertools
import platform
import random as global_random
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from torch import Tensor
from torch.optim.sgd import sgd

from sojourn.client.mods.privacy import is_simulated
from sojourn.errors import RefusedError
from sojourn.numerics import Ints, stream
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.torch_models import can_fuse_sgd, unfuse_where_wrong, with_master_weights
from sojourn.protocol import records
from sojourn.protocol.fleet import config_of
from sojourn.tasks.batches import Batch
from sojourn.tasks.frozen import DIGEST
from sojourn.tasks.prepared import load_arrays, to_arrays
from sojourn.tasks.task import Examples

if TYPE_CHECKING:
    from sojourn.client.supervised import Supervised
    from sojourn.client.workload import Workload

UPDATE_COUNT = "turns"  # the record of a node's state that counts its local updates
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_TORCH_SGD = partial(torch.optim.SGD, fused=True)


def local_update(workload: "Workload", message: Message, context: Context) -> Message:
    """Train the message's model on one node, whatever its task, and return the reply."""
    node = int(context.node_config["partition-id"])
    number, server_round = update_number(message, context), _round_of(message)
    context.state[UPDATE_COUNT] = ConfigRecord({"count": number, "round": server_round})
    random = stream(workload.config.seed, "training", node, number)
    if workload.has_secret_noise or not is_simulated(context):
        # With known dropout or augmentation, one more record would shift every other's draw.
        random = np.random.default_rng()
        np.random.seed()  # noqa: NPY002
        global_random.seed()
    prepare_process(workload.device, int(random.integers(2**32)))
    received = _load_model(workload, message, context)
    others = workload.train(message, context, random)
    content = RecordDict({records.ARRAYS: to_arrays(workload.model, received), **others})
    return Message(content, reply_to=message)


def _load_model(workload: "Workload", message: Message, context: Context) -> ArrayRecord:
    """Load the message's arrays and return them, unless the server's model is another one."""
    received, told, frozen = records.arrays_of(message), config_of(message), workload.frozen
    load_arrays(workload.model, received)
    known = {*workload.model.state_dict(), *(frozen.names if frozen else ())}
    if unknown := sorted(set(received) - known):
        raise RefusedError(f"its model lacks the server's array {unknown[0]!r}")
    if frozen and (DIGEST in told or not is_simulated(context)):
        frozen.check(told)
    return received


def update_number(message: Message, context: Context) -> int:
    """Count a node's updates from 1. A repeated one keeps its number, so it comes out the same."""
    last: Any = context.state.get(UPDATE_COUNT, {"count": 0})
    return int(last["count"]) + (not is_repeated(message, context))


def is_repeated(message: Message, context: Context) -> bool:
    """Whether the server asks again for the node's latest update, as a masked round may."""
    last: Any = context.state.get(UPDATE_COUNT, {})
    return records.REPEATED in config_of(message) and last.get("round") == _round_of(message)


def _round_of(message: Message) -> int:
    return int(config_of(message).get(records.SERVER_ROUND, 0))


class Trainer:
    """Makes one local update by SGD, on `model` in place. `client.trainer` names a subclass.

    A new trainer is made for each update, so what is to last belongs in `state`.
    """

    def __init__(
        self,
        workload: "Supervised",
        data: Examples,
        steps: int,
        random: np.random.Generator,
        *,
        vehicle: int = 0,
        received: RecordDict | None = None,
        state: dict[str, Any] | None = None,
        told: Mapping[str, Any] | None = None,
    ) -> None:
        """`told` is the config of the server's message, which may give a rate or FedProx's μ."""
        told = told or {}
        workload.task.start_training()
        workload.task.move_measures(workload.device)
        self.model, self.loss, self.device = workload.model, workload.task.loss, workload.device
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.config, self.vehicle, self.steps, self.random = workload.config, vehicle, steps, random
        self.received = received or RecordDict()  # all records of the server's message
        self.state = {} if state is None else state  # arrays that stay with the vehicle
        self.reply = RecordDict()  # further records to send beside the model
        self.metrics: dict[str, Any] = {}
        self._task, self._data = workload.task, data
        self._epoch_steps = int(workload.epoch_steps(len(data)))
        self._learning_rate = next((told[k] for k in records.LEARNING_RATES if k in told), None)
        if self._learning_rate is not None:  # so that a subclass reads the round's own rate
            train = self.config.train.model_copy(update={"learning_rate": self._learning_rate})
            self.config = self.config.model_copy(update={"train": train})
        self._proximal_mu = proximal_mu = told.get(records.PROXIMAL_MU, 0.0)
        self._anchors = [p.detach().clone() for p in self.parameters] if proximal_mu else []
        self.zero_gradients()  # the model last served another vehicle

    def train(self) -> None:
        """Take one step of the optimizer for each batch, and report the mean loss."""
        optimizer, losses = self.make_optimizer(), []
        for inputs, targets in self.batches():
            self.zero_gradients()
            loss = self.loss(self.model(inputs), targets)
            loss.backward()
            self.correct_gradients()
            optimizer.step()
            losses.append(loss.detach())
        # A batch whose labels are all ignored has a mean loss of NaN, and no gradient.
        taken = [loss for loss in torch.stack(losses).flatten().cpu() if not loss.isnan()]
        self.metrics[records.LOSS] = float(sum(taken, torch.zeros(()))) / max(len(taken), 1)

    def batches(self) -> Iterator[Batch]:
        """Yield the inputs and targets of `steps` batches of the vehicle's data, on `device`."""
        rows = even_batches(len(self._data), self._epoch_steps, self.random)
        rows = map(self._task.batchable, itertools.islice(rows, self.steps))
        return (self._data.batch(each, self.device) for each in rows)

    def make_optimizer(self) -> Any:
        """Return the task's own optimizer, or else SGD as the `train` settings say."""
        # A subclass may use all of torch's interface, which our quicker SGD does not have.
        optimizer = self._optimizer(SGD if type(self) is Trainer else _TORCH_SGD)
        unfuse_where_wrong(optimizer)
        return optimizer

    def correct_gradients(self) -> None:
        """Change the gradients before a step. This adds FedProx's term, if the server asks."""
        for parameter, anchor in zip(self.parameters, self._anchors, strict=False):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._proximal_mu)

    def zero_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def train_privately(
        self, ledger: Ledger, cap: int, seeded: np.random.Generator | None, timeout_s: float
    ) -> int:
        """Train by DP-SGD in place of `train`, and return the steps that the ledger granted."""
        from sojourn.privacy.dpsgd import train_privately  # Opacus takes a second to import

        optimizer = self._optimizer(_TORCH_SGD)  # Opacus wraps only torch's own
        batches = partial(self._data.batch, device=self.device)
        return train_privately(
            *(self.model, optimizer, self.loss, batches, len(self._data), ledger, self.steps),
            clip=self.config.privacy.clip,
            cap=cap,
            seeded=seeded,
            timeout_s=timeout_s,
            before_step=self.correct_gradients,
            method=self._task.method,
        )

    def _optimizer(self, usual: Callable[..., Any]) -> Any:
        train, rate = self.config.train, self._learning_rate
        if not self._task.optimizer:
            rate = train.learning_rate
            if any(p.dtype == torch.bfloat16 or p.is_complex() for p in self.parameters):
                # bfloat16 would round most steps away, and fused SGD takes no complex numbers.
                plain = partial(torch.optim.SGD, lr=rate, momentum=train.momentum)
                return with_master_weights(plain, self.parameters)
            return usual(self.parameters, rate, train.momentum)
        optimizer = self._task.optimizer(self.parameters)
        for group in optimizer.param_groups if rate is not None else ():
            group["lr"] = rate
        return optimizer


def even_batches(examples: int, epoch_steps: int, random: np.random.Generator) -> Iterator[Ints]:
    """Yield the rows of shuffled epochs without end. Even batches make all steps equally long."""
    while True:
        yield from np.array_split(random.permutation(examples), epoch_steps)


class SGD:
    """Takes the very steps of `torch.optim.SGD`, through torch's functional form of it.

    That class imports the compiler for a second, and then spends longer on its hooks than a small
    model does on the update. `benchmarks/plumbing.py` compares the two.
    """

    def __init__(self, parameters: list[Tensor], learning_rate: float, momentum: float) -> None:
        self._velocities = {p: torch.zeros_like(p) if momentum else None for p in parameters}
        self._groups: dict[bool, list[Tensor]] = {}
        for parameter in parameters:
            self._groups.setdefault(can_fuse_sgd(parameter), []).append(parameter)
        self._move = partial(
            sgd,
            foreach=False,
            lr=learning_rate,
            momentum=momentum,
            weight_decay=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    @torch.no_grad()
    def step(self) -> None:
        for fused, group in self._groups.items():
            if moved := [p for p in group if p.grad is not None]:
                gradients: list[Any] = [p.grad for p in moved]
                self._move(moved, gradients, [self._velocities[p] for p in moved], fused=fused)


def prepare_process(device: torch.device, seed: int) -> None:
    """Make this process's training fast and repeatable."""
    torch.set_num_threads(1)  # more would make the result depend on the machine
    keep_freed_memory()
    # torch.manual_seed would also queue a call for every other kind of device, at 1 ms a time.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
        torch.backends.cudnn.deterministic = True


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
