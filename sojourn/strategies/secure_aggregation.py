"""Any averaging strategy, on sums whose parts the server never sees."""

import itertools
import math
import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from sojourn import masked_round, records
from sojourn.errors import BadReplyError, InputError, RefusedError
from sojourn.fleet import Outcome
from sojourn.flower_internals import set_message_id
from sojourn.masked_round import MaskedRound
from sojourn.privacy.batch import Batch
from sojourn.privacy.encoding import Decoded, Encoding
from sojourn.privacy.keys import DEFAULT_COHORT, LEAST_COHORT, LEAST_HELPERS, Roster
from sojourn.strategies.adopted import Adopted
from sojourn.strategies.asynchronous import Asynchronous
from sojourn.strategies.committee import Committee
from sojourn.strategies.dispatcher import Attempt, log
from sojourn.strategies.event_strategy import Aggregate, EventStrategy
from sojourn.strategies.scheduled import Scheduled
from sojourn.strategies.updates import positive
from sojourn.weighting import MOST_MASKED_ALPHA, wanted_steps
from sojourn.weights import Layout, Weights

CONNECTING_S = 10.0  # to wait longer for nodes, set the strategy's min_available_nodes
COARSEST = 1e-2  # rounding step of an opened mean
WAVE_SPARES = 1.4  # an asynchronous wave is this many minimum cohorts, so that it can lose some


@dataclass
class _Wave:
    """The vehicles that were sent one model, and the batch of their reports."""

    batch: Batch
    start_s: float
    give_up_s: float = math.inf  # on stragglers, once the batch is large enough without them
    members: list[Attempt] = field(default_factory=list)


class SecureAggregation(EventStrategy):
    """The wrapped strategy gets each opened batch as if it were one node's reply.

    roster: signed by the nodes' authority, or the path of its JSON.
    relayed_keys: with no authority, appoint `helpers` nodes and relay their keys. This protects
        only against a server that is merely curious, and the nodes must opt in as well.
    min_cohort: for relayed keys; a signed roster has its own.
    max_weight: the largest `num-examples`. Precision is best when it is not far too large.
    update_range: how far a weight may move in a turn, noise included and α aside.
    patience_s: how long to keep asking a helper that is down.
    """

    SAVED = ("strategy", "roster", "_run", "_waves", "_committee")

    def __init__(
        self,
        strategy: Strategy,
        roster: Roster | str | os.PathLike[str] | None = None,
        *,
        relayed_keys: bool = False,
        helpers: int = LEAST_HELPERS,
        min_cohort: int = DEFAULT_COHORT,
        max_weight: float = 10_000,
        update_range: float = 8.0,
        patience_s: float = 600.0,
    ) -> None:
        self.strategy = strategy if isinstance(strategy, Scheduled) else Adopted(strategy)
        if (weighting := self.strategy.weighting()) is None:
            raise InputError(
                f"{self.strategy.name} needs single updates, which masks hide. "
                "Choose another strategy, or set secure-aggregation.enabled=false."
            )
        if (roster is None) != relayed_keys:
            raise InputError("SecureAggregation needs either a roster, or relayed_keys=True.")
        if helpers < LEAST_HELPERS or min_cohort < LEAST_COHORT:
            raise InputError(f"helpers is at least {LEAST_HELPERS}, and min_cohort {LEAST_COHORT}.")
        if not (roster is None or isinstance(roster, Roster)):
            roster = Roster.from_json(Path(roster).read_text(encoding="utf-8"))
        self._signed, self._helpers, self._patience_s = roster, helpers, patience_s
        self.min_cohort = roster.min_cohort if roster else min_cohort
        self._weighting, self._update_range = weighting.bounded(), update_range
        self._max_weight = max_weight if weighting.by == "examples" else 1.0
        self._run = secrets.token_hex(16)
        self._committee: Committee | None = None
        self._waves: dict[int, _Wave] = {}
        self.early_stopping = self.strategy.early_stopping
        self.strategy.once_a_round = True

    @property
    def window_s(self) -> float:
        return self.strategy.window_s

    def summary(self) -> None:
        log.info("\t├──> Masked, in batches of at least %d", self.min_cohort)
        log.info("\t├──> α is at most %g inside a mask", MOST_MASKED_ALPHA)
        self.strategy.summary()

    def bind(self, grid: Grid, timeout_s: float | None = None) -> None:
        self.strategy.bind(grid, timeout_s)
        if self._committee and self.dispatcher is self.strategy.dispatcher:
            return
        self.dispatcher = self.strategy.dispatcher
        self._committee = Committee(self.dispatcher.fleet, self._patience_s)
        if self._signed:
            self._committee.find(self._signed)
            self.roster = self._signed
        else:
            log.warning("Keys are relayed: masks protect only against a merely curious server.")
            self._wait_for_nodes()
            self.roster = self._committee.appoint(self._helpers, self.min_cohort)
        if not self.dispatcher.fleet.virtual or self.strategy.cohort is not None:
            self._wait_for_nodes()
            self.strategy.check_cohort(self.min_cohort)

    def _wait_for_nodes(self) -> None:
        self.strategy.cohort_of(1)
        fleet = self.dispatcher.fleet
        give_up_s = fleet.now() + min(CONNECTING_S, self._patience_s)
        while not fleet.virtual and fleet.size < self.min_cohort and fleet.now() < give_up_s:
            fleet.wait_until(give_up_s)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.bind(grid)
        self.strategy.least_cohort = max(self.strategy.least_cohort, self.min_cohort)
        encoding = Encoding(
            size=masked_round.vector_size(Layout(arrays)),
            largest_batch=4 * self.strategy.cohort_of(server_round),
            value_range=self._update_range * self._weighting.planned_gain,
            max_weight=self._max_weight,
        )
        terms = MaskedRound(self._run, server_round, self.roster, encoding, self._weighting)
        self._waves[server_round] = _Wave(
            Batch(terms.context(arrays), encoding, self.roster), self.dispatcher.fleet.now()
        )
        config = ConfigRecord({**config, **terms.to_config()})
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        if not isinstance(strategy := self.strategy, Asynchronous):
            yield from strategy.gather(messages)
            return
        self.dispatcher.send(messages)
        for count in itertools.count():
            if count >= strategy.buffer_size and self._may_move_on():
                return
            stranded = (w.give_up_s for n, w in self._waves.items() if self._is_stranded(n))
            if (reply := next(strategy.more(1, min(stranded, default=math.inf)), None)) is None:
                return
            yield reply

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        for reply in replies:
            try:
                self._add(reply)
            except (RefusedError, BadReplyError) as error:
                self.dispatcher.reject(reply, str(error))
        means = [mean for number in list(self._waves) if (mean := self._settle(number))]
        return self.strategy.aggregate_train(server_round, means)

    def finish(self) -> None:
        self.strategy.finish()
        self._run = secrets.token_hex(16)  # helpers would take another start for a replay
        for number in list(self._waves):
            self.dispatcher.release(self._waves.pop(number).members, Outcome.BELOW_COHORT)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def _add(self, reply: Message) -> None:
        if reply.has_error():
            raise RefusedError(reply.error.reason)
        attempt = self.dispatcher.attempt_of(reply)
        if attempt is None or attempt.round not in self._waves:
            raise RefusedError("nobody asked for it")
        metrics = records.of_kind(reply.content, MetricRecord).get(records.METRICS, MetricRecord())
        steps = positive(metrics, records.STEPS, 1)
        wave = self._waves[attempt.round]
        wave.batch.add(masked_round.fields_of(reply).get("header"), masked_round.words_of(reply))
        wave.members.append(attempt)
        self.dispatcher.hold(attempt)
        if len(wave.members) == self.min_cohort:  # stragglers get as long again
            wave.give_up_s = 2 * self.dispatcher.fleet.now() - wave.start_s
        # The vehicle has applied α itself. For the record, it is worked out again here.
        assigned = attempt.assignment
        full_steps = wanted_steps(assigned.full_steps)
        attempt.steps = int(steps or attempt.steps)
        attempt.alpha = self._weighting.alpha(steps, full_steps, assigned.alpha_cap)

    def _awaited(self, number: int) -> int:
        return sum(attempt.round == number for attempt in self.dispatcher.unsettled)

    def _is_stranded(self, number: int) -> bool:
        """Whether opening the batch now would leave stragglers too few for one of their own."""
        return 0 < self._awaited(number) < self.min_cohort

    def _is_ripe(self, number: int) -> bool:
        wave, fleet = self._waves[number], self.dispatcher.fleet
        waits = self._is_stranded(number) and fleet.now() < wave.give_up_s and not fleet.ended
        return len(wave.members) >= self.min_cohort and not waits

    def _may_move_on(self) -> bool:
        full_wave = len(self.dispatcher.enlisted) >= math.ceil(WAVE_SPARES * self.min_cohort)
        return full_wave and any(map(self._is_ripe, self._waves))

    def _settle(self, number: int) -> Message | None:
        wave, mean = self._waves[number], None
        if self._is_ripe(number) and self._committee:
            members, wave.members, wave.give_up_s = wave.members, [], math.inf
            try:
                sums = self._committee.mask_sums(self.roster, wave.batch)
                mean = self._as_reply(number, wave.batch.open(sums), len(members))
                self.dispatcher.release(members, Outcome.DELIVERED)
            except RefusedError as error:
                log.warning("A batch of round %d stays closed: %s", number, error)
                self.dispatcher.release(members, Outcome.FAILED, str(error))
                del self._waves[number]
        if number in self._waves and not self._awaited(number):
            self.dispatcher.release(self._waves.pop(number).members, Outcome.BELOW_COHORT)
        return mean

    def _as_reply(self, number: int, opened: Decoded, reports: int) -> Message:
        if opened.clipped:
            log.warning("%d values were clipped in a mask. Raise update_range.", opened.clipped)
        strategy = self.strategy
        base, by_work = strategy.rounds[number].weights, self._weighting.momentum is not None
        # FedNova multiplies the whole update by one slot, whose rounding must not show.
        if opened.resolution > (abs(opened.mean[-1]) / 100 if by_work else COARSEST):
            raise InputError(
                f"max_weight={self._max_weight:g} is far above these nodes' weights of about "
                f"{opened.weight / reports:g}, and rounding would drown their updates. Lower it."
            )
        change = masked_round.from_vector(strategy.layout, opened.mean, by_work)
        mean = Weights(base.parameters + change.parameters, base.statistics + change.statistics)
        metrics = MetricRecord({strategy.weighted_by_key: opened.weight})
        content = {strategy.arrayrecord_key: strategy.layout.record(mean), records.METRICS: metrics}
        request = Message(RecordDict(), 0, MessageType.TRAIN)
        set_message_id(request, f"batch of round {number}")
        self.dispatcher.stand_in(request.metadata.message_id, Attempt(number, -1, reports=reports))
        return Message(RecordDict(content), reply_to=request)  # type: ignore[arg-type]
