"""The adapter that gives any Flower strategy a scheduler, a deadline and checked replies."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError
from flwr.serverapp.strategy import Strategy

from sojourn.errors import BadReplyError, RunFailedError
from sojourn.protocol import records
from sojourn.protocol.flower_internals import LocalGrid
from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import view
from sojourn.rounds.dispatch import Attempt
from sojourn.rounds.round import Aggregate, Rule
from sojourn.rounds.updates import Update
from sojourn.storage.state import State, restore, state_of
from sojourn.strategies.server_optimisers import stepping_only_weights


class FlowerAdapter(Rule):
    """The strategy sees the scheduler's choice as its whole Grid, and samples from that."""

    keeps_partial_work = False
    needs_only_the_mean = True  # true of the adapter; its strategy is asked on its own

    def __init__(self, strategy: Strategy, seed: int | None = None, **kwargs: Any) -> None:
        names = ("weighted_by_key", "arrayrecord_key", "configrecord_key", "min_available_nodes")
        super().__init__(
            **{n: getattr(strategy, n) for n in names if hasattr(strategy, n)} | kwargs
        )
        self.strategy, self._seed = strategy, seed
        self.min_cohort = _min_nodes(strategy, "min_train_nodes")

    def fill_slots(self) -> list[Message]:
        planned = {attempt.vehicle: attempt for attempt in self._wait_for_cohort()}
        if len(planned) < self.min_cohort:
            return []  # Flower's sampling would sleep until more nodes came
        current = self.round = replace(self.round, start_s=self.dispatcher.fleet.now())
        config, grid = ConfigRecord(dict(current.config)), _Cohort(list(planned))
        with _seeded_sampling(None if self._seed is None else f"{self._seed} {current.number}"):
            messages = list(
                self.strategy.configure_train(current.number, current.arrays, config, grid)
            )
        nodes = {message.metadata.dst_node_id: message for message in messages}
        if len(nodes) < len(messages) or not nodes.keys() <= planned.keys():
            raise RunFailedError(f"{self.name} must send one message each to nodes of its Grid.")
        return [self.message_for(planned[node], message.content) for node, message in nodes.items()]

    def collect(self) -> list[Update]:
        updates = []
        while replies := self.next_replies():
            updates += self.read(replies)
        self.close_barrier()
        return updates

    def next_replies(self) -> list[Message]:
        awaited = self.dispatcher.unsettled
        return self.receive(len(awaited), self.closes_s, awaited)

    def apply(self, updates: Sequence[Update]) -> Aggregate:
        if not (usable := [update.reply for update in updates]):
            return None, None
        keep_frozen = partial(_keep_frozen, frozen=self._untouched(usable), replies=len(usable))
        try:
            with stepping_only_weights(self.strategy, self.layout.statistic_names, keep_frozen):
                arrays, metrics = self.strategy.aggregate_train(self.round.number, usable)
        except AggregationError as error:
            raise RunFailedError(f"{self.name} cannot aggregate: {error}") from None
        if arrays is None:
            return None, metrics
        try:  # Flower's strategies widen integers and floats; the model keeps its own types
            return keep_frozen(self.layout.record(self.layout.flatten(arrays))), metrics
        except BadReplyError as error:
            raise RunFailedError(f"{self.name} made an unusable model: {error}.") from None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        idle = self.idle_nodes(grid)
        if len(idle) < _min_nodes(self.strategy, "min_evaluate_nodes"):
            return []
        return self.strategy.configure_evaluate(server_round, arrays, config, _Cohort(idle))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()

    def weighting(self) -> Weighting:
        return self.strategy.weighting() if isinstance(self.strategy, Rule) else Weighting()

    def takes_unfinished(self) -> bool:
        return not isinstance(self.strategy, Rule) or self.strategy.takes_unfinished()

    def state_dict(self) -> State:
        return super().state_dict() | {"attributes": state_of(self.strategy)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state | {"attributes": {}})
        restore(self.strategy, state["attributes"])

    @property
    def name(self) -> str:
        return type(self.strategy).__name__

    def _untouched(self, replies: list[Message]) -> dict[str, Array]:
        """Return the model's float arrays that every reply has sent back as they were."""
        models = [records.arrays_of(reply) for reply in replies]
        return {
            name: array
            for name, array in self.round.arrays.items()
            if np.dtype(array.dtype).kind == "f"
            and all(np.array_equal(view(model[name]), view(array)) for model in models)
        }

    def _wait_for_cohort(self) -> list[Attempt]:
        fleet, give_up_s = self.dispatcher.fleet, self.round.start_s + self.window_s
        while True:
            planned = self.select(
                max(self.round.cohort, self.min_cohort), fleet.now() + self.window_s
            )
            hopeless = (
                fleet.ended or fleet.now() >= give_up_s or len(fleet.statuses()) >= fleet.size
            )
            if len(planned) >= self.min_cohort or hopeless:
                return planned
            fleet.wait_until(give_up_s)


def _keep_frozen(arrays: ArrayRecord, frozen: dict[str, Array], replies: int) -> ArrayRecord:
    """Restore the frozen arrays, where Flower's mean of equal values is slightly off.

    Only that much is undone. What a rule does to such an array on purpose stays.
    """
    kept = dict(arrays.items())
    for name, array in frozen.items():
        limits = np.finfo(array.dtype)
        rtol, atol = replies * float(limits.eps), replies * float(limits.smallest_subnormal)
        if np.allclose(view(kept[name]), view(array), rtol, atol):
            kept[name] = array
    return ArrayRecord(kept)


def _min_nodes(strategy: Strategy, argument: str) -> int:
    return max(getattr(strategy, name, 1) for name in ("min_available_nodes", argument))


class _Cohort(LocalGrid):
    def __init__(self, node_ids: list[int]) -> None:
        super().__init__()
        self._node_ids = node_ids

    def get_node_ids(self) -> list[int]:
        return list(self._node_ids)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RunFailedError(
            "A strategy that sends messages of its own needs its own ServerApp, with MobileGrid."
        )

    push_messages = pull_messages = send_and_receive = _refuse


@contextlib.contextmanager
def _seeded_sampling(seed: str | None) -> Iterator[None]:
    """Seed the global generator for a while, since Flower's strategies sample from it."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
