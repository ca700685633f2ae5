"""A learning task, and one way to read its data, whatever holds it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from sojourn.numerics import Ints
from sojourn.privacy.torch_models import preserved, seeded, widened
from sojourn.tasks.batches import (
    Batch,
    Collate,
    Nest,
    Reader,
    Zipped,
    mapped,
    moved,
    split,
    tensors_in,
)
from sojourn.tasks.batches import as_tensor as as_tensor
from sojourn.tasks.drives import Drive

CPU = torch.device("cpu")
PROBED_RECORDS = 16  # read twice, to find out whether a Dataset is random
PROBED_CALLS = 8  # of a loss or a metric, for the same purpose
_SPEED_OPTIONS = ("foreach", "fused", "capturable", "differentiable")  # of torch's optimizers


class Examples(ABC):
    """A data set from which any rows can be drawn as a batch of inputs and targets."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Ints, device: torch.device = CPU) -> Batch: ...

    def tensors(self) -> Batch:
        return self.batch(np.arange(len(self)))

    def all_targets(self) -> Nest:
        rows = np.arange(len(self))
        return _concatenated(
            [self.batch(rows[at : at + 256])[1] for at in range(0, len(rows), 256)]
        )

    def subset(self, rows: Ints) -> "Examples":
        return _Joined([self], rows)

    def sources(self) -> list[Any]:
        """Return the tensors or data sets that hold the records, and perhaps many others."""
        return []


@dataclass(frozen=True)
class Rows(Examples):
    """Some rows of tensors that many vehicles share. Images stay bytes until they are drawn."""

    inputs: Nest
    targets: Nest
    rows: Ints
    pixels: tuple[float, float] | None = None  # mean and deviation to normalise bytes by

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Ints, device: torch.device = CPU) -> Batch:
        index = torch.from_numpy(self.rows[rows])

        def drawn(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, index).to(device)

        inputs = mapped(drawn, self.inputs)
        if self.pixels:
            mean, deviation = self.pixels
            inputs = inputs.float().sub_(255 * mean).div_(255 * deviation)
        return inputs, mapped(drawn, self.targets)

    def all_targets(self) -> Nest:
        return mapped(lambda tensor: tensor[self.rows], self.targets)

    def subset(self, rows: Ints) -> Self:
        return replace(self, rows=self.rows[rows])

    def sources(self) -> list[Any]:
        return tensors_in((self.inputs, self.targets))


@dataclass(frozen=True)
class _Items(Examples):
    """A torch Dataset, read on each draw, so that its augmentation stays random."""

    dataset: Any
    reader: Reader

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: Ints, device: torch.device = CPU) -> Batch:
        return _collated(self.reader, [self.dataset[row] for row in rows.tolist()], device)

    def sources(self) -> list[Any]:
        whole = self.dataset.dataset if isinstance(self.dataset, Subset) else self.dataset
        return [whole, self.reader]


def _collated(reader: Reader, records: list[Any], device: torch.device) -> Batch:
    inputs, targets = reader.batch(records)
    return moved(inputs, device), moved(targets, device)


@dataclass(frozen=True)
class _Joined(Examples):
    """Some rows of several parts, which are counted through from the first to the last."""

    parts: Sequence[Examples]
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Ints, device: torch.device = CPU) -> Batch:
        starts, rows = np.cumsum([0, *map(len, self.parts)]), self.rows[rows]
        owners = np.searchsorted(starts, rows, side="right") - 1
        parts: list[Any] = [self.parts[owner] for owner in owners]
        if all(isinstance(part, _Items) for part in parts):  # so that they are padded alike
            places = zip(parts, (rows - starts[owners]).tolist(), strict=True)
            return _collated(parts[0].reader, [part.dataset[row] for part, row in places], device)
        drawn = [
            self.parts[i].batch(rows[owners == i] - starts[i], device) for i in np.unique(owners)
        ]
        order = np.argsort(np.argsort(owners, kind="stable"))
        inputs, targets = mapped(lambda tensor: tensor[order], _concatenated(drawn))
        return inputs, targets

    def subset(self, rows: Ints) -> Self:
        return replace(self, rows=self.rows[rows])

    def sources(self) -> list[Any]:
        return [source for part in self.parts for source in part.sources()]


def join(parts: Sequence[Examples]) -> Examples:
    """Return the records of all parts, in order. Rows become Rows, which are quick to draw."""
    count, first = sum(map(len, parts)), parts[0]
    if len(parts) == 1:
        return first
    alike = [p for p in parts if isinstance(p, Rows) and p.pixels == getattr(first, "pixels", 0)]
    if len(alike) < len(parts):
        pieces, rows = list[Examples](), []
        for part in parts:  # flat, however often a vehicle's records are joined
            inner = part if isinstance(part, _Joined) else _Joined([part], np.arange(len(part)))
            rows.append(inner.rows + sum(map(len, pieces)))
            pieces += inner.parts
        return _Joined(pieces, np.concatenate(rows))
    if len({tuple(map(id, part.sources())) for part in alike}) == 1:
        return replace(alike[0], rows=np.concatenate([part.rows for part in alike]))
    inputs, targets = _concatenated([replace(part, pixels=None).tensors() for part in alike])
    return Rows(inputs, targets, np.arange(count), alike[0].pixels)


def _concatenated(nests: Sequence[Nest]) -> Nest:
    return mapped(lambda *parts: torch.cat(parts), *nests)


Data = Examples | Dataset[Any] | tuple[Any, ...] | Mapping[str, Any]


def as_examples(data: Data, reader: Reader = Reader()) -> Examples:  # noqa: B008
    if isinstance(data, Examples):
        return data
    if isinstance(data, DataLoader):
        raise ValueError(
            "it is a DataLoader. Give its `dataset`, and its `collate_fn` as `collate`"
        )
    if isinstance(data, TensorDataset) and not reader.collate:
        data = data.tensors
    if not isinstance(data, tuple | Mapping):
        return _Items(data, reader)
    if reader.collate:
        return _Items(Zipped(dict(data) if isinstance(data, Mapping) else data), reader)
    inputs, targets = reader.columns(*split(data, "it"))
    return Rows(inputs, targets, np.arange(len(tensors_in(targets)[0])))


Measure = Callable[[Nest, Nest], Tensor | float]  # of outputs and targets


@dataclass(frozen=True)
class Task:
    """What a fleet learns: a model, its data, and how it is trained and measured.

    Data is a pair of inputs and targets, or a Dataset of such pairs or of dicts with a `label`.
    Inputs, targets and the model's outputs may be tensors, or tuples and dicts of them.

    model: makes a new model.
    vehicles: each vehicle's data. The length is the fleet's size.
    test: the data for reported scores. Without `validation`, the rate is searched on it too.
    validation: public data, which the server and DHM may decide on.
    loss: by default cross-entropy for class labels, and else the mean squared error.
    optimizer: makes an optimizer from the parameters. By default, SGD with the `train` settings.
    metrics: by name, each taken on the whole test set. They replace the default, `accuracy`.
    collect: returns the records that a vehicle gets on a Drive, or None. With it, `vehicles` may
        be left out, and so may `test` and `validation`, which then come from held-out trips.
    collate: makes a batch from a list of records, as a DataLoader's `collate_fn` does.
    equal_records: whether collected records with equal values are the `same` one, which only its
        first holder keeps, or `distinct` observations. DP needs to know if there are many.
    """

    model: Callable[[], nn.Module]
    vehicles: Sequence[Data] = ()
    test: Data | None = None
    validation: Data | None = None
    loss: Callable[[Nest, Nest], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter]], optim.Optimizer] | None = None
    metrics: Mapping[str, Measure] | None = None
    collect: Callable[[Drive], Data | None] | None = None
    collate: Collate | None = None
    equal_records: Literal["same", "distinct"] | None = None


@dataclass(frozen=True)
class BuiltInTask(Task):
    """A task that Sojourn has made itself.

    notices: what its user should know about the data.
    metadata: what is stored with the model, such as the names of its classes.
    reported_loss: the loss in the user's units, where training uses a scaled one.
    """

    notices: Sequence[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    reported_loss: Measure | None = None


def digest_tensors(tensors: Iterable[Tensor]) -> bytes:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        values = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
        flat = values.as_strided([values.numel()], [1])  # with one value or none, any stride passes
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()


def digest_data(parts: Iterable[Examples]) -> bytes:
    """Return a digest by which a resumed run notices that its data has changed."""
    state, shared = hashlib.sha256(), dict[tuple[int, ...], bytes]()
    for part in parts:
        state.update(len(part).to_bytes(8))
        if isinstance(part, Rows):
            if (key := tuple(map(id, part.sources()))) not in shared:
                shared[key] = digest_tensors(part.sources())
            state.update(shared[key] + part.rows.tobytes())
        else:
            state.update(_digest_dataset(part))
    return state.digest()


def record_digests(data: Examples) -> Iterator[bytes]:
    """Yield a digest of each record, which is the same under any random augmentation."""
    for row in range(len(data)):
        if isinstance(data, Rows):
            yield digest_tensors(tensor[data.rows[row]] for tensor in data.sources())
        else:
            yield _digest_rows(data, range(row, row + 1), [0, 1])


def is_random(data: Examples, rows: Ints) -> bool:
    """Tell whether reading these records draws random numbers, or gives other inputs each time."""
    if isinstance(data, Rows):
        return False
    with seeded(CPU) as has_drawn:
        first, second = (digest_tensors(tensors_in(data.batch(rows)[0])) for _ in range(2))
        return has_drawn() or first != second


def _digest_dataset(data: Examples) -> bytes:
    """Seed the augmentation, and leave out inputs or targets that stay random even so."""
    probe = partial(_digest_rows, data, range(min(len(data), PROBED_RECORDS)))
    steady = [side for side in (0, 1) if probe([side]) == probe([side])]
    return _digest_rows(data, range(len(data)), steady)


def _digest_rows(data: Examples, rows: range, sides: list[int]) -> bytes:
    def tensors() -> Iterator[Tensor]:
        for row in rows:
            try:
                record = data.batch(np.array([row]))
            except Exception:  # training leaves such a record out too
                continue
            for leaf in tree_leaves([record[side] for side in sides]):
                if isinstance(leaf, str | int | float):  # as `collate` may return
                    leaf = torch.tensor(list(repr(leaf).encode()))
                if isinstance(leaf, Tensor):
                    yield leaf

    with seeded(CPU):
        return digest_tensors(tensors())


def optimizer_settings(optimizer: optim.Optimizer) -> list[Any]:
    """Return its kind and its numeric settings, but no zeros, since a new torch may add some."""
    settings: list[Any] = [type(optimizer).__name__]
    for index, group in enumerate(optimizer.param_groups):
        for name in sorted(group.keys() - {"params", *_SPEED_OPTIONS}):
            leaves = tree_leaves(group[name])
            numbers = [n for n in leaves if isinstance(n, int | float | np.number | Tensor)]
            values = [value for each in numbers for value in torch.as_tensor(each).flatten()]
            if any(values):
                settings.append((index, name, [f"{float(value):.6g}" for value in values]))
    return settings


def dropout_rates(model: nn.Module) -> list[str]:
    """Return the rates that the layers keep as `p`, or under a name such as `dropout`."""
    return [
        f"{value:.6g}"
        for layer in model.modules()
        for name, value in sorted(vars(layer).items())
        if (name == "p" or "drop" in name) and isinstance(value, float) and value
    ]


def made_up_scores(measure: Measure, outputs: Nest, targets: Nest) -> list[str]:
    """Return what a measure gives for fixed probabilities and logits, shaped like `outputs`.

    Scores are rounded so that machines agree. One that fails, or stays random, is left empty.
    """

    def made_up(like: Tensor, low: float, high: float) -> Tensor:
        shares = (torch.arange(like.numel()).remainder(1009) ** 2 * 31 % 1009 + 0.5) / 1009
        values = (low + (high - low) * shares).reshape(like.shape)
        if like.dtype == torch.float64:
            return values.double()
        return values if like.is_floating_point() else torch.zeros_like(like, device=CPU)

    def score(low: float, high: float) -> str:
        fixed = tree_map_only(Tensor, partial(made_up, low=low, high=high), outputs)
        try:
            with preserved(measure), seeded(CPU):
                copies = tree_map_only(Tensor, lambda each: widened(each).clone(), targets)
                return repr(float(measure(fixed, copies)))
        except Exception:
            return ""

    found = [{score(*span) for _ in range(PROBED_CALLS)} for span in ((0, 1), (-3, 3))]
    steady = [each.pop() if len(each) == 1 else "" for each in found]
    return [each and f"{round(float(each), 7) + 0.0:.4g}" for each in steady]
