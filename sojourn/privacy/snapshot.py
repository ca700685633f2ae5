"""Undoing what a forward pass writes into a model, which would carry data out with no noise."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SCALARS = {bool, int, float, str, type(None)}
_OFTEN_EMPTY = {dict, OrderedDict, set}  # every module has a dozen, for its hooks


@contextlib.contextmanager
def preserved(*roots: object) -> Iterator[None]:
    """On leaving, put back every parameter, buffer and attribute of the given modules.

    It follows submodules, built-in containers, namespaces and dataclasses. It cannot see global
    variables, closures, or the inside of other objects.
    """
    snapshot = _Snapshot(roots)
    try:
        yield
    finally:
        snapshot.restore()


class _Snapshot:
    def __init__(self, roots: tuple[object, ...]) -> None:
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        pending: list[Any] = list(roots)
        seen = set()
        while pending:
            kind = type(value := pending.pop())
            if kind in _OFTEN_EMPTY and not value:
                self._empty.append(value)
            elif kind not in _SCALARS and id(value) not in seen:
                seen.add(id(value))
                pending += self._remember(value)

    def _remember(self, value: Any) -> Any:
        """Return the objects that `value` holds."""
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return value.values()
        if isinstance(value, (list, set, deque)):
            self._containers.append((value, list(value)))
            return value
        if isinstance(value, Tensor):
            if not value.is_inference():  # those cannot be written to
                self._tensors.append((value, value.data, _unexpanded(value.data).clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, (nn.Module, SimpleNamespace)) or is_dataclass(type(value)):
            return [getattr(value, "__dict__", None)]
        return ()

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in self._containers:
            container.clear()
            refill = container.update if isinstance(container, (dict, set)) else container.extend
            refill(contents)
        for array, values in self._arrays:
            array[...] = values
        # Always, since a write through `.data` leaves no trace in a tensor's version.
        for tensor, memory, values in self._tensors:
            _unexpanded(memory).copy_(values)
            tensor.data = memory


def _unexpanded(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, so take each of its numbers once."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
