"""A Task with its defaults filled in, and proof that its model fits its data."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from sojourn.config.plugins import describe
from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.privacy.torch_models import frozen_layers, preserved, start_training
from sojourn.tasks import evaluation
from sojourn.tasks.evaluation import accuracy, squared_error
from sojourn.tasks.examples import CPU, Data, Examples, as_examples
from sojourn.tasks.state import to_arrays
from sojourn.tasks.task import Measure, Task

if TYPE_CHECKING:
    from sojourn.privacy.verification import Method

log = logging.getLogger("flwr.sojourn")


class PreparedTask:
    """With `private`, the vehicles' records shape nothing, and no single one can stop the start."""

    def __init__(self, task: Task, seed: int, private: bool = False) -> None:
        self._private = private
        self.method: Method | None = None  # of DP-SGD, once it is chosen
        self.vehicles = [
            _checked(data, f"vehicle {i}", may_be_empty=private)
            for i, data in enumerate(task.vehicles)
        ]
        if not self.vehicles:
            raise InputError("The task has no vehicles.")
        self.test = _checked(task.test, "the test set")
        self.validation = None
        if task.validation is not None:
            self.validation = _checked(task.validation, "the validation set")
        self.optimizer = task.optimizer
        self.trial_data = self.test if private else self.vehicles[0]
        trial_name = "the test set" if private else "vehicle 0"
        with _blamed("The task cannot make its model"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = task.model()
            self.frozen = frozen_layers(self.model)
            self.model.eval()
            # Lazy layers draw their weights on the first call, which must be seeded too.
            with _blamed(f"The model does not fit the data of {trial_name}"), torch.no_grad():
                inputs, targets = self.trial_data.batch(np.zeros(2, np.int64))
                outputs = self.model(inputs)
            to_arrays(self.model)
        labelled = not targets.is_floating_point() and isinstance(outputs, Tensor)
        self.classes = None
        if labelled and targets.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1:
            self.classes = int(outputs.shape[1])
        self.loss = task.loss or (nn.functional.cross_entropy if labelled else squared_error)
        self.metrics: dict[str, Measure] = {"accuracy": accuracy} if self.classes else {}
        self.metrics = self.metrics if task.metrics is None else dict(task.metrics)
        self.move_measures(CPU)  # an earlier run of the same task may have moved them
        self._try_out()

    def start_training(self) -> None:
        """Put the model in train mode, except for the layers that the user has frozen."""
        start_training(self.model, self.frozen)

    def move_measures(self, device: torch.device) -> None:
        self.loss = evaluation.moved(self.loss, device)
        self.metrics = {name: evaluation.moved(each, device) for name, each in self.metrics.items()}

    @cached_property
    def label_counts(self) -> Ints | None:
        """A row per vehicle."""
        if self.classes is None:
            return None
        count = self._count_usable_labels if self._private else self._count_labels
        return np.array([count(data) for data in self.vehicles])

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
        self.move_measures(device)
        measures = {"loss": self.loss, **self.metrics}
        return evaluation.scores(self.model.eval(), measures, data, device, most)

    def _try_out(self) -> None:
        named = {f"vehicle {index}": data for index, data in enumerate(self.vehicles)}
        public = {"the test set": self.test}
        public |= {"the validation set": self.validation} if self.validation else {}
        tried: set[Any] = set()
        for name, data in (named | public).items():
            with _blamed(f"The model does not fit the data of {name}"):
                if self._private and name not in public:
                    self._try_any_record(data, tried)
                    continue
                if self.classes:
                    self._count_labels(data)
                self._try_record(data, 0, tried)
        # On all of the data, since a metric such as the AUC may fail on a part of it.
        if any(measure is not accuracy for measure in self.metrics.values()):
            for name, data in public.items():
                with _blamed(f"The metrics cannot be taken on {name}"), preserved(self.model):
                    self.evaluate(data, CPU)
        self.model.zero_grad()
        if self.optimizer:
            with _blamed("The task cannot make its optimizer"):
                self.optimizer([p for p in self.model.parameters() if p.requires_grad])

    def _try_any_record(self, data: Examples, tried: set[Any]) -> None:
        """Fail only if no record fits, since DP-SGD leaves out those that do not."""
        for row in range(len(data) - 1):
            with suppress(Exception):
                self._try_record(data, row, tried)
                return
        if len(data):
            self._try_record(data, len(data) - 1, tried)

    def _try_record(self, data: Examples, row: int, tried: set[Any]) -> None:
        inputs, targets = data.batch(np.full(2, row))
        if (form := (inputs.shape, inputs.dtype, targets.shape, targets.dtype)) not in tried:
            with preserved(self.model, self.loss):
                self.loss(self.model(inputs), targets).backward()
            tried.add(form)

    def _count_usable_labels(self, data: Examples) -> Ints:
        classes = self.classes or 0
        labels = np.array(_readable_labels(data), np.int64)
        labels = labels[(labels >= 0) & (labels < classes)]
        if len(labels) < len(data):
            log.warning("A vehicle has records without a usable label. DP-SGD leaves them out.")
        return np.bincount(labels, minlength=classes)

    def _count_labels(self, data: Examples) -> Ints:
        labels = data.all_targets().numpy()
        if labels.min() < 0 or labels.max() >= (self.classes or 0):
            raise ValueError(
                f"labels run from {labels.min()} to {labels.max()}, for {self.classes} outputs"
            )
        return np.bincount(labels, minlength=self.classes or 0)


def _readable_labels(data: Examples) -> list[int]:
    """Return one label for each record that has one, whatever is wrong with the others."""

    def as_labels(targets: Tensor) -> list[int]:
        if targets.ndim != 1 or targets.is_floating_point():
            raise ValueError("the targets are no class labels")
        return targets.tolist()

    with suppress(Exception):
        return as_labels(data.all_targets())
    labels = []
    for row in range(len(data)):
        with suppress(Exception):
            labels += as_labels(data.batch(np.array([row]))[1])
    return labels


def _checked(data: Data, name: str, may_be_empty: bool = False) -> Examples:
    with _blamed(f"The data of {name} cannot be used"):
        if not len(examples := as_examples(data)) and not may_be_empty:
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
