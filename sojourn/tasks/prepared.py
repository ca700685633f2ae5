"""A Task with its defaults filled in, and proof that its model fits its data."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from sojourn.errors import InputError
from sojourn.plugins import describe
from sojourn.radio.cells import Ints
from sojourn.tasks.examples import Data, Examples, as_examples
from sojourn.tasks.state import to_arrays
from sojourn.tasks.task import Measure, Task

EVALUATION_BATCH = 250  # small enough to stay in the processor's cache


def accuracy(outputs: Tensor, targets: Tensor) -> float:
    return int((outputs.argmax(dim=1) == targets).sum()) / targets.numel()


class PreparedTask:
    def __init__(self, task: Task, seed: int) -> None:
        self.vehicles = [_checked(data, f"vehicle {i}") for i, data in enumerate(task.vehicles)]
        if not self.vehicles:
            raise InputError("The task has no vehicles.")
        self.test = _checked(task.test, "the test set")
        self.validation = None
        if task.validation is not None:
            self.validation = _checked(task.validation, "the validation set")
        self.optimizer = task.optimizer
        with _blamed("The task cannot make its model"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = task.model().eval()
            # Lazy layers draw their weights on the first call, which must be seeded too.
            with _blamed("The model does not fit the data of vehicle 0"), torch.no_grad():
                inputs, targets = self.vehicles[0].batch(np.zeros(2, np.int64))
                outputs = self.model(inputs)
            to_arrays(self.model)
        labelled = not targets.is_floating_point() and isinstance(outputs, Tensor)
        self.classes = None
        if labelled and targets.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1:
            self.classes = int(outputs.shape[1])
        self.loss = task.loss or (nn.functional.cross_entropy if labelled else _squared_error)
        self.metrics: dict[str, Measure] = {"accuracy": accuracy} if self.classes else {}
        self.metrics = self.metrics if task.metrics is None else dict(task.metrics)
        self._try_out()

    @cached_property
    def label_counts(self) -> Ints | None:
        """A row per vehicle."""
        if self.classes is None:
            return None
        return np.array([self._count_labels(data) for data in self.vehicles])

    @cached_property
    def public_counts(self) -> Ints:
        """Of the labels in the validation data. Without any, all are taken to be as common."""
        return (
            self._count_labels(self.validation)
            if self.validation
            else np.zeros(self.classes or 0, np.int64)
        )

    def evaluate(
        self, data: Examples, device: torch.device, most: float = math.inf
    ) -> dict[str, float]:
        count = 0
        totals: dict[str, float] = defaultdict(float)
        self.model.eval()
        with torch.no_grad():
            for inputs, targets in data.batches(EVALUATION_BATCH, device):
                outputs = self.model(inputs)
                for name, measure in {"loss": self.loss, **self.metrics}.items():
                    totals[name] += float(measure(outputs, targets)) * len(targets)
                count += len(targets)
                if count >= most:
                    break
        return {name: total / count for name, total in totals.items()}

    def _try_out(self) -> None:
        named = {f"vehicle {index}": data for index, data in enumerate(self.vehicles)}
        named |= {"the test set": self.test}
        named |= {"the validation set": self.validation} if self.validation else {}
        tried = set()
        for name, data in named.items():
            with _blamed(f"The model does not fit the data of {name}"):
                inputs, targets = data.batch(np.zeros(2, np.int64))
                if self.classes:
                    self._count_labels(data)
                if (form := (inputs.shape, inputs.dtype, targets.shape)) not in tried:
                    tried.add(form)
                    outputs = self.model(inputs)
                    self.loss(outputs, targets).backward()
                    for measure in self.metrics.values():
                        with torch.no_grad():
                            float(measure(outputs.detach(), targets))
        self.model.zero_grad()
        if self.optimizer:
            with _blamed("The task cannot make its optimizer"):
                self.optimizer([p for p in self.model.parameters() if p.requires_grad])

    def _count_labels(self, data: Examples) -> Ints:
        labels = data.all_targets().numpy()
        if labels.min() < 0 or labels.max() >= (self.classes or 0):
            raise ValueError(
                f"labels run from {labels.min()} to {labels.max()}, for {self.classes} outputs"
            )
        return np.bincount(labels, minlength=self.classes or 0)


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Reshaped, or outputs of (n, 1) and targets of (n,) would be broadcast to (n, n).
    return nn.functional.mse_loss(outputs.reshape(targets.shape), targets)


def _checked(data: Data, name: str) -> Examples:
    with _blamed(f"The data of {name} cannot be used"):
        if not len(examples := as_examples(data)):
            raise ValueError("it is empty")
        return examples


@contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {describe(error)}") from error
