"""FedAvg (McMahan et al., 2017) with a barrier: full local work or nothing."""

from collections.abc import Iterator

from sojourn.strategies.averaging import Averaging
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weights import Vector


class FedAvg(Averaging):
    keeps_partial_work = False
    needs_only_the_mean = True

    def change(self, updates: Iterator[Update]) -> Vector:
        total = WeightedSum(self.layout.parameter_count)
        for update in updates:
            total.add(update.delta, update.examples)
        return total.mean()
