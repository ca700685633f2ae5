"""The one aggregation: replies become updates, which a strategy folds as they arrive."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flwr.app import Message, MetricRecord

from sojourn.fleet import Outcome
from sojourn.strategies import overrides
from sojourn.strategies.dispatcher import Attempt
from sojourn.strategies.event_strategy import Aggregate
from sojourn.strategies.scheduled import Scheduled
from sojourn.strategies.updates import Reply, Update, shared_metrics
from sojourn.weighting import beta, wanted_steps
from sojourn.weights import Vector, Weights

_Read = tuple[Vector, float, MetricRecord]  # what is kept of an update: statistics, weight, metrics


class Averaging(Scheduled):
    """server_momentum: the share of the last change that the next one keeps."""

    def __init__(self, *args: Any, server_momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= server_momentum < 1:
            raise ValueError(f"server_momentum must lie in [0, 1), but is {server_momentum}")
        self.server_momentum = server_momentum

    @abstractmethod
    def change(self, updates: Iterator[Update]) -> Vector:
        """What to add to the parameters. There is at least one update; read each once."""

    def combine_statistics(self, statistics: list[Vector], weights: list[float]) -> Vector:
        """The model's new statistics, from those of the updates that `change` has read.

        They are averaged with the updates' weights. A user's own `change` may be there to keep
        poisoned updates out, so under it they take the median.
        """
        if overrides.is_users_own(self, "change"):
            return np.asarray(np.median(statistics, axis=0))
        current = self.round.weights.statistics  # as changes, so that frozen ones stay exact
        return np.asarray(current + np.average(statistics - current, axis=0, weights=weights))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if not self.rounds:
            raise RuntimeError("Call configure_train first: updates are relative to its model.")
        read: list[_Read] = []
        updates = self._updates(replies, read)
        if (first := next(updates, None)) is None:
            return None, None
        change = self.change(itertools.chain([first], updates))
        if self.server_momentum:
            change = change + self.server_momentum * self.memory.get("velocity", np.zeros(1))
            self.memory["velocity"] = change
        parameters = self.round.weights.parameters + change
        statistics, weights, metrics = map(list, zip(*read, strict=True))
        self.version += 1
        return (
            self.layout.record(Weights(parameters, self.combine_statistics(statistics, weights))),
            self.train_metrics_aggr_fn(shared_metrics(metrics), self.weighted_by_key),
        )

    def _updates(self, replies: Iterable[Message], read: list[_Read]) -> Iterator[Update]:
        rule = self.weighting()
        for message, reply in self.screen(replies):
            update = self._update(message, reply)
            if beta(update.steps, update.full_steps) > 1 and not self.takes_unfinished():
                self.dispatcher.reject(message, "it did not finish", Outcome.DEADLINE)
                continue
            weight = reply.examples
            if rule.by != "examples":  # as inside a mask, where one weight serves the whole update
                weight = rule.weight(reply.metrics, update.delta) * update.attempt.reports
            read.append((reply.weights.statistics, weight, reply.metrics))
            yield update

    def _update(self, message: Message, reply: Reply) -> Update:
        node = message.metadata.src_node_id
        attempt = self.dispatcher.attempt_of(message) or Attempt(self.round.number, node)
        attempt.steps, attempt.alpha = int(reply.steps or attempt.steps), 1.0
        origin = self.rounds.get(attempt.round, self.round)
        return Update(
            base=origin.weights.parameters,
            delta=reply.weights.parameters - origin.weights.parameters,
            examples=reply.examples,
            steps=reply.steps,
            full_steps=wanted_steps(
                reply.full_steps, attempt.assignment.full_steps, self.full_steps
            ),
            staleness=self.version - origin.version,
            metrics=reply.metrics,
            attempt=attempt,
        )
