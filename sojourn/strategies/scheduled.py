"""What all our strategies share: scheduled rounds with a barrier, and streaming aggregation."""

import itertools
import math
import random
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from sojourn import records
from sojourn.errors import BadReplyError
from sojourn.fleet import UNLIMITED_STEPS, Outcome
from sojourn.scheduler import Random, Scheduler
from sojourn.strategies.dispatcher import Attempt, log
from sojourn.strategies.early_stopping import EarlyStopping
from sojourn.strategies.event_strategy import Aggregate, EventStrategy
from sojourn.strategies.recruiter import Call, Recruiter
from sojourn.strategies.updates import Reply, Update, WeightedSum, read_metrics, read_reply
from sojourn.weights import Layout, Vector, Weights

PULL_BITS = 2**31  # of replies held at once


@dataclass(frozen=True)
class Round:
    number: int
    arrays: ArrayRecord
    config: ConfigRecord
    start_s: float
    cohort: int
    weights: Weights
    version: int  # how often the model has changed

    @property
    def model_bits(self) -> int:
        return 8 * self.arrays.count_bytes()


class Scheduled(EventStrategy, FedAvg):
    """Takes all of FedAvg's arguments, and these.

    deadline_s: a round closes then with what it has. By default, `start`'s timeout.
    close_at: a round closes on this many valid replies. By default, on the whole cohort's.
    cohort: how many nodes a round asks, or a function from the round's number to that, such
        as `Growth`. By default, FedAvg's `fraction_train` and `min_train_nodes` decide.
    scheduler: who is asked. By default, `Random`.
    full_steps: the local steps of a node that has time for all, where nodes do not say.
    margin, least_steps: see `Offer`.
    """

    keeps_partial_work: ClassVar[bool] = True

    def __init__(
        self,
        *args: Any,
        deadline_s: float | None = None,
        close_at: int | None = None,
        cohort: int | Callable[[int], int] | None = None,
        scheduler: Scheduler | None = None,
        full_steps: int | None = None,
        margin: float = 0.1,
        least_steps: int = 1,
        early_stopping: EarlyStopping | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        limits = {"deadline_s": deadline_s, "close_at": close_at, "full_steps": full_steps}
        for name, value in limits.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, but is {value}")
        self.deadline_s, self.close_at, self.cohort = deadline_s, close_at, cohort
        self.full_steps, self.early_stopping = full_steps, early_stopping
        self.recruiter = Recruiter(scheduler or Random(), margin, least_steps)
        self._rounds: dict[int, Round] = {}  # the current one, and those that are still answered
        self._version = 0

    @abstractmethod
    def change(self, updates: Iterator[Update]) -> Vector:
        """What to add to the parameters. There is at least one update; read each once."""

    def check(self, reply: Reply) -> None:
        """Raise BadReplyError for a reply that this strategy in particular cannot use."""

    def node_config(self) -> dict[str, Any]:
        """What this strategy adds to the config of every training message."""
        return {}

    def summary(self) -> None:
        log.info("\t├──> Deadline: %s s | closes at: %s", self.deadline_s, self.close_at or "all")
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.bind(grid)
        self.dispatcher.begin_round(server_round)
        self.dispatcher.fleet.wait_for_vehicles(self._least_nodes())
        self.layout = Layout(arrays)
        self.round = Round(
            number=server_round,
            arrays=arrays,
            config=ConfigRecord(
                {**config, **self.node_config(), records.SERVER_ROUND: server_round}
            ),
            start_s=self.dispatcher.fleet.now(),
            cohort=self._cohort(server_round),
            weights=self.layout.flatten(arrays),
            version=self._version,
        )
        answered = {attempt.round for attempt in self.dispatcher.unsettled}
        self._rounds = {n: past for n, past in self._rounds.items() if n in answered}
        self._rounds[server_round] = self.round
        return self.top_up(0)

    def top_up(self, arrived: int) -> list[Message]:
        """Messages for the open places, given the replies that this round already has."""
        dispatcher = self.dispatcher
        at_work = self.recruiter.with_spares(self.round.cohort - arrived, dispatcher)
        asked = [attempt.vehicle for attempt in dispatcher.enlisted]
        return self.recruit(at_work - len(dispatcher.flying), self._closes_s(), asked)

    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        dispatcher = self.dispatcher
        dispatcher.send(messages)
        wanted = self.close_at or self.round.cohort
        batch = max(2, PULL_BITS // self.round.model_bits) if dispatcher.fleet.virtual else 1
        yield from dispatcher.gather(wanted, self._closes_s(), self.top_up, batch)
        dispatcher.recall()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if not self._rounds:
            raise RuntimeError("Call configure_train first: updates are relative to its model.")
        statistics = WeightedSum(self.layout.statistic_count)
        metrics: list[MetricRecord] = []
        updates = self._updates(replies, statistics, metrics)
        if (first := next(updates, None)) is None:
            return None, None
        parameters = self.round.weights.parameters + self.change(itertools.chain([first], updates))
        self._version += 1
        return (
            self.layout.record(Weights(parameters, statistics.mean())),
            self.train_metrics_aggr_fn(_shared(metrics), self.weighted_by_key),
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """As FedAvg, but among idle nodes: waiting for the others would undo the barrier."""
        if self.fraction_evaluate == 0:
            return []
        self.bind(grid)
        busy = {attempt.vehicle for attempt in self.dispatcher.unsettled}
        idle = [n for n in self.dispatcher.fleet.statuses().node_id.tolist() if n not in busy]
        count = max(int(len(idle) * self.fraction_evaluate), self.min_evaluate_nodes)
        config[records.SERVER_ROUND] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        nodes = random.sample(idle, min(count, len(idle)))
        return [Message(content, node, MessageType.EVALUATE) for node in nodes]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        metrics = []
        for reply in replies:
            try:
                metrics.append(read_metrics(reply, self.weighted_by_key)[0])
            except BadReplyError as error:
                log.warning("Left out node %d's evaluation: %s", reply.metadata.src_node_id, error)
        if not metrics:
            return None
        return self.evaluate_metrics_aggr_fn(_shared(metrics), self.weighted_by_key)

    def recruit(self, places: int, deadline_s: float, barred: list[int]) -> list[Message]:
        current = self.round
        call = Call(
            current.number, deadline_s, current.model_bits, self.keeps_partial_work, self.full_steps
        )
        messages = []
        for attempt in self.recruiter.choose(self.dispatcher, call, places, barred):
            self.recruiter.enlist(self.dispatcher, attempt)
            config = ConfigRecord({**current.config, **attempt.assignment.to_config()})
            content = RecordDict(
                {self.arrayrecord_key: current.arrays, self.configrecord_key: config}
            )
            messages.append(Message(content, attempt.vehicle, MessageType.TRAIN))
        return messages

    def _closes_s(self) -> float:
        return self.round.start_s + (self.deadline_s or self.timeout_s)

    def _least_nodes(self) -> int:
        by_fraction = self.cohort is None
        return max(self.min_available_nodes, self.min_train_nodes if by_fraction else 1)

    def _cohort(self, server_round: int) -> int:
        if self.cohort is not None:
            return self.cohort if isinstance(self.cohort, int) else self.cohort(server_round)
        fleet = self.dispatcher.fleet
        in_reach = len(fleet.statuses()) if fleet.virtual else fleet.size
        return max(int(in_reach * self.fraction_train), self.min_train_nodes)

    def _updates(
        self, replies: Iterable[Message], statistics: WeightedSum, metrics: list[MetricRecord]
    ) -> Iterator[Update]:
        for message in replies:
            try:
                reply = read_reply(message, self.layout, self.weighted_by_key)
                self.check(reply)
            except BadReplyError as error:
                self.dispatcher.reject(message, str(error))
                continue
            update = self._update(message, reply)
            if not self.keeps_partial_work and (update.steps or math.inf) < (
                update.full_steps or 0
            ):
                self.dispatcher.reject(message, "it did not finish", Outcome.DEADLINE)
                continue
            statistics.add(reply.weights.statistics, reply.examples)
            metrics.append(reply.metrics)
            yield update

    def _update(self, message: Message, reply: Reply) -> Update:
        attempt = self.dispatcher.attempt_of(message) or Attempt(
            self.round.number, message.metadata.src_node_id
        )
        origin = self._rounds.get(attempt.round, self.round)
        assigned = attempt.assignment.full_steps
        attempt.steps, attempt.alpha = int(reply.steps or attempt.steps), 1.0
        return Update(
            base=origin.weights.parameters,
            delta=np.subtract(reply.weights.parameters, origin.weights.parameters),
            examples=reply.examples,
            steps=reply.steps,
            full_steps=reply.full_steps
            or (assigned if assigned < UNLIMITED_STEPS else self.full_steps),
            staleness=self._version - origin.version,
            metrics=reply.metrics,
            attempt=attempt,
        )


def _shared(metrics: list[MetricRecord]) -> list[RecordDict]:
    """Only the metrics that every reply has, in one shape: no others can be averaged."""
    keys = [
        key
        for key, value in metrics[0].items()
        if all(key in other and np.shape(other[key]) == np.shape(value) for other in metrics)
    ]
    return [
        RecordDict({records.METRICS: MetricRecord({key: record[key] for key in keys})})
        for record in metrics
    ]
