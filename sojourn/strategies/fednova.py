"""FedNova (Wang et al., 2020): w += (Σ p·a)·Σ p·Δ/a, which undoes unequal amounts of work."""

from collections.abc import Iterator
from typing import Any

from sojourn.strategies.averaging import Averaging
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weighting import Weighting
from sojourn.weights import Vector


class FedNova(Averaging):
    """Reads `num-steps`; a reply without it is taken to have done `full_steps`.

    local_momentum: that of the nodes' SGD.
    """

    needs_only_the_mean = True

    def __init__(self, *args: Any, local_momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.local_momentum = local_momentum

    def weighting(self) -> Weighting:
        return Weighting(momentum=self.local_momentum)

    def change(self, updates: Iterator[Update]) -> Vector:
        total, weighted_work = WeightedSum(self.layout.parameter_count), 0.0
        for update in updates:
            gain, work = self.weighting().gain_and_work(update.steps, update.full_steps, cap=1)
            total.add(update.delta, update.examples, gain)
            weighted_work += update.examples * work
        return total.mean() * (weighted_work / total.weight)
