"""FedBuff (Nguyen et al., 2022): w += (η/K)·Σ Δ/√(1 + τ)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update


class FedBuff(Rule):
    needs_only_the_mean = True
    keeps_partial_work = False
    default_buffer_size = 10

    def __init__(self, *args: Any, server_learning_rate: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_learning_rate = server_learning_rate

    def weighting(self) -> Weighting:
        return Weighting(by="reports")

    def change(self, updates: Sequence[Update]) -> Vector:
        discounted = sum(update.total / (1 + update.staleness) ** 0.5 for update in updates)
        return np.asarray(discounted * (self.server_learning_rate / (self.buffer_size or 1)))
