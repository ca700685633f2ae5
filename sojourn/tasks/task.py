"""The description of a learning task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn, optim

from sojourn.tasks.examples import Data

Measure = Callable[[Tensor, Tensor], Tensor | float]  # of outputs and targets


@dataclass(frozen=True)
class Task:
    """Data is a pair of inputs and targets, as tensors or arrays, or a Dataset of such pairs.

    model: makes a new model.
    vehicles: each data owner's data. Their number is the fleet's size.
    test: only ever reported on.
    validation: public data, which the server and DHM may decide on.
    loss: by default cross-entropy for class labels, and else the mean squared error.
    optimizer: makes one from the parameters. By default, SGD with the `train` settings.
    metrics: by name. Each is given the whole test set at once. By default,
        `accuracy` for class labels.
    """

    model: Callable[[], nn.Module]
    vehicles: Sequence[Data]
    test: Data
    validation: Data | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter]], optim.Optimizer] | None = None
    metrics: Mapping[str, Measure] | None = None
