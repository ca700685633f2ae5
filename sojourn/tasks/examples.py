"""One way to draw batches, whatever holds the data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sojourn.radio.cells import Ints

CPU = torch.device("cpu")


class Examples(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Ints, device: torch.device = CPU) -> tuple[Tensor, Tensor]: ...

    def batches(self, size: int, device: torch.device = CPU) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))), device)

    def all_targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.batches(256)])


@dataclass(frozen=True)
class Rows(Examples):
    """Some rows of tensors that many vehicles share. Images stay bytes until they are drawn."""

    inputs: Tensor
    targets: Tensor
    rows: Ints
    pixel_mean: float = 0.5
    pixel_deviation: float = 0.25

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Ints, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(self.rows[rows])
        inputs = self.inputs.index_select(0, index).to(device)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().sub_(255 * self.pixel_mean).div_(255 * self.pixel_deviation)
        return inputs, self.targets.index_select(0, index).to(device)

    def all_targets(self) -> Tensor:
        return self.targets[self.rows]

    def subset(self, rows: Ints) -> Self:
        return replace(self, rows=self.rows[rows])


Data = Examples


def as_examples(data: Data) -> Examples:
    return data
