"""A Task made ready to run: its defaults filled in, its model tried out, loaded and scored."""

import hashlib
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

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
from sojourn.tasks.frozen import as_real, untrained, written
from sojourn.tasks.task import (
    CPU,
    BuiltInTask,
    Data,
    Examples,
    Measure,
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
MAX_MEMORY_SHARE = 0.5  # for the outputs, since a measure needs room to work in
# A metric cannot take these names, which are the other columns of rounds.csv.
RESERVED_NAMES = ("round", "virtual_s", "wall_s", "scheduled", "delivered", "loss", "private_steps")
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_PLAIN_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCEWithLogitsLoss)

log = logging.getLogger("flwr.sojourn")


class PreparedTask:
    """A Task whose model is built and is known to fit its data.

    If it is `private`, the vehicles' records shape nothing, and no single one can stop the start.
    """

    def __init__(self, task: Task, seed: int, private: bool = False) -> None:
        self._private = private
        self.method: Method | None = None  # of DP-SGD, once it is chosen
        self.vehicles = [
            _checked(data, f"vehicle {i}", may_be_empty=True)
            for i, data in enumerate(task.vehicles)
        ]
        if not self.vehicles:
            raise InputError("The task has no vehicles.")
        if task.test is None:
            raise InputError("The task has no test data. Give it `test`, or `collect`.")
        if not (private or task.collect or any(self.vehicles)):
            raise InputError("None of the task's vehicles has any data.")
        self.test = _checked(task.test, "the test set")
        self.validation = None
        if task.validation is not None:
            self.validation = _checked(task.validation, "the validation set")
        self.optimizer = partial(with_master_weights, task.optimizer) if task.optimizer else None
        holders = () if private else (i for i, data in enumerate(self.vehicles) if data)
        first = next(iter(holders), None)
        self.trial_data = self.test if first is None else self.vehicles[first]
        trial_name = "the test set" if first is None else f"vehicle {first}"
        with blamed("The task cannot make its model"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = task.model()
            self.frozen = frozen_layers(self.model)
            self.model.eval()
            # Lazy layers draw their weights on the first call, which must be seeded too.
            with blamed(f"The model does not fit the data of {trial_name}"), torch.no_grad():
                inputs, targets = self.trial_data.batch(np.zeros(2, np.int64))
                outputs = self.model(inputs)
        labelled = not targets.is_floating_point() and isinstance(outputs, Tensor)
        self.classes = None
        if labelled and targets.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1:
            self.classes = int(outputs.shape[1])
        self.loss = task.loss or (nn.functional.cross_entropy if labelled else squared_error)
        self._reported = task.reported_loss if isinstance(task, BuiltInTask) else None
        self.metrics: dict[str, Measure] = {"accuracy": accuracy} if self.classes else {}
        self.metrics = self.metrics if task.metrics is None else dict(task.metrics)
        if taken := [name for name in self.metrics if name in RESERVED_NAMES]:
            raise InputError(
                f"The task has a metric named {taken[0]!r}, but rounds.csv has a column of that "
                f"name already. Give it a name other than {', '.join(RESERVED_NAMES)}."
            )
        self.move_measures(CPU)  # an earlier run of the same task may have moved them
        self._try_out()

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

    def trial_batch(self) -> tuple[Any, Any]:
        """Return a few public records, without a draw from the run's random streams."""
        with seeded(CPU):
            return self.test.batch(np.linspace(0, len(self.test) - 1, TRIAL_RECORDS).astype(int))

    def move_measures(self, device: torch.device) -> None:
        self.loss = _moved(self.loss, device)
        self.metrics = {name: _moved(each, device) for name, each in self.metrics.items()}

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
        self, data: Examples, device: torch.device, max_examples: float = math.inf
    ) -> dict[str, float]:
        """Return the loss and the metrics on the data, or on its first `max_examples`."""
        self.move_measures(device)
        model, measures = self.model.eval(), {"loss": self._reported or self.loss, **self.metrics}
        count = int(min(len(data), max_examples))
        batches = np.split(np.arange(count), range(EVALUATION_BATCH, count, EVALUATION_BATCH))
        if not all(map(_is_mean, measures.values())):
            outputs, targets = _all_outputs(model, data, batches, device)
            return {name: float(measure(outputs, targets)) for name, measure in measures.items()}
        sums, weights = dict.fromkeys(measures, 0.0), dict.fromkeys(measures, 0.0)
        for rows in batches:
            inputs, targets = data.batch(rows, device)
            outputs = model(inputs)
            for name, measure in measures.items():
                if weight := _denominator(measure, targets):
                    sums[name] += float(measure(outputs, targets)) * weight
                    weights[name] += weight
        return {name: sums[name] / (weights[name] or math.nan) for name in measures}

    @torch.no_grad()
    def training_digest(self, device: torch.device = CPU) -> bytes:
        """Return what tells this way of training from another, whatever file has set it.

        It covers the optimizer, dropout, the loss and the metrics. The model is on `device`.
        """
        self.move_measures(CPU)
        found: list[Any] = [dropout_rates(self.model), sorted(self.metrics)]
        measures = [self.loss, *(self.metrics[name] for name in sorted(self.metrics))]
        with preserved(self.model), seeded(device):
            if self.optimizer:
                trained = [p for p in self.model.parameters() if p.requires_grad]
                found += optimizer_settings(self.optimizer(trained))
            if own := [each for each in measures if each not in _DEFAULT_MEASURES]:
                inputs, targets = _varied_batch(self.test)
                if digest_tensors([targets]) == digest_tensors([_varied_batch(self.test)[1]]):
                    outputs = self.model.eval()(inputs.to(device))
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
                self._try_record(data, 0, tried)
        # On all of the data, since a metric such as the AUC may fail on a part of it.
        if any(measure is not accuracy for measure in self.metrics.values()):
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


def _varied_batch(data: Examples) -> tuple[Tensor, Tensor]:
    """Return a batch from all over the data, in which even a rare class takes part."""

    def spread(rows: Ints) -> Ints:
        return rows[:: math.ceil(2 * len(rows) / EVALUATION_BATCH)]

    with seeded(CPU):
        rows = spread(np.arange(len(data)))
        if data.batch(rows[:1])[1].numel() <= MAX_LABEL_WIDTH:
            _, firsts = np.unique(widened(data.all_targets()).numpy(), return_index=True, axis=0)
            rows = np.concatenate([rows, spread(firsts)])
        return data.batch(rows)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _checked(data: Data, name: str, may_be_empty: bool = False) -> Examples:
    with blamed(f"The data of {name} cannot be used"):
        if not len(examples := as_examples(data)) and not may_be_empty:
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


def accuracy(outputs: Tensor, targets: Tensor) -> float:
    return int((outputs.argmax(dim=1) == targets).sum()) / targets.numel()


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    # Reshaped, or outputs of (n, 1) and targets of (n,) would be broadcast to (n, n).
    return functional.mse_loss(outputs.reshape(targets.shape), targets)


_DEFAULT_MEASURES = (accuracy, squared_error, functional.cross_entropy)


def _is_mean(measure: Any) -> bool:
    """Tell whether a measure is known to be a mean, which needs no outputs to be kept."""
    if type(measure) in _CLASS_LOSSES + _PLAIN_LOSSES:
        return bool(measure.reduction == "mean")
    return measure in (*_DEFAULT_MEASURES, functional.mse_loss)


def _moved(measure: Any, device: torch.device) -> Any:
    """Return the measure with its tensors, such as class weights, on the device."""
    if isinstance(measure, nn.Module):
        return measure.to(device)
    if type(measure) is partial:
        args, keywords = tree_map_only(
            Tensor, lambda tensor: tensor.to(device), (measure.args, measure.keywords)
        )
        return partial(_moved(measure.func, device), *args, **keywords)
    return measure


def _denominator(measure: Any, targets: Tensor) -> float:
    """Return what a mean over these targets divides by."""
    by_class = measure is functional.cross_entropy or type(measure) in _CLASS_LOSSES
    if not by_class or targets.is_floating_point():
        return targets.numel()
    counted = targets != getattr(measure, "ignore_index", -100)
    if (weight := getattr(measure, "weight", None)) is None:
        return int(counted.sum())
    return float(weight[targets[counted].long()].float().sum())


def _all_outputs(
    model: nn.Module, data: Examples, batches: list[Any], device: torch.device
) -> tuple[Any, Tensor]:
    """Return the outputs and targets of all batches, as if they had been one."""
    count, wholes = sum(map(len, batches)), list[Tensor]()
    for rows in batches:
        inputs, targets = data.batch(rows, device)
        parts, structure = tree_flatten((model(inputs), targets))
        if len(batches) == 1:
            wholes = parts
            break
        if not wholes and all(_has_rows(part, len(rows)) for part in parts):
            wholes = _room_for(parts, len(rows), count)
        slices = [
            whole.unflatten(0, (count, -1))[rows[0] : rows[-1] + 1].flatten(0, 1)
            for whole in wholes
        ]
        if [piece.shape for piece in slices] != [getattr(part, "shape", None) for part in parts]:
            # Such outputs cannot be joined, so the model has to take all examples at once.
            return _all_outputs(model, data, [np.arange(count)], device)
        for piece, part in zip(slices, parts, strict=True):
            piece.copy_(part)
    return tree_unflatten(wholes, structure)  # type: ignore[no-any-return]


def _has_rows(part: Any, examples: int) -> bool:
    return isinstance(part, Tensor) and part.ndim > 0 and len(part) % examples == 0


def _room_for(parts: list[Tensor], examples: int, count: int) -> list[Tensor]:
    size_gb = sum(part.nbytes for part in parts) / examples * count / 1e9
    if size_gb > MAX_MEMORY_SHARE * _memory_gb(parts[0].device):
        raise InputError(
            f"The task's own loss and metrics need the model's outputs for all {count} examples "
            f"at once, and those take {size_gb:.1f} GB. Give it fewer test or validation examples."
        )
    return [part.new_empty(len(part) // examples * count, *part.shape[1:]) for part in parts]


def _memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory / 1e9)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9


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
