"""FedNova (Wang et al., 2020): w += (Σ p·a)·Σ p·Δ/a, which undoes unequal amounts of work."""

from collections.abc import Iterator
from typing import Any

from sojourn.strategies.averaging import Averaging
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weights import Vector


def effective_steps(steps: float, momentum: float) -> float:
    """The sum of the factors with which SGD with momentum applies its gradients."""
    return float((steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum))


class FedNova(Averaging):
    """Reads `num-steps`; a reply without it is taken to have done `full_steps`.

    local_momentum: that of the nodes' SGD.
    """

    def __init__(self, *args: Any, local_momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.local_momentum = local_momentum

    def change(self, updates: Iterator[Update]) -> Vector:
        total, weighted_work = WeightedSum(self.layout.parameter_count), 0.0
        for update in updates:
            work = effective_steps(update.steps or update.full_steps or 1, self.local_momentum)
            total.add(update.delta, update.examples, gain=1 / work)
            weighted_work += update.examples * work
        return total.mean() * (weighted_work / total.weight)
