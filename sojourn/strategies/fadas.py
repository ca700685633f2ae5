"""FADAS (Wang et al., 2024): AMSGrad on the buffer's mean update, slowed by its worst delay."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update, weighted_mean


class FADAS(Rule):
    needs_only_the_mean = True
    keeps_partial_work = False
    default_buffer_size = 5

    def __init__(
        self,
        *args: Any,
        server_learning_rate: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        delay_threshold: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.server_learning_rate, self.delay_threshold = server_learning_rate, delay_threshold
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.memory = {name: np.zeros(1) for name in ("mean", "square", "largest_square")}

    def weighting(self) -> Weighting:
        return Weighting(by="reports")

    def change(self, updates: Sequence[Update]) -> Vector:
        delta, memory = weighted_mean(updates), self.memory
        delay = max(update.staleness for update in updates)
        memory["mean"] = self.beta_1 * memory["mean"] + (1 - self.beta_1) * delta
        memory["square"] = self.beta_2 * memory["square"] + (1 - self.beta_2) * delta**2
        memory["largest_square"] = np.maximum(memory["largest_square"], memory["square"])
        rate = self.server_learning_rate / (delay if delay > self.delay_threshold else 1)
        return rate * memory["mean"] / (np.sqrt(memory["largest_square"]) + self.epsilon)
