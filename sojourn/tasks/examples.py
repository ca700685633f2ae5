"""One way to draw batches, whatever holds the data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from sojourn.numerics import Ints

CPU = torch.device("cpu")


class Examples(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Ints, device: torch.device = CPU) -> tuple[Tensor, Tensor]: ...

    def batches(self, size: int, device: torch.device = CPU) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))), device)

    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.batch(np.arange(len(self)))

    def all_targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.batches(256)])


@dataclass(frozen=True)
class Rows(Examples):
    """Some rows of tensors that many vehicles share. Images stay bytes until they are drawn."""

    inputs: Tensor
    targets: Tensor
    rows: Ints
    pixels: tuple[float, float] | None = None  # mean and deviation to normalise bytes by

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Ints, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(self.rows[rows])
        inputs = self.inputs.index_select(0, index).to(device)
        if self.pixels:
            mean, deviation = self.pixels
            inputs = inputs.float().sub_(255 * mean).div_(255 * deviation)
        return inputs, self.targets.index_select(0, index).to(device)

    def all_targets(self) -> Tensor:
        return self.targets[self.rows]

    def subset(self, rows: Ints) -> Self:
        return replace(self, rows=self.rows[rows])


@dataclass(frozen=True)
class _Items(Examples):
    """A torch Dataset, read on each draw, so that its augmentation stays random."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: Ints, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
        inputs, targets = default_collate([self.dataset[row] for row in rows.tolist()])
        return as_tensor(inputs).to(device), as_tensor(targets).to(device)


Data = Examples | Dataset[Any] | tuple[Any, Any]


def as_examples(data: Data) -> Examples:
    if isinstance(data, Examples):
        return data
    if isinstance(data, TensorDataset) and len(data.tensors) == 2:
        data = data.tensors[0], data.tensors[1]
    if not isinstance(data, tuple):
        return _Items(data)
    inputs, targets = (as_tensor(part) for part in data)
    if len(inputs) != len(targets):
        raise ValueError(f"it has {len(inputs)} inputs and {len(targets)} targets")
    targets = targets if targets.is_floating_point() else targets.long()
    return Rows(inputs, targets, np.arange(len(inputs)))


def as_tensor(values: Any) -> Tensor:
    """NumPy's default is double precision, and a torch model's is single."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    return tensor.float() if tensor.dtype == torch.float64 else tensor
