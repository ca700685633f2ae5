"""From a user's records to a batch: inputs and targets, each a tensor or a nest of tensors."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.data import default_collate

Nest = Any  # a tensor, or tuples, lists and dicts of them
Batch = tuple[Nest, Nest]
Collate = Callable[[list[Any]], Any]

TARGET_COLUMNS = ("label", "labels", "target", "targets", "y")  # the first that a row has counts
_NUMBERS = (int, float, complex, np.number, np.bool_)


@dataclass(frozen=True)
class Reader:
    """How one task's records become batches.

    double: the model has float64 weights, so its data keeps that precision.
    """

    collate: Collate | None = None
    double: bool = False

    def batch(self, records: list[Any]) -> Batch:
        if self.collate:
            inputs, targets = split(self.collate(records), "what `collate` returns")
            return self.typed(inputs, np.array(targets) if _is_numbers(targets) else targets)
        pairs = [_stackable(split(record, "a record")) for record in records]
        try:
            return self.typed(*default_collate(pairs))
        except RuntimeError as error:
            raise ValueError(
                f"its records cannot be stacked ({error}). If they vary in length, pad them in "
                "Task(collate=...)"
            ) from error

    def columns(self, inputs: Any, targets: Any) -> Batch:
        """Convert a whole data set, whose arrays have a row for each record."""
        sides = _nested(inputs), _nested(targets)
        counts = [sorted({len(leaf) for leaf in tree_leaves(side)}) for side in sides]
        if counts[0] != counts[1] or len(counts[0]) != 1:
            if isinstance(inputs, tuple) and len(inputs) == len(targets) > 0:  # from `zip(*pairs)`
                return self.columns(list(inputs), list(targets))
            found = [" or ".join(map(str, each)) for each in counts]
            raise ValueError(f"it has {found[0]} inputs and {found[1]} targets")
        inputs, targets = self.typed(*sides)
        is_flag = isinstance(targets, Tensor) and targets.dtype == torch.bool
        return inputs, targets.long() if is_flag else targets

    def typed(self, inputs: Nest, targets: Nest) -> Batch:
        """Give arrays the types that models and losses take. No shape changes."""

        def typed(value: Any) -> Any:
            if isinstance(value, Mapping):  # such as a tokenizer's BatchEncoding
                return tree_map(typed, dict(value))
            is_array = isinstance(value, Tensor | np.ndarray)
            return as_tensor(value, self.double) if is_array else value

        def label(value: Any) -> Any:
            if not isinstance(value := typed(value), Tensor):
                return value
            is_whole = not (value.is_floating_point() or value.is_complex())
            return value.long() if is_whole and value.dtype != torch.bool else value

        return tree_map(typed, inputs), tree_map(label, targets)

    def __reduce__(self) -> tuple[Any, ...]:
        """Collected records travel with their reader, whose `collate` may well be a lambda."""
        import cloudpickle  # which a real node does not have

        return _unpickled, (cloudpickle.dumps(self.collate), self.double)


def _unpickled(collate: bytes, double: bool) -> Reader:
    return Reader(pickle.loads(collate), double)


def split(whole: Any, subject: str) -> Batch:
    """Tell the inputs from the targets, which come last or lie in a column of a usual name."""
    if isinstance(whole, Mapping):
        if (name := next((each for each in TARGET_COLUMNS if each in whole), None)) is None:
            raise ValueError(
                f"{subject} has the columns {', '.join(map(str, whole))}, and none is named "
                f"{', '.join(TARGET_COLUMNS)}. Rename the targets' column, or return (inputs, "
                "targets) from Task(collate=...)"
            )
        return {key: value for key, value in whole.items() if key != name}, whole[name]
    if not isinstance(whole, tuple | list) or len(whole) < 2:
        raise ValueError(
            f"{subject} must be a pair of inputs and targets, or a dict of columns, but is a "
            f"{type(whole).__name__}"
        )
    return whole[0] if len(whole) == 2 else tuple(whole[:-1]), whole[-1]


def as_tensor(values: Any, double: bool = False) -> Tensor:
    """Convert to a tensor, and NumPy's double precision to the single that most models use."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    return tensor.float() if tensor.dtype == torch.float64 and not double else tensor


def tensors_in(nest: Nest) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def mapped(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Do as `tree_map` does, without its cost for the usual single tensor."""
    if isinstance(nest, Tensor):
        return function(nest, *others)
    return tree_map(function, nest, *others, is_leaf=lambda node: isinstance(node, PackedSequence))


def moved(nest: Nest, device: torch.device) -> Nest:
    return mapped(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, nest)


def _stackable(value: Any) -> Any:
    """Prepare part of a record for torch's collation, which would transpose a list of numbers."""
    if isinstance(value, (Tensor, np.ndarray, *_NUMBERS)):
        return value
    if _is_numbers(value):
        return np.array(value)
    if isinstance(value, Image):
        return _pixels(value)
    if isinstance(value, Mapping):
        return {key: _stackable(each) for key, each in value.items() if not _is_text(each)}
    if isinstance(value, tuple | list):
        parts = list(map(_stackable, value))
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if hasattr(value, "__array__"):
        return np.array(value)
    raise ValueError(
        f"a record holds a {type(value).__name__} where numbers should be. Convert it in the "
        "Dataset, or in Task(collate=...)"
    )


def _pixels(image: Image) -> Tensor:
    """Return channels, height and width. Bytes are scaled to lie between 0 and 1."""
    values = np.atleast_3d(np.array(image.convert("RGB") if image.mode == "P" else image))
    scale = 255 if values.dtype == np.uint8 else 1
    return torch.from_numpy(values.astype(np.float32) / scale).permute(2, 0, 1)


def _is_numbers(value: Any) -> bool:
    """Tell whether a value is a list of numbers, or of such lists."""
    return isinstance(value, list) and (
        not value or isinstance(value[0], _NUMBERS) or _is_numbers(value[0])
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, list) and value:
        return _is_text(value[0])
    return value is None or isinstance(value, str | bytes)


def _nested(side: Any) -> Nest:
    """Return arrays in the tuples and dicts that hold them. A list is an array's rows."""
    if isinstance(side, Mapping):
        return {key: _nested(each) for key, each in side.items()}
    if isinstance(side, tuple) and side and all(map(_has_rows, side)):
        parts = list(map(_nested, side))
        return type(side)(*parts) if hasattr(side, "_fields") else tuple(parts)
    try:
        return as_tensor(side, double=True)
    except ValueError as error:
        raise ValueError(
            f"its records make no array ({error}). If they vary in length, pad them in "
            "Task(collate=...)"
        ) from error


def _has_rows(value: Any) -> bool:
    return isinstance(value, Mapping | Sequence) or getattr(value, "ndim", 0) > 0


class Zipped:
    """A tuple or a dict of columns as a Dataset of records, which is what `collate` takes."""

    def __init__(self, columns: Any) -> None:
        self._columns, self._form = tree_flatten(columns, lambda node: isinstance(node, list))
        if len(counts := sorted(set(map(len, self._columns)))) != 1:
            raise ValueError(f"its columns have {' or '.join(map(str, counts))} rows")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: int) -> Any:
        return tree_unflatten([column[row] for column in self._columns], self._form)
