"""Port (Su and Li, 2022): models are averaged by freshness and by agreement with the last step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import Message

from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update, cosine


class Port(Rule):
    """Weight ∝ n·[staleness_weight·Ω/(τ + Ω) + similarity_weight·(1 + cos)/2].

    A node whose model has become Ω versions old is asked to report, and the round waits for it.
    """

    keeps_partial_work = False
    default_buffer_size = 5

    def __init__(
        self,
        *args: Any,
        staleness_bound: int = 10,
        staleness_weight: float = 3.0,
        similarity_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.staleness_bound = staleness_bound
        self.staleness_weight, self.similarity_weight = staleness_weight, similarity_weight

    def takes_unfinished(self) -> bool:
        return True

    def next_replies(self) -> list[Message]:
        if replies := super().next_replies():
            return replies
        stale = [
            attempt
            for attempt in self.dispatcher.unsettled
            if self.version - self.rounds[attempt.round].version >= self.staleness_bound
        ]
        in_flight = self.dispatcher.in_flight.items()
        self.dispatcher.fleet.hurry([name for name, attempt in in_flight if attempt in stale])
        return self.receive(1, self.closes_s, awaited=stale) if stale else []

    def change(self, updates: Sequence[Update]) -> Vector:
        total, weights, bound = np.zeros(self.layout.parameter_count), 0.0, self.staleness_bound
        for update in updates:
            freshness = bound / (update.staleness + bound)
            last = self.memory.get("last_change")
            agreement = 1.0 if last is None else (1 + cosine(update.delta, last)) / 2
            worth = self.staleness_weight * freshness + self.similarity_weight * agreement
            weight = update.examples * worth
            total += np.multiply(update.base + update.delta, weight, dtype=np.float64)
            weights += weight
        self.memory["last_change"] = change = total / weights - self.round.weights.parameters
        return change
