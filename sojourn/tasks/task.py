"""The description of a learning task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from sojourn.tasks.examples import Data

Measure = Callable[[Tensor, Tensor], Tensor]  # of outputs and targets, as the mean over a batch


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    vehicles: Sequence[Data]
    test: Data
    validation: Data | None = None
    loss: Measure = nn.functional.cross_entropy
    classes: int | None = None
