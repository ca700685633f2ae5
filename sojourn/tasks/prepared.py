"""A Task made ready to run: its defaults filled in, its model tried out, loaded and scored."""

import hashlib
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sojourn.config.plugins import describe
from sojourn.errors import InputError, RefusedError
from sojourn.numerics import Ints
from sojourn.privacy.torch_models import (
    frozen_layers,
    preserved,
    seeded,
    start_training,
    widened,
    with_master_weights,
)
from sojourn.protocol.weights import pack, view
from sojourn.tasks import calling, measures
from sojourn.tasks.batches import Batch, Nest, Reader, moved, tensors_in
from sojourn.tasks.frozen import Frozen, as_real, untrained, written
from sojourn.tasks.measures import Accuracy
from sojourn.tasks.task import (
    CPU,
    PROBED_RECORDS,
    BuiltInTask,
    Data,
    Examples,
    Measure,
    Rows,
    Task,
    as_examples,
    digest_tensors,
    dropout_rates,
    made_up_scores,
    optimizer_settings,
)

if TYPE_CHECKING:
    from sojourn.privacy.verification import Method

EVALUATION_BATCH = 250  # small enough to stay in the processor's cache
TRIAL_RECORDS, OUTLIER_SCALE = 4, 100
MAX_LABEL_WIDTH = 1000  # a wider target is taken for an image or a sequence
# A metric cannot take these names, which are the other columns of rounds.csv.
RESERVED_NAMES = ("round", "virtual_s", "wall_s", "scheduled", "delivered", "loss", "private_steps")

log = logging.getLogger("flwr.sojourn")


class PreparedTask:
    """A Task whose model is built and is known to fit its data.

    If it is `private`, the vehicles' records shape nothing, and no single one can stop the start.
    """

    validation: Examples | None

    def __init__(self, task: Task, seed: int, private: bool = False) -> None:
        self._private, self.collates = private, task.collate is not None
        self._ignored_labels: set[int] = set()
        self.method: Method | None = None  # of DP-SGD, once it is chosen
        self.optimizer = partial(with_master_weights, task.optimizer) if task.optimizer else None
        with blamed("The task cannot make its model"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = _made_model(task)
            self.frozen = frozen_layers(self.model)
            self.model.eval()
            trial_name = self._read(task)
            # Lazy layers draw their weights on the first call, which must be seeded too.
            with blamed(f"The model does not fit the data of {trial_name}"), torch.no_grad():
                inputs, targets = self.trial_data.batch(np.zeros(2, np.int64))
                outputs, self.unused_columns = calling.fit(self.model, inputs)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError("The task's model has no weight to train: all of them are frozen.")
        self._squeezes = self._squeezes_a_single_record(outputs)
        self.loss = measures.choose_loss(task.loss, outputs, targets)
        self.classes = measures.count_classes(self.loss, outputs, targets, 2)
        self._accuracy = Accuracy(self.classes or 0, measures.ignore_index_of(self.loss))
        self._reported = task.reported_loss if isinstance(task, BuiltInTask) else None
        self.metrics: dict[str, Measure] = {"accuracy": self._accuracy} if self.classes else {}
        self.metrics = self.metrics if task.metrics is None else dict(task.metrics)
        if taken := [name for name in self.metrics if name in RESERVED_NAMES]:
            raise InputError(
                f"The task has a metric named {taken[0]!r}, but rounds.csv has a column of that "
                f"name already. Give it a name other than {', '.join(RESERVED_NAMES)}."
            )
        self.move_measures(CPU)  # an earlier run of the same task may have moved them
        self._try_out()

    def _read(self, task: Task) -> str:
        """Take in the task's data, and return the name of the part that is tried first."""
        checked = partial(_checked, _reader(task, self.model))
        self.vehicles = [
            checked(data, f"vehicle {i}", may_be_empty=True) for i, data in enumerate(task.vehicles)
        ]
        if not self.vehicles:
            raise InputError("The task has no vehicles.")
        if task.test is None:
            raise InputError("The task has no test data. Give it `test`, or `collect`.")
        if not (self._private or task.collect or any(self.vehicles)):
            raise InputError("None of the task's vehicles has any data.")
        self.test, self.validation = checked(task.test, "the test set"), None
        if task.validation is not None:
            self.validation = checked(task.validation, "the validation set")
        holders = () if self._private else (i for i, data in enumerate(self.vehicles) if data)
        first = next(iter(holders), None)
        self.trial_data = self.test if first is None else self.vehicles[first]
        return "the test set" if first is None else f"vehicle {first}"

    def _squeezes_a_single_record(self, outputs_of_two: Nest) -> bool:
        with suppress(Exception), preserved(self.model), seeded(CPU), torch.no_grad():
            outputs = self.model(self.trial_data.batch(np.zeros(1, np.int64))[0])
            ranks = [[t.ndim for t in tensors_in(each)] for each in (outputs, outputs_of_two)]
            return ranks[0] != ranks[1]
        return True

    def start_training(self) -> None:
        """Put the model in train mode, except for the layers that the user has frozen."""
        start_training(self.model, self.frozen)

    def constants(self, has_own_trainer: bool) -> set[str]:
        """Return the entries of the model's state that training never changes."""
        if self._private:  # DP-SGD undoes whatever a pass writes
            return untrained(self.model)

        def passes() -> None:
            inputs, targets = self.trial_batch()
            for scale in (1, OUTLIER_SCALE, -OUTLIER_SCALE):  # to set off a running extreme
                scaled = tree_map_only(_is_float, partial(torch.mul, other=scale), inputs)
                with suppress(Exception):
                    self.loss(self.model(scaled), targets).backward()
            self.model.zero_grad()

        self.start_training()
        with preserved(self.loss):
            return untrained(self.model) - written(self.model, passes, has_own_trainer)

    def trial_batch(self) -> Batch:
        """Return a few public records, without a draw from the run's random streams."""
        with seeded(CPU):
            return self.test.batch(np.linspace(0, len(self.test) - 1, TRIAL_RECORDS).astype(int))

    def move_measures(self, device: torch.device) -> None:
        self.loss = measures.on_device(self.loss, device)
        self.metrics = {
            name: measures.on_device(each, device) for name, each in self.metrics.items()
        }

    @cached_property
    def label_counts(self) -> Ints | None:
        """The true count of each label, with a row for each vehicle."""
        return None if self.classes is None else np.array([*map(self.labels_in, self.vehicles)])

    def labels_in(self, data: Examples) -> Ints:
        """Count each label in a vehicle's data."""
        if not data:
            return np.zeros(self.classes or 0, np.int64)
        return self._count_usable_labels(data) if self._private else self._count_labels(data)

    @cached_property
    def public_counts(self) -> Ints:
        """The count of each label in the validation data, or zeros if there is no such data."""
        if not self.validation:
            return np.zeros(self.classes or 0, np.int64)
        return self._count_labels(self.validation)

    @torch.no_grad()
    def evaluate(
        self, data: Examples, device: torch.device, only_loss: bool = False
    ) -> dict[str, float]:
        """Return the loss and the metrics on the data."""
        self.move_measures(device)
        named = {"loss": self._reported or self.loss, **({} if only_loss else self.metrics)}
        batches = self._evaluation_batches(len(data))
        return measures.scores(self.model.eval(), named, data, batches, device)

    def _evaluation_batches(self, count: int) -> list[Ints]:
        starts = range(EVALUATION_BATCH, count - self._squeezes, EVALUATION_BATCH)
        return list(map(self.batchable, np.split(np.arange(count), starts)))

    def batchable(self, rows: Ints) -> Ints:
        """Take a lone record twice if the model would squeeze the batch's dimension away."""
        return np.repeat(rows, 2) if self._squeezes and len(rows) == 1 else rows

    @torch.no_grad()
    def training_digest(self, device: torch.device = CPU) -> bytes:
        """Return what tells this way of training from another, whatever file has set it.

        It covers the optimizer, dropout, the loss and the metrics. The model is on `device`.
        """
        self.move_measures(CPU)
        found: list[Any] = [dropout_rates(self.model), sorted(self.metrics)]
        taken = [self.loss, *(self.metrics[name] for name in sorted(self.metrics))]
        with preserved(self.model), seeded(device):
            if self.optimizer:
                trained = [p for p in self.model.parameters() if p.requires_grad]
                found += optimizer_settings(self.optimizer(trained))
            if own := [each for each in taken if not measures.is_default(each)]:
                inputs, targets = _varied_batch(self.test)
                again = _varied_batch(self.test)[1]
                if digest_tensors(tensors_in(targets)) == digest_tensors(tensors_in(again)):
                    outputs = self.model.eval()(moved(inputs, device))
                    found += [made_up_scores(each, outputs, targets) for each in own]
        return hashlib.sha256(repr(found).encode()).digest()

    def _try_out(self) -> None:
        named = {f"vehicle {index}": data for index, data in enumerate(self.vehicles) if data}
        public = {"the test set": self.test}
        public |= {"the validation set": self.validation} if self.validation else {}
        tried: set[Any] = set()
        for name, data in (named | public).items():
            with blamed(f"The model does not fit the data of {name}"):
                if self._private and name not in public:
                    self._try_any_record(data, tried)
                    continue
                if self.classes:
                    self._count_labels(data)
                elif not isinstance(data, Rows):  # records of varying length show only together
                    count = len(data) if name in public else min(len(data), PROBED_RECORDS)
                    for rows in self._evaluation_batches(count):
                        data.batch(rows)
                self._try_record(data, 0, tried)
        # On all of the data, since a metric such as the AUC may fail on a part of it.
        if any(not isinstance(measure, Accuracy) for measure in self.metrics.values()):
            for name, data in public.items():
                with blamed(f"The metrics cannot be taken on {name}"), preserved(self.model):
                    self.evaluate(data, CPU)
        self.model.zero_grad()
        if self.optimizer:
            with blamed("The task cannot make its optimizer"):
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
        if (form := tuple((t.shape, t.dtype) for t in tensors_in((inputs, targets)))) in tried:
            return
        with preserved(self.model, self.loss), warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # torch would broadcast them
            self.loss(self.model(inputs), targets).backward()
        tried.add(form)

    def _count_usable_labels(self, data: Examples) -> Ints:
        labels = np.array(_readable_labels(data), np.int64)
        counted = self._accuracy.counts(labels)
        if np.count_nonzero(counted | (labels == self._accuracy.ignored)) < len(data):
            log.warning("A vehicle has records without a usable label. DP-SGD leaves them out.")
        return np.bincount(labels[counted], minlength=self.classes or 0)

    def _count_labels(self, data: Examples) -> Ints:
        labels = data.all_targets().flatten().numpy()
        counted = self._accuracy.counts(labels)
        _, firsts = np.unique(labels, return_index=True)
        if not all(counted[row] or self._is_ignored(data, row) for row in firsts):
            has_one_logit = self.loss is measures.logistic_loss
            raise ValueError(
                f"labels run from {labels.min()} to {labels.max()}, for "
                + (
                    "one output. For regression, make them floats"
                    if has_one_logit
                    else f"{self.classes} outputs"
                )
            )
        return np.bincount(labels[counted], minlength=self.classes or 0)

    def _is_ignored(self, data: Examples, row: int) -> bool:
        """Tell whether the loss passes over this record's label, as for an `ignore_index`."""
        inputs, targets = data.batch(np.full(2, row))
        if (label := int(targets.flatten()[0])) not in self._ignored_labels:
            with suppress(Exception), preserved(self.model, self.loss), torch.enable_grad():
                logits = measures.logits_of(outputs := self.model(inputs))
                if (
                    not torch.autograd.grad(self.loss(outputs, targets), logits)[0]
                    .nan_to_num()
                    .any()
                ):
                    self._ignored_labels.add(label)
        return label in self._ignored_labels


def readable(task: Task) -> Task:
    """Return the task with all that it holds or collects as Examples, for a `Collection`."""
    if isinstance(task, BuiltInTask) or (collect := task.collect) is None:
        return task
    with blamed("The task cannot make its model"), torch.random.fork_rng(devices=[]):
        read = partial(_examples_or_none, reader=_reader(task, task.model()))
    with blamed("The task's data cannot be used"):
        return replace(
            task,
            vehicles=list(map(read, task.vehicles)),
            test=read(task.test),
            validation=read(task.validation),
            collect=lambda drive: read(collect(drive)),
        )


def _examples_or_none(data: Data | None, reader: Reader) -> Any:
    return None if data is None else as_examples(data, reader)


def _reader(task: Task, model: nn.Module) -> Reader:
    return Reader(task.collate, any(p.dtype == torch.float64 for p in model.parameters()))


def _made_model(task: Task) -> nn.Module:
    if isinstance(task.model, nn.Module):
        raise InputError("The task's `model` must make a model. Give the class, or a function.")
    model = task.model()
    for hook in model._state_dict_hooks.values():
        if isinstance(hook, Frozen):  # the function has given this very model to an earlier run
            hook.hidden = False
    return model


def _readable_labels(data: Examples) -> list[int]:
    """Return one label for each record that has one, whatever is wrong with the others."""

    def as_labels(targets: Tensor, records: int) -> list[int]:
        if targets.numel() != records or targets.is_floating_point():
            raise ValueError("the targets are no class labels")
        return targets.flatten().tolist()

    if isinstance(data, Rows):
        with suppress(Exception):
            return as_labels(data.all_targets(), len(data))
    labels = []
    for row in range(len(data)):
        with suppress(Exception):
            labels += as_labels(data.batch(np.array([row]))[1], 1)
    return labels


def _varied_batch(data: Examples) -> Batch:
    """Return a batch from all over the data, in which even a rare class takes part."""

    def spread(rows: Ints) -> Ints:
        return rows[:: math.ceil(2 * len(rows) / EVALUATION_BATCH)]

    with seeded(CPU):
        rows = spread(np.arange(len(data)))
        first = data.batch(rows[:1])[1]
        if isinstance(first, Tensor) and first.numel() <= MAX_LABEL_WIDTH:
            with suppress(RuntimeError):  # targets of varying length make no table
                if len(targets := widened(data.all_targets()).numpy()) == len(data):
                    firsts = np.unique(targets, return_index=True, axis=0)[1]
                    rows = np.concatenate([rows, spread(firsts)])
        return data.batch(rows)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _checked(reader: Reader, data: Data, name: str, may_be_empty: bool = False) -> Examples:
    with blamed(f"The data of {name} cannot be used"):
        if not len(examples := as_examples(data, reader)) and not may_be_empty:
            raise ValueError("it is empty")
        return examples


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn an error in a user's code into an InputError that begins with `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {describe(error)}") from error


def to_arrays(model: nn.Module, received: ArrayRecord | None = None) -> ArrayRecord:
    """Return what travels of the model. bfloat16 goes as float32, and a complex number as two.

    received: the arrays that the model was loaded from. Frozen ones among them go back as they
        came, and so does what bfloat16 has rounded away, so that the server's small steps add up.
    """
    arrays = ArrayRecord(dict(received or {}))
    for name, tensor in model.state_dict().items():
        values = as_real(tensor)
        if values.dtype == torch.bfloat16:
            values = values.float().cpu()
            if received:
                sent = torch.tensor(view(received[name]))
                values += sent - sent.bfloat16()
        arrays[name] = pack(values.numpy(force=True))
    return arrays


def load_arrays(model: nn.Module, arrays: ArrayRecord) -> None:
    for name, tensor in model.state_dict().items():
        values = as_real(tensor)
        if name not in arrays or tuple(arrays[name].shape) != values.shape:
            raise RefusedError(
                f"its model trains {name!r} of shape {tuple(tensor.shape)}, unlike the server's"
            )
        if values.is_cpu and values.dtype != torch.bfloat16:
            values.numpy()[...] = view(arrays[name])
        else:
            values.copy_(torch.tensor(view(arrays[name])))
