"""Inputs, targets and outputs that are tensors, or tuples, lists and dictionaries of them."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import _pytree as pytree

Nested: TypeAlias = Any
Batch = tuple[Nested, Nested]  # inputs and targets
Batches = Callable[[NDArray[np.int64]], Batch]  # loads the records of these rows


def tensors(nested: Nested) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def mapped(function: Callable[..., Tensor], nested: Nested, *others: Nested) -> Nested:
    """Apply a function to each tensor, with its counterparts in `others`, and keep the rest."""
    if isinstance(nested, Tensor):
        return function(nested, *others)
    return pytree.tree_map(
        lambda leaf, *more: function(leaf, *more) if isinstance(leaf, Tensor) else leaf,
        nested,
        *others,
    )


def refilled(nested: Nested, values: Iterable[Tensor]) -> Nested:
    """Return the same structure with other tensors, given in the order of `tensors`."""
    remaining = iter(values)
    return mapped(lambda _: next(remaining), nested)


def cloned(nested: Nested) -> Nested:
    return mapped(Tensor.clone, nested)


def take(nested: Nested, rows: Any) -> Nested:
    return mapped(lambda tensor: tensor[rows], nested)


def stacked(alike: list[Nested]) -> Nested:
    return mapped(lambda *parts: torch.stack(parts), *alike)


def row_count(nested: Nested) -> int | None:
    """Return the length that all tensors share, or None if they differ or are not all there is."""
    lengths = {tensor.shape[:1] for tensor in tensors(nested)}
    if len(lengths) != 1 or () in lengths or not _is_plain(nested):
        return None
    return lengths.pop()[0]


def layout(nested: Nested) -> Hashable:
    """Return a key that two values share only if they differ in nothing but their numbers."""
    if not _is_plain(nested):
        return object()
    leaves, structure = pytree.tree_flatten(nested)
    return str(structure), *(leaf if leaf is None else (leaf.shape, leaf.dtype) for leaf in leaves)


def precision(nested: Nested) -> float:
    """Return the relative rounding of the coarsest floating type."""
    floats = (tensor for tensor in tensors(nested) if tensor.is_floating_point())
    return max((torch.finfo(tensor.dtype).eps for tensor in floats), default=0.0)


def _is_plain(nested: Nested) -> bool:
    return all(leaf is None or isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(nested))
