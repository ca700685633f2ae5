"""One round, from top to bottom: select, send, collect and aggregate.

A round does not wait for everyone. A synchronous one closes on enough updates or at its deadline,
and an asynchronous one as soon as its buffer is full, while the other vehicles work on.
"""

import math
import random
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from sojourn.errors import BadReplyError, InputError
from sojourn.protocol import records
from sojourn.protocol.codec import Codec, decode_reply
from sojourn.protocol.fleet import Fleet, Outcome
from sojourn.protocol.weighting import Weighting, beta
from sojourn.protocol.weights import Layout, Vector, Weights
from sojourn.rounds import overrides
from sojourn.rounds.dispatch import BATCH, Attempt, Dispatcher, log
from sojourn.rounds.grid_fleet import GridFleet
from sojourn.rounds.loop import EarlyStopping, run_rounds
from sojourn.rounds.selection import ClientSelector, Request
from sojourn.rounds.updates import (
    Round,
    Sum,
    Update,
    cosine,
    mean_statistics,
    read_metrics,
    read_update,
    shared_metrics,
    weighted_mean,
)
from sojourn.scheduler import Random, Scheduler
from sojourn.scheduler.prediction.predictor import Kinematic, Predictor
from sojourn.storage.state import State, data_among, is_built_in, restore_attributes

MAX_FETCH_BITS = 2**31  # of replies that are held at once
OVERSHOT_COSINE = -0.5  # noise alone leaves two changes near 0
_OWN_STATE = (
    *("dispatcher", "selector", "rounds", "memory", "version", "_grid"),
    *("_takes_messages", "_has_own_change", "_takes_sums"),
)

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class RoundStrategy(Strategy):
    """A Flower strategy that runs our round: a `Rule`, or `SecureAggregation` around one."""

    dispatcher: Dispatcher
    early_stopping: EarlyStopping | None
    start = run_rounds
    _takes_messages: bool  # true if a user has overridden `aggregate_train`

    def train_round(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid | Fleet
    ) -> Aggregate:
        """Return the new model and the training metrics, or two Nones if no update came."""
        messages = self.configure_train(server_round, arrays, config, grid)  # select
        self.dispatcher.send(messages)
        updates = self.collect()
        return self.aggregate(server_round, updates)

    def aggregate(self, server_round: int, updates: Sequence[Update]) -> Aggregate:
        if self._takes_messages:
            return self.aggregate_train(server_round, [update.reply for update in updates])
        return self.apply(updates)

    @abstractmethod
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid | Fleet
    ) -> Iterable[Message]:
        """Begin a round, and return the messages for the vehicles that are selected first."""

    @abstractmethod
    def collect(self) -> list[Update]:
        """Let time pass until the round closes, and return its updates."""

    @abstractmethod
    def apply(self, updates: Sequence[Update]) -> Aggregate:
        """Make the next model from these updates, of which there may be none."""

    @abstractmethod
    def bind(self, grid: Grid | Fleet, timeout_s: float | None = None) -> None:
        """Use these nodes from now on. No round lasts longer than the timeout."""

    @abstractmethod
    def finish(self) -> None:
        """Give up on whatever is still under way when the run ends."""

    @property
    @abstractmethod
    def window_s(self) -> float:
        """The longest that a vehicle is given for its update."""

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...


class Rule(RoundStrategy, FedAvg):
    """An aggregation rule. A subclass overrides `weighting`, `change` or both.

    It takes all of the arguments of Flower's FedAvg, and these.

    deadline_s: a synchronous round closes then with what it has, and no local update is planned
        to last longer. By default it is `start`'s timeout.
    close_at: a synchronous round closes on this many updates, by default the whole cohort's.
    buffer_size: makes rounds asynchronous. This many updates then change the model once.
    cohort: how many nodes are at work, or a function from the round's number to that, such as
        `Growth`. By default, `fraction_train` and `min_train_nodes` decide.
    scheduler: chooses who trains. The default is `Random`.
    predictor: says how long a vehicle will stay. The default is `Kinematic`.
    full_steps: the local steps of a node that has time for all, where nodes do not say.
    margin, least_steps: see `Offer`.
    server_momentum: the share of the last change that the next one keeps.
    staleness_is_momentum: a mean staleness of τ already acts like a momentum of τ/(1 + τ), so add
        only the rest of `server_momentum`. Both in full can make an asynchronous rule swing.
    restarts_momentum: drop the momentum when a round's change turns back against it, which shows
        that it has overshot (O'Donoghue and Candès, 2015).
    buffers: the names of float arrays that are statistics and not trained weights. Those that
        end in `running_mean` or `running_var` need not be listed.
    codec: decodes the uploads of nodes that compress them with `CompressionMod`.
    """

    SAVED: ClassVar[tuple[str, ...]] = ()  # names what else a checkpoint holds, such as a property
    needs_only_the_mean = True
    keeps_partial_work: ClassVar[bool] = True
    default_buffer_size: ClassVar[int | None] = None

    # SecureAggregation sets these three.
    min_cohort = 1
    upload_factor: float = 1  # how many times the model's size an upload is
    once_a_round = False  # if true, even an asynchronous round asks no vehicle twice

    def __init__(
        self,
        *args: Any,
        deadline_s: float | None = None,
        close_at: int | None = None,
        buffer_size: int | None = None,
        cohort: int | Callable[[int], int] | None = None,
        scheduler: Scheduler | None = None,
        predictor: Predictor | None = None,
        full_steps: int | None = None,
        margin: float = 0.1,
        least_steps: int = 1,
        server_momentum: float = 0.0,
        staleness_is_momentum: bool = False,
        restarts_momentum: bool = False,
        early_stopping: EarlyStopping | None = None,
        buffers: Collection[str] = (),
        codec: Codec | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.deadline_s, self.close_at, self.cohort = deadline_s, close_at, cohort
        self.buffer_size = self.default_buffer_size if buffer_size is None else buffer_size
        self.full_steps, self.server_momentum = full_steps, server_momentum
        for name in ("deadline_s", "close_at", "buffer_size", "full_steps"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, but is {value}")
        if self.buffer_size and close_at:
            raise ValueError("buffer_size, and not close_at, ends an asynchronous round")
        if not 0 <= server_momentum < 1:
            raise ValueError(f"server_momentum must lie in [0, 1), but is {server_momentum}")
        self.staleness_is_momentum = staleness_is_momentum
        self.restarts_momentum = restarts_momentum
        self.early_stopping, self.buffers = early_stopping, tuple(buffers)
        self.codec = codec
        self.selector = ClientSelector(
            scheduler or Random(), predictor or Kinematic(), margin, least_steps
        )
        self.rounds: dict[int, Round] = {}  # the current one, and any with replies to come
        self.memory: dict[str, Vector] = {}  # what the rule carries from round to round
        self.version = 0  # how often the model has changed
        self.timeout_s = math.inf
        self._grid: Grid | Fleet | None = None

    # The rule

    def weighting(self) -> Weighting:
        """Say how much one update counts. Under a mask, the vehicle applies this itself."""
        return Weighting()

    def change(self, updates: Sequence[Update]) -> Vector:
        """Return what to add to the parameters. There is at least one update."""
        return weighted_mean(updates)

    def combine_statistics(self, statistics: list[Vector], weights: list[float]) -> Vector:
        """Return the model's new statistics, which are the weighted mean of the updates'.

        A user's own `change` may be there to keep poisoned updates out, so it gets the median.
        """
        if self._has_own_change:
            return np.asarray(np.median(statistics, axis=0))
        return mean_statistics(self.round.weights.statistics, statistics, weights)

    def takes_unfinished(self) -> bool:
        return self.keeps_partial_work

    def node_config(self) -> dict[str, Any]:
        """Return what to add to the config of this round's training messages."""
        return {}

    def extra_records(self) -> Mapping[str, ArrayRecord | ConfigRecord | MetricRecord]:
        """Return further records to send beside the model in this round, by their names."""
        return {}

    # Select

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid | Fleet
    ) -> Iterable[Message]:
        self.bind(grid)
        dispatcher, buffers = self.dispatcher, self.buffers_in_use
        dispatcher.begin_round(server_round)
        cohort = self.cohort_of(server_round)
        self.layout = Layout(arrays, buffers)
        self.round = Round(
            number=server_round,
            arrays=arrays,
            config=ConfigRecord(
                {**config, **self.node_config(), records.SERVER_ROUND: server_round}
            ),
            start_s=dispatcher.fleet.now(),
            cohort=cohort,
            weights=self.layout.flatten(arrays),
            version=self.version,
            buffers=buffers,
            extras=RecordDict(dict(self.extra_records())),
        )
        answered = {attempt.round for attempt in (*dispatcher.unsettled, *dispatcher.held)}
        self.rounds = {number: past for number, past in self.rounds.items() if number in answered}
        self.rounds[server_round] = self.round
        return self.fill_slots()

    def cohort_of(self, server_round: int) -> int:
        """Return how many nodes the round asks, once there are enough to begin."""
        fleet, cohort = self.dispatcher.fleet, self.cohort
        if self.fraction_train == 0:
            return 0
        fleet.wait_for_vehicles(
            max(self.min_available_nodes, 1 if cohort else self.min_train_nodes)
        )
        if cohort is None:
            in_reach = len(fleet.statuses()) if fleet.virtual else fleet.size
            cohort = max(int(in_reach * self.fraction_train), self.min_train_nodes)
        return max(cohort if isinstance(cohort, int) else cohort(server_round), self.min_cohort)

    def fill_slots(self) -> list[Message]:
        """Select vehicles for the slots that are open now, and return their messages."""
        dispatcher, cohort = self.dispatcher, self.round.cohort
        asked = [attempt.vehicle for attempt in dispatcher.selected]
        if self.buffer_size:
            slots, deadline_s = cohort - len(dispatcher.unsettled), dispatcher.fleet.now()
            # A node that has just failed would likely fail again, and keep the round open for ever.
            rejected = (Outcome.FAILED, Outcome.DEADLINE)
            failed = [each.vehicle for each in dispatcher.finished if each.outcome in rejected]
            barred = failed + asked * self.once_a_round
            attempts = self.select(slots, deadline_s + self.window_s, barred)
        else:
            missing = cohort - dispatcher.accepted - len(dispatcher.arrived)
            at_work = self.selector.with_spares(missing, dispatcher.loss_rate)
            attempts = self.select(at_work - len(dispatcher.in_flight), self.closes_s, asked)
        return [self.message_for(attempt) for attempt in attempts]

    def select(self, slots: int, deadline_s: float, barred: Collection[int] = ()) -> list[Attempt]:
        dispatcher, alive = self.dispatcher, (None, Outcome.DELIVERED)
        request = Request(
            server_round=self.round.number,
            slots=slots,
            barred=[*barred, *(attempt.vehicle for attempt in dispatcher.unsettled)],
            start_s=self.round.start_s,
            deadline_s=deadline_s,
            model_bits=self.round.model_bits * (1 + self.upload_factor) / 2,  # down and up
            keeps_partial_work=self.keeps_partial_work,
            full_steps=self.full_steps,
            in_flight=[attempt.choice for attempt in dispatcher.in_flight.values()],
            round_steps=float(sum(a.steps for a in dispatcher.selected if a.outcome in alive)),
            histories=dispatcher.histories,
            dispatched=dispatcher.dispatched,
        )
        return self.selector.select(dispatcher.fleet, request)

    def message_for(self, attempt: Attempt, content: RecordDict | None = None) -> Message:
        """Register an attempt, and return its message: this content, or the round's own."""
        self.dispatcher.register(attempt)
        message = RecordDict(dict((content or {self.arrayrecord_key: self.round.arrays}).items()))
        own = records.of_kind(message, ConfigRecord) or {self.configrecord_key: ConfigRecord()}
        name, config = next(iter(own.items()))
        merged = message[name] = self.round.config.copy()
        merged.update(dict(config.items()) | attempt.assignment.to_config())
        if taken := message.keys() & self.round.extras.keys():
            raise InputError(f"{self.name}.extra_records may not use the name {min(taken)!r}.")
        message.update(self.round.extras.items())
        return Message(message, attempt.vehicle, MessageType.TRAIN)

    # Collect

    def collect(self) -> list[Update]:
        singles: list[Update] = []
        sums: dict[int, Sum] = {}  # by staleness, so that memory does not grow with the cohort
        while replies := self.next_replies():
            for update in self.read(replies):
                if not self._takes_sums:
                    singles.append(update)
                    continue
                if update.staleness not in sums:
                    sums[update.staleness] = Sum(update, self.weighted_by_key)
                sums[update.staleness].add(update)
        self.close_barrier()
        return singles or [each.as_update() for each in sums.values()]

    def next_replies(self) -> list[Message]:
        """Wait for more of the round's replies. Return none once it has closed (MR-VFL, Eq. 15)."""
        wanted = self.buffer_size or self.close_at or self.round.cohort
        missing = wanted - self.dispatcher.accepted
        return self.receive(missing, self.closes_s) if missing > 0 else []

    def receive(
        self, count: int, until_s: float, awaited: Collection[Attempt] | None = None
    ) -> list[Message]:
        """Let time pass until `count` replies have come, and return up to that many.

        Meanwhile open slots are filled, unless only the `awaited` attempts are waited for.
        """
        dispatcher, fleet = self.dispatcher, self.dispatcher.fleet
        # A simulation computes the replies that are fetched together side by side.
        together = fleet.virtual and not self.buffer_size
        count = min(count, max(2, MAX_FETCH_BITS // self.round.model_bits) if together else 1)
        dispatcher.poll()
        while len(dispatcher.arrived) < count and fleet.now() < until_s and not fleet.ended:
            if awaited is None:
                dispatcher.send(self.fill_slots())
                if not dispatcher.in_flight and len(fleet.statuses()) >= fleet.size:
                    break  # nobody is at work, and nobody new can come
            elif {*awaited}.isdisjoint(dispatcher.in_flight.values()):
                break
            fleet.wait_until(until_s)
            dispatcher.poll()
        return dispatcher.fetch(count)

    def read(self, replies: Iterable[Message]) -> list[Update]:
        """Return the usable replies as updates. The others are left out, counted and named."""
        dispatcher, rule, updates = self.dispatcher, self.full_weighting(), []
        for reply in replies:
            known = dispatcher.attempt_of(reply)
            attempt = known or Attempt(self.round.number, reply.metadata.src_node_id)
            origin = self.rounds.get(attempt.round, self.round)
            try:
                if self.codec:
                    decode_reply(self.codec, reply, origin.arrays)
                update = read_update(reply, attempt, origin, self.layout, rule, self.version)
            except BadReplyError as error:
                dispatcher.reject(reply, str(error))
                continue
            attempt.steps = int(update.steps or attempt.steps)
            attempt.alpha = update.gain if rule.momentum is None else 1.0
            dispatcher.note_loss(attempt.vehicle, update.metrics.get(records.LOSS))
            if beta(update.steps, update.full_steps) > 1 and not rule.takes_unfinished:
                dispatcher.reject(reply, "it did not finish", Outcome.DEADLINE)
                continue
            # Flower's own loop fetches replies past the dispatcher, so their attempts are open.
            if known and attempt.vehicle != BATCH and not attempt.outcome:
                dispatcher.finish(attempt, Outcome.DELIVERED)
            updates.append(update)
        return updates

    def close_barrier(self) -> None:
        if not self.buffer_size:
            self.dispatcher.cancel()

    # Aggregate

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if not self.rounds:
            raise RuntimeError("Call configure_train first: updates are relative to its model.")
        return self.apply(self.read(replies))

    def apply(self, updates: Sequence[Update]) -> Aggregate:
        if not updates:
            return None, None
        change = self.checked_change(updates)
        if momentum := self.server_momentum:
            if self.staleness_is_momentum:
                stale = sum(u.staleness * u.reports for u in updates)
                momentum = max(0.0, momentum - stale / (stale + sum(u.reports for u in updates)))
            velocity = self.memory.get("velocity", np.zeros(1))
            if self.restarts_momentum and cosine(change, velocity) < OVERSHOT_COSINE:
                self.memory["velocity"] = np.zeros(1)
            else:
                change = self.memory["velocity"] = change + momentum * velocity
        statistics = self.combine_statistics(
            [update.statistics for update in updates], [update.weight for update in updates]
        )
        self.version += 1
        metrics = shared_metrics([update.metrics for update in updates])
        return (
            self.layout.record(Weights(self.round.weights.parameters + change, statistics)),
            self.train_metrics_aggr_fn(metrics, self.weighted_by_key),
        )

    def checked_change(self, updates: Sequence[Update]) -> Vector:
        """Return `change`, unless it has another shape, which NumPy might broadcast in silence."""
        change, shape = self.change(updates), self.round.weights.parameters.shape
        if not (isinstance(change, np.ndarray) and change.shape == shape):
            raise InputError(
                f"{self.name}.change must return a NumPy array of shape {shape}, but gave a "
                f"{type(change).__name__} of shape {getattr(change, 'shape', ())}."
            )
        return change

    # Evaluate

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

    def idle_nodes(self, grid: Grid) -> list[int]:
        """Return the nodes that are not training. Waiting for a busy one would hold the run up."""
        self.bind(grid)
        busy = {attempt.vehicle for attempt in self.dispatcher.unsettled}
        return [n for n in self.dispatcher.fleet.statuses().node_id.tolist() if n not in busy]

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

    # Between rounds

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def window_s(self) -> float:
        return self.deadline_s or self.timeout_s

    @property
    def closes_s(self) -> float:
        """When the current round closes at the latest."""
        return self.round.start_s + (self.timeout_s if self.buffer_size else self.window_s)

    @property
    def buffers_in_use(self) -> tuple[str, ...]:
        """The `buffers` that the run began with, which fix the layout of its stored vectors."""
        return next((past.buffers for past in self.rounds.values()), self.buffers)

    def full_weighting(self) -> Weighting:
        """Return `weighting`, completed with the arguments that bear on it."""
        return replace(
            self.weighting(),
            examples_key=self.weighted_by_key,
            takes_unfinished=self.takes_unfinished(),
            full_steps=self.full_steps,
        )

    def bind(self, grid: Grid | Fleet, timeout_s: float | None = None) -> None:
        if grid is not self._grid:
            self._grid = grid
            self.dispatcher = Dispatcher(grid if isinstance(grid, Fleet) else GridFleet(grid))
            self.selector.listen_to(self.dispatcher.fleet)
            self._takes_messages = overrides.is_overridden(self, "aggregate_train")
            self._has_own_change = overrides.is_undeclared(self, "change")
            self._takes_sums = overrides.takes_sums(self)
        if timeout_s is not None:
            self.timeout_s = timeout_s

    def finish(self) -> None:
        self.dispatcher.cancel()

    def summary(self) -> None:
        log.info("\t├──> Deadline: %s s | closes at: %s", self.deadline_s, self.close_at or "all")
        super().summary()

    def state_dict(self) -> State:
        own = {name: getattr(self, name) for name in self.SAVED}
        if not is_built_in(type(self)):  # a user's state is saved without being named
            added = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
            own |= {name: value for name, value in added.items() if _has_state(value)}
            own |= data_among({name: added[name] for name in added if name not in own}, self)
        return {
            "dispatcher": self.dispatcher.state_dict(),
            "selector": self.selector.state_dict(),
            "rounds": [past.state_dict() for past in self.rounds.values()],
            "memory": self.memory,
            "version": self.version,
            "attributes": {n: v.state_dict() if _has_state(v) else v for n, v in own.items()},
        }

    def load_state_dict(self, state: State) -> None:
        self.dispatcher.load_state_dict(state["dispatcher"])
        self.selector.load_state_dict(state["selector"])
        self.rounds = {past["number"]: Round.from_state_dict(past) for past in state["rounds"]}
        self.memory, self.version = state["memory"], state["version"]
        for name, value in state["attributes"].items():
            if _has_state(getattr(self, name, None)):
                getattr(self, name).load_state_dict(value)
            else:
                restore_attributes(self, {name: value})


def _has_state(value: Any) -> bool:
    return hasattr(value, "load_state_dict")
