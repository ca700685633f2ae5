"""What all our strategies share: rounds that a scheduler fills and a barrier closes."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from sojourn import records
from sojourn.errors import BadReplyError, InputError
from sojourn.scheduler import Random, Scheduler
from sojourn.scheduler.prediction import Kinematic, Predictor
from sojourn.strategies import overrides
from sojourn.strategies.dispatcher import Attempt, log
from sojourn.strategies.early_stopping import EarlyStopping
from sojourn.strategies.event_strategy import Aggregate, EventStrategy
from sojourn.strategies.recruiter import Call, Recruiter
from sojourn.strategies.updates import Reply, read_metrics, read_reply, shared_metrics
from sojourn.weighting import Weighting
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
    version: int
    buffers: tuple[str, ...] = ()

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
    predictor: of how long a vehicle stays. By default, `Kinematic`.
    full_steps: the local steps of a node that has time for all, where nodes do not say.
    margin, least_steps: see `Offer`.
    buffers: the names of float arrays that are statistics and not trained weights. Those that
        end in `running_mean` or `running_var` need not be listed.
    """

    SAVED: ClassVar[tuple[str, ...]] = ("dispatcher", "recruiter", "rounds", "memory", "version")

    keeps_partial_work: ClassVar[bool] = True
    least_cohort = 1
    upload_factor = 1  # how many times the model's size an upload is
    once_a_round = False  # binds asynchronous strategies; the others never ask twice

    def __init__(
        self,
        *args: Any,
        deadline_s: float | None = None,
        close_at: int | None = None,
        cohort: int | Callable[[int], int] | None = None,
        scheduler: Scheduler | None = None,
        predictor: Predictor | None = None,
        full_steps: int | None = None,
        margin: float = 0.1,
        least_steps: int = 1,
        early_stopping: EarlyStopping | None = None,
        buffers: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        limits = {"deadline_s": deadline_s, "close_at": close_at, "full_steps": full_steps}
        for name, value in limits.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, but is {value}")
        self.deadline_s, self.close_at, self.cohort = deadline_s, close_at, cohort
        self.full_steps, self.early_stopping = full_steps, early_stopping
        self.buffers = tuple(buffers)
        self.recruiter = Recruiter(
            scheduler or Random(), predictor or Kinematic(), margin, least_steps
        )
        self.rounds: dict[int, Round] = {}  # the current one, and those that are still answered
        self.memory: dict[str, Vector] = {}  # what an optimiser on the server carries on
        self.version = 0  # how often the model has changed

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def buffers_in_use(self) -> tuple[str, ...]:
        """A run keeps those that it began with, since its stored vectors are laid out by them."""
        return next((past.buffers for past in self.rounds.values()), self.buffers)

    def weighting(self) -> Weighting:
        """How a vehicle weighs its update inside a mask."""
        return Weighting()

    def takes_unfinished(self) -> bool:
        return self.keeps_partial_work

    def check_maskable(self) -> None:
        """Raises InputError if masks could change what this strategy computes."""
        overrides.check_maskable(self)

    def check(self, reply: Reply) -> None:
        """Raise BadReplyError for a reply that this strategy in particular cannot use."""

    def node_config(self) -> dict[str, Any]:
        """What this strategy adds to the config of every training message."""
        return {}

    def bind(self, grid: Grid, timeout_s: float | None = None) -> None:
        is_new = grid is not self._grid
        super().bind(grid, timeout_s)
        if is_new:
            self.recruiter.listen_to(self.dispatcher.fleet)

    def summary(self) -> None:
        log.info("\t├──> Deadline: %s s | closes at: %s", self.deadline_s, self.close_at or "all")
        super().summary()

    def train_round(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Aggregate:
        replies: Iterable[Message] = self.gather(
            self.configure_train(server_round, arrays, config, grid)
        )
        if overrides.is_users_own(self, "aggregate_train"):
            replies = list(replies)  # as Flower hands them over, to be read more than once
        return self.aggregate_train(server_round, replies)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.bind(grid)
        self.dispatcher.begin_round(server_round)
        cohort = self.cohort_of(server_round)
        buffers = self.buffers_in_use
        self.layout = Layout(arrays, buffers)
        self.round = Round(
            number=server_round,
            arrays=arrays,
            config=ConfigRecord(
                {**config, **self.node_config(), records.SERVER_ROUND: server_round}
            ),
            start_s=self.dispatcher.fleet.now(),
            cohort=cohort,
            weights=self.layout.flatten(arrays),
            version=self.version,
            buffers=buffers,
        )
        answered = {
            attempt.round for attempt in (*self.dispatcher.unsettled, *self.dispatcher.held)
        }
        self.rounds = {n: past for n, past in self.rounds.items() if n in answered}
        self.rounds[server_round] = self.round
        return self.top_up(0)

    def top_up(self, arrived: int) -> list[Message]:
        """Messages for the open places, given the replies that this round already has."""
        dispatcher = self.dispatcher
        at_work = self.recruiter.with_spares(self.round.cohort - arrived, dispatcher)
        asked = [attempt.vehicle for attempt in dispatcher.enlisted]
        closes_s = self.round.start_s + self.window_s
        return [
            self.summon(a) for a in self.plan(at_work - len(dispatcher.flying), closes_s, asked)
        ]

    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        dispatcher = self.dispatcher
        dispatcher.send(messages)
        wanted = self.close_at or self.round.cohort
        closes_s = self.round.start_s + self.window_s
        yield from dispatcher.gather(wanted, closes_s, self.top_up, self.pull_batch)
        dispatcher.recall()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_evaluate == 0:
            return []
        idle = self.idle_nodes(grid)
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
        return self.evaluate_metrics_aggr_fn(shared_metrics(metrics), self.weighted_by_key)

    def idle_nodes(self, grid: Grid) -> list[int]:
        """Only these evaluate: waiting for the others would undo the barrier."""
        self.bind(grid)
        busy = {attempt.vehicle for attempt in self.dispatcher.unsettled}
        return [n for n in self.dispatcher.fleet.statuses().node_id.tolist() if n not in busy]

    def plan(self, places: int, deadline_s: float, barred: Collection[int] = ()) -> list[Attempt]:
        current = self.round
        call = Call(
            current.number,
            current.start_s,
            deadline_s,
            current.model_bits * (1 + self.upload_factor) / 2,  # the mean of down and up
            self.keeps_partial_work,
            self.full_steps,
        )
        return self.recruiter.choose(self.dispatcher, call, places, barred)

    def summon(self, attempt: Attempt, content: RecordDict | None = None) -> Message:
        """Enlist a planned attempt, and make its message: this content, or the round's own."""
        self.dispatcher.enlist(attempt)
        message = RecordDict(dict((content or {self.arrayrecord_key: self.round.arrays}).items()))
        own = records.of_kind(message, ConfigRecord) or {self.configrecord_key: ConfigRecord()}
        name, config = next(iter(own.items()))
        merged = message[name] = self.round.config.copy()
        merged.update(dict(config.items()) | attempt.assignment.to_config())
        return Message(message, attempt.vehicle, MessageType.TRAIN)

    def screen(self, replies: Iterable[Message]) -> Iterator[tuple[Message, Reply]]:
        """The usable replies. The others are left out, counted and named."""
        for message in replies:
            try:
                reply = read_reply(message, self.layout, self.weighted_by_key)
                self.check(reply)
            except BadReplyError as error:
                self.dispatcher.reject(message, str(error))
            else:
                self.dispatcher.note_loss(
                    message.metadata.src_node_id, reply.metrics.get(records.LOSS)
                )
                yield message, reply

    @property
    def pull_batch(self) -> int:
        return max(2, PULL_BITS // self.round.model_bits) if self.dispatcher.fleet.virtual else 1

    @property
    def window_s(self) -> float:
        return self.deadline_s or self.timeout_s

    def cohort_of(self, server_round: int) -> int:
        """How many nodes the round asks. Waits until there are enough to begin."""
        fleet, cohort = self.dispatcher.fleet, self.cohort
        if self.fraction_train == 0:
            return 0
        fleet.wait_for_vehicles(
            max(self.min_available_nodes, 1 if cohort else self.min_train_nodes)
        )
        if cohort is None:
            in_reach = len(fleet.statuses()) if fleet.virtual else fleet.size
            cohort = max(int(in_reach * self.fraction_train), self.min_train_nodes)
        return max(cohort if isinstance(cohort, int) else cohort(server_round), self.least_cohort)

    def check_cohort(self, minimum: int) -> None:
        """Refuse settings under which no round could ever get this many replies."""
        self.cohort_of(1)
        nodes = self.dispatcher.fleet.size
        limits = {"the number of nodes": nodes, "close_at": self.close_at or nodes}
        if self.cohort is None:
            sampled = max(int(nodes * self.sampler.fraction_train), self.sampler.min_train_nodes)
            limits["fraction_train"] = sampled
        elif isinstance(self.cohort, int):
            limits["cohort"] = self.cohort
        for name, limit in limits.items():
            if limit < minimum:
                raise InputError(
                    f"A masked round needs {minimum} replies, but {name} allows {limit}."
                )

    @property
    def sampler(self) -> FedAvg:
        """The strategy whose sampling arguments count."""
        return self
