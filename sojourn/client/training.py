"""Local SGD, counted in steps."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sojourn.client.sgd import SGD
from sojourn.numerics import Ints
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.torch_models import unfuse_where_wrong
from sojourn.tasks.task import Examples

if TYPE_CHECKING:
    from sojourn.client.supervised import Supervised


def even_batches(examples: int, epoch_steps: int, random: np.random.Generator) -> Iterator[Ints]:
    """Shuffled epochs without end. Even batches make every step take the same time."""
    while True:
        yield from np.array_split(random.permutation(examples), epoch_steps)


class Turn:
    """Trains the workload's model in place, on one vehicle's data."""

    def __init__(self, workload: "Supervised", data: Examples, proximal_mu: float) -> None:
        self._workload, self._data, self._proximal_mu = workload, data, proximal_mu
        workload.task.start_training()
        workload.task.move_measures(workload.device)
        self._model = workload.model
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        self._anchors = [p.detach().clone() for p in self._parameters] if proximal_mu else []
        self._settings = workload.config.train

    def train(self, steps: int, epoch_steps: int, random: np.random.Generator) -> float:
        """Returns the mean loss."""
        workload = self._workload
        optimizer = self._optimizer(SGD)
        unfuse_where_wrong(optimizer)
        batches = even_batches(len(self._data), epoch_steps, random)
        total_loss = torch.zeros((), device=workload.device)
        for rows in itertools.islice(batches, steps):
            inputs, targets = self._data.batch(rows, workload.device)
            for parameter in self._parameters:
                parameter.grad = None
            loss = workload.task.loss(self._model(inputs), targets)
            loss.backward()
            self._pull_back()
            optimizer.step()
            total_loss += loss.detach()
        return total_loss.item() / steps

    def train_privately(
        self,
        steps: int,
        ledger: Ledger,
        cap: int,
        seeded: np.random.Generator | None,
        most_s: float,
    ) -> int:
        """Returns the steps that the ledger granted."""
        from sojourn.privacy.dpsgd import train_privately  # Opacus takes a second to import

        workload = self._workload
        optimizer = self._optimizer(partial(torch.optim.SGD, fused=True))  # Opacus wraps only these
        batches = partial(self._data.batch, device=workload.device)
        return train_privately(
            *(self._model, optimizer, workload.task.loss, batches, len(self._data)),
            *(ledger, steps),
            clip=workload.config.privacy.clip,
            cap=cap,
            seeded=seeded,
            timeout_s=most_s,
            before_step=self._pull_back,
            method=workload.task.method,
        )

    def _optimizer(self, sgd: Callable[..., Any]) -> Any:
        if own := self._workload.task.optimizer:
            return own(self._parameters)
        return sgd(self._parameters, self._settings.learning_rate, self._settings.momentum)

    def _pull_back(self) -> None:
        """FedProx's proximal term."""
        for parameter, anchor in zip(self._parameters, self._anchors, strict=False):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._proximal_mu)
