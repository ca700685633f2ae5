"""Port (Su and Li, 2022): models are averaged by freshness and by agreement with the last step."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flwr.app import Message

from sojourn.strategies.asynchronous import Asynchronous
from sojourn.strategies.updates import Update, WeightedSum
from sojourn.weights import Vector


class Port(Asynchronous):
    """Weight ∝ n·[staleness_weight·Ω/(τ + Ω) + similarity_weight·(1 + cos)/2].

    A node whose model has become Ω versions old is asked to report, and the round waits for it.
    """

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

    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        yield from super().gather(messages)
        dispatcher, fleet = self.dispatcher, self.dispatcher.fleet
        stale = [
            attempt
            for attempt in dispatcher.unsettled
            if self.version - self.rounds[attempt.round].version >= self.staleness_bound
        ]
        fleet.hurry([i for i, attempt in dispatcher.flying.items() if attempt in stale])
        give_up_s = self.round.start_s + self.timeout_s
        while any(a.outcome is None for a in stale) and fleet.now() < give_up_s and not fleet.ended:
            yield from dispatcher.gather(1, give_up_s, until=lambda: all(a.outcome for a in stale))

    def change(self, updates: Iterator[Update]) -> Vector:
        total, bound = WeightedSum(self.layout.parameter_count), self.staleness_bound
        for update in updates:
            freshness = bound / (update.staleness + bound)
            agreement = (1 + _cosine(update.delta, self.memory.get("last_change"))) / 2
            worth = self.staleness_weight * freshness + self.similarity_weight * agreement
            total.add(update.base + update.delta, update.examples * worth)
        self.memory["last_change"] = change = total.mean() - self.round.weights.parameters
        return change


def _cosine(delta: Vector, last_change: Vector | None) -> float:
    if last_change is None:
        return 1.0
    lengths = float(np.linalg.norm(delta) * np.linalg.norm(last_change))
    return float(delta @ last_change) / lengths if lengths else 0.0
