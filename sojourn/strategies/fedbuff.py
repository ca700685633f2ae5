"""FedBuff (Nguyen et al., 2022): w += (η/K)·Σ Δ/√(1 + τ)."""

from collections.abc import Iterator
from typing import Any

from sojourn.strategies.asynchronous import Asynchronous
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weighting import Weighting
from sojourn.weights import Vector


class FedBuff(Asynchronous):
    needs_only_the_mean = True
    default_buffer_size = 10

    def __init__(self, *args: Any, server_learning_rate: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_learning_rate = server_learning_rate

    def weighting(self) -> Weighting:
        return Weighting(by="reports")

    def change(self, updates: Iterator[Update]) -> Vector:
        total = WeightedSum(self.layout.parameter_count)
        for update in updates:
            total.add(update.delta, update.attempt.reports / (1 + update.staleness) ** 0.5)
        return total.total * (self.server_learning_rate / self.buffer_size)
