"""Secure aggregation: a rule runs on sums whose parts the server never sees."""

import math
import os
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from sojourn.errors import BadReplyError, InputError, RefusedError
from sojourn.privacy.encoding import Decoded, Encoding, Width
from sojourn.privacy.keys import DEFAULT_COHORT, MIN_COHORT, MIN_HELPERS, Roster
from sojourn.privacy.report import Batch, Header, hpke_suite
from sojourn.protocol import masked_round, records
from sojourn.protocol.fleet import Fleet, Outcome, amend
from sojourn.protocol.flower_internals import set_message_id
from sojourn.protocol.masked_round import MaskedRound
from sojourn.protocol.weighting import MAX_MASKED_ALPHA, Weighting
from sojourn.protocol.weights import Layout, Weights
from sojourn.rounds import overrides
from sojourn.rounds.dispatch import BATCH, Attempt, log
from sojourn.rounds.masked_batches import Committee, Wave
from sojourn.rounds.round import Aggregate, RoundStrategy, Rule
from sojourn.rounds.updates import Update, positive
from sojourn.storage.state import State
from sojourn.strategies.flower_adapter import FlowerAdapter

CONNECTING_S = 10.0  # to wait longer for nodes, set the strategy's min_available_nodes
WAVE_SPARES = 1.4  # an asynchronous wave is this many minimum cohorts, so that it can lose some


class SecureAggregation(RoundStrategy):
    """The wrapped strategy gets each opened batch as if it were one node's reply.

    roster: signed by the nodes' authority, or the path of its JSON.
    relayed_keys: with no authority, appoint `helpers` nodes and relay their keys. This protects
        only against a server that is merely curious, and the nodes must opt in as well.
    min_cohort: for relayed keys; a signed roster has its own.
    max_weight: the largest `num-examples` to expect.
    update_range: how far to expect a weight to move in a local update, noise included and α aside.
    width: the encoding to begin with, where one word a value is known to be too little.
    patience_s: how long to keep asking a helper that is down.
    buffers: as for our strategies, where the wrapped one is Flower's.

    If updates turn out far larger or smaller than expected, their vehicles are asked for them
    again in an encoding that holds them, which then stays.
    """

    def __init__(
        self,
        strategy: Strategy,
        roster: Roster | str | os.PathLike[str] | None = None,
        *,
        relayed_keys: bool = False,
        helpers: int = MIN_HELPERS,
        min_cohort: int = DEFAULT_COHORT,
        max_weight: float = 10_000,
        update_range: float = 8.0,
        width: Width | None = None,
        patience_s: float = 600.0,
        buffers: Collection[str] = (),
    ) -> None:
        hpke_suite()  # fails before round 1 where cryptography is too old
        self.strategy = strategy if isinstance(strategy, Rule) else FlowerAdapter(strategy)
        self._check_maskable()
        self.strategy.buffers += tuple(buffers)
        if (roster is None) != relayed_keys:
            raise InputError("SecureAggregation needs either a roster, or relayed_keys=True.")
        if helpers < MIN_HELPERS or min_cohort < MIN_COHORT:
            raise InputError(f"helpers is at least {MIN_HELPERS}, and min_cohort {MIN_COHORT}.")
        if not (roster is None or isinstance(roster, Roster)):
            roster = Roster.from_json(Path(roster).read_text(encoding="utf-8"))
        self._signed, self._helpers, self._patience_s = roster, helpers, patience_s
        self.min_cohort = roster.min_cohort if roster else min_cohort
        self._max_weight, self._update_range = max_weight, update_range
        self._width = width or Width()
        self._run = secrets.token_hex(16)
        self._committee: Committee | None = None
        self._waves: dict[int, Wave] = {}
        self.early_stopping = self.strategy.early_stopping
        self.strategy.once_a_round = True

    @property
    def window_s(self) -> float:
        return self.strategy.window_s

    def summary(self) -> None:
        log.info("\t├──> Masked, in batches of at least %d", self.min_cohort)
        self.strategy.summary()

    def bind(self, grid: Grid | Fleet, timeout_s: float | None = None) -> None:
        self.strategy.bind(grid, timeout_s)
        if self._committee and self.dispatcher is self.strategy.dispatcher:
            return
        self._check_maskable()  # a method may have been set on the strategy since it was wrapped
        self._takes_messages = overrides.is_overridden(self, "aggregate_train")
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
            self._check_cohort()

    def _wait_for_nodes(self) -> None:
        self.strategy.cohort_of(1)
        fleet = self.dispatcher.fleet
        give_up_s = fleet.now() + min(CONNECTING_S, self._patience_s)
        while not fleet.virtual and fleet.size < self.min_cohort and fleet.now() < give_up_s:
            fleet.wait_until(give_up_s)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid | Fleet
    ) -> Iterable[Message]:
        strategy = self.strategy
        self.bind(grid)
        strategy.min_cohort = max(strategy.min_cohort, self.min_cohort)
        rule, buffers = strategy.full_weighting(), strategy.buffers_in_use
        if type(rule) is not Weighting:
            raise InputError(
                f"{strategy.name} cannot run under masks: vehicles get a Weighting's fields, and "
                f"not the methods of {type(rule).__name__}. Set secure-aggregation.enabled=false."
            )
        encoding = Encoding(
            size=masked_round.vector_size(Layout(arrays)),
            largest_batch=4 * strategy.cohort_of(server_round),
            value_range=self._update_range * rule.planned_gain,
            max_weight=self._max_weight if rule.by == "examples" else 1.0,
            width=self._width,
        )
        strategy.upload_factor = self._width.words
        terms = MaskedRound(self._run, server_round, self.roster, encoding, rule, buffers)
        wave = self._waves[server_round] = Wave(
            Batch(terms.context(arrays), encoding, self.roster), self.dispatcher.fleet.now()
        )
        config = ConfigRecord({**config, **terms.to_config()})
        messages = list(strategy.configure_train(server_round, arrays, config, grid))
        if len({masked_round.settings_digest(message, {}) for message in messages}) > 1:
            raise InputError(
                f"{strategy.name}.configure_train gives nodes different settings, which could "
                "single one out of a masked sum. Give all the same, or set "
                "secure-aggregation.enabled=false."
            )
        wave.request = _copy(messages[0], 0) if messages else None
        return messages

    def collect(self) -> list[Update]:
        while replies := self._next_replies():
            self._add_all(replies)
        self.strategy.close_barrier()
        return self.strategy.read(self._open_batches())

    def apply(self, updates: Sequence[Update]) -> Aggregate:
        return self.strategy.aggregate(self.strategy.round.number, updates)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        """Take masked reports from Flower's own loop, and opened batches from a subclass."""
        batches = []
        for reply in replies:
            if (attempt := self.dispatcher.attempt_of(reply)) and attempt.vehicle == BATCH:
                batches.append(reply)
            else:
                self._add_all([reply])
        return self.apply(self.strategy.read(batches + self._open_batches()))

    def finish(self) -> None:
        self.strategy.finish()
        self._run = secrets.token_hex(16)  # helpers would take another start for a replay
        for number in list(self._waves):
            self._close(number)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def state_dict(self) -> State:
        return {
            "strategy": self.strategy.state_dict(),
            "roster": vars(self.roster),
            "run": self._run,
            "waves": {number: wave.state_dict() for number, wave in self._waves.items()},
            "helpers": self._committee and self._committee.nodes,
            "width": asdict(self._width),
        }

    def load_state_dict(self, state: State) -> None:
        self.strategy.load_state_dict(state["strategy"])
        held = {str(attempt.message_id): attempt for attempt in self.dispatcher.held}
        self._waves = {n: Wave.from_state_dict(wave, held) for n, wave in state["waves"].items()}
        self.roster, self._run = Roster(**state["roster"]), state["run"]
        self._width = Width(**state["width"]) if state["width"] else self._width
        if self._committee:
            self._committee.nodes = state["helpers"]

    def _check_maskable(self) -> None:
        overrides.check_maskable(self.strategy)
        if isinstance(self.strategy, FlowerAdapter):
            overrides.check_maskable(self.strategy.strategy)

    def _check_cohort(self) -> None:
        """Refuse settings under which no round could ever fill a batch."""
        rule, nodes = self.strategy, self.dispatcher.fleet.size
        limits = {"the number of nodes": nodes, "close_at": rule.close_at or nodes}
        if rule.cohort is None:
            adapted = rule.strategy if isinstance(rule, FlowerAdapter) else None
            sampler = adapted if isinstance(adapted, FedAvg) else rule
            sampled = max(int(nodes * sampler.fraction_train), sampler.min_train_nodes)
            limits["fraction_train"] = sampled
        elif isinstance(rule.cohort, int):
            limits["cohort"] = rule.cohort
        for name, limit in limits.items():
            if limit < self.min_cohort:
                raise InputError(
                    f"A masked round needs {self.min_cohort} replies, but {name} allows {limit}."
                )

    def _next_replies(self) -> list[Message]:
        """An asynchronous round goes on past a full buffer, until some batch can be opened."""
        strategy = self.strategy
        if not strategy.buffer_size:
            return strategy.next_replies()
        if self.dispatcher.accepted >= strategy.buffer_size and self._may_move_on():
            return []
        stranded = [wave.give_up_s for n, wave in self._waves.items() if self._is_stranded(n)]
        return strategy.receive(1, min([strategy.closes_s, *stranded]))

    def _open_batches(self) -> list[Message]:
        return [mean for number in list(self._waves) if (mean := self._settle(number))]

    def _add_all(self, replies: Iterable[Message]) -> None:
        for reply in replies:
            try:
                self._add(reply)
            except (RefusedError, BadReplyError) as error:
                self.dispatcher.reject(reply, str(error))

    def _add(self, reply: Message) -> None:
        if reply.has_error():
            raise RefusedError(reply.error.reason)
        attempt = self.dispatcher.attempt_of(reply)
        if attempt is None or attempt.round not in self._waves:
            raise RefusedError("nobody asked for it")
        metrics = records.of_kind(reply.content, MetricRecord).get(records.METRICS, MetricRecord())
        steps = positive(metrics, records.STEPS, 1)
        wave, vector = self._waves[attempt.round], masked_round.words_of(reply)
        header = Header.parse(masked_round.fields_of(reply).get("header"), len(self.roster.helpers))
        wave.add(attempt, header, vector)
        self.dispatcher.hold(attempt)
        if len(wave.members) == self.min_cohort:  # stragglers get as long again
            wave.give_up_s = 2 * self.dispatcher.fleet.now() - wave.start_s
        attempt.steps, attempt.alpha = int(steps or attempt.steps), header.training.alpha
        if header.training.capped and self.strategy.weighting().max_alpha > MAX_MASKED_ALPHA:
            raise InputError(
                f"{self.strategy.name} asks node {attempt.vehicle} for an α above "
                f"{MAX_MASKED_ALPHA:g}, which a node applies inside a mask only if its replies "
                f"have the metric {records.FULL_STEPS!r}. Report that, as LocalSteps does, or "
                "leave out SecureAggregation."
            )

    def _awaited(self, number: int) -> int:
        return sum(attempt.round == number for attempt in self.dispatcher.unsettled)

    def _is_stranded(self, number: int) -> bool:
        """Return whether opening the batch now would leave its stragglers too few for another."""
        return 0 < self._awaited(number) < self.min_cohort

    def _is_ripe(self, number: int) -> bool:
        wave, fleet = self._waves[number], self.dispatcher.fleet
        waits = self._is_stranded(number) and fleet.now() < wave.give_up_s and not fleet.ended
        return len(wave.members) >= self.min_cohort and not waits and not wave.objection()

    def _may_move_on(self) -> bool:
        full_wave = len(self.dispatcher.selected) >= math.ceil(WAVE_SPARES * self.min_cohort)
        return full_wave and any(map(self._is_ripe, self._waves))

    def _settle(self, number: int) -> Message | None:
        wave, mean = self._waves[number], None
        while mean is None and self._is_ripe(number) and self._committee:
            members, wave.members, wave.give_up_s = wave.members, [], math.inf
            self._leave_out_odd(wave)
            try:
                opened = wave.batch.open(self._committee.mask_sums(self.roster, wave.batch))
                width = wave.batch.encoding.width.after(opened)
            except RefusedError as error:
                log.warning("A batch of round %d stays closed: %s", number, error)
                self.dispatcher.release(members, Outcome.FAILED, str(error))
                self._close(number)
                return None
            if width:
                self._width = self._width.covering(width)
                self._repeat(number, members, replace(wave.batch.encoding, width=self._width))
            else:
                mean = self._as_reply(number, opened, len(members))
                self.dispatcher.release(members, Outcome.DELIVERED)
        if not self._awaited(number):
            self._close(number)
        return mean

    def _close(self, number: int) -> None:
        wave, reason = self._waves.pop(number), ""
        if len(wave.members) >= self.min_cohort and (reason := wave.objection()):
            log.warning("A batch of round %d stays closed: %s", number, reason)
        self.dispatcher.release(wave.members, Outcome.BELOW_COHORT, reason)
        self._leave_out_odd(wave)

    def _leave_out_odd(self, wave: Wave) -> None:
        odd, wave.odd = [attempt for _, members in wave.odd.values() for attempt in members], {}
        reason = "it trained under other settings than the rest of its batch"
        for attempt in odd:
            log.warning("Left out the reply of node %d: %s", attempt.vehicle, reason)
        self.dispatcher.release(odd, Outcome.FAILED, reason)

    def _repeat(self, number: int, members: list[Attempt], encoding: Encoding) -> None:
        """Ask a batch's vehicles for the same updates again, in an encoding that holds them."""
        log.warning(
            "The updates of round %d are too large or too small for their masks, so they are asked "
            "for again. From now on a masked value takes %d bytes.",
            *(number, 4 * encoding.width.words),
        )
        strategy, dispatcher, fleet = self.strategy, self.dispatcher, self.dispatcher.fleet
        wave, past = self._waves[number], strategy.rounds[number]
        terms = replace(MaskedRound.from_config(past.config), encoding=encoding)
        wave.batch = Batch(terms.context(past.arrays), encoding, self.roster)
        # Stragglers of an asynchronous wave would answer in the old encoding.
        dispatcher.cancel([attempt for attempt in dispatcher.unsettled if attempt.round == number])

        free = {*fleet.statuses().node_id.tolist()} - {a.vehicle for a in dispatcher.unsettled}
        asked = [attempt for attempt in members if attempt.vehicle in free]
        if len(asked) < self.min_cohort:
            asked = []
        lost = [attempt for attempt in members if attempt not in asked]
        dispatcher.release(lost, Outcome.BELOW_COHORT, "it could not be asked again")
        usual = {strategy.arrayrecord_key: past.arrays, strategy.configrecord_key: past.config}
        usual |= past.extras
        request = wave.request or Message(RecordDict(usual), 0, MessageType.TRAIN)  # type: ignore[arg-type]
        messages = {attempt: _copy(request, attempt.vehicle) for attempt in asked}
        for attempt, message in messages.items():
            changes = {**terms.to_config(), **attempt.assignment.to_config()}
            amend(message, changes | {records.REPEATED: True})
        dispatcher.send_again(messages)
        closes_s = fleet.now() + strategy.window_s
        while replies := strategy.receive(len(dispatcher.unsettled), closes_s, awaited=asked):
            self._add_all(replies)
        dispatcher.cancel(asked)

    def _as_reply(self, number: int, opened: Decoded, reports: int) -> Message:
        strategy = self.strategy
        base, by_work = strategy.rounds[number].weights, strategy.weighting().momentum is not None
        change = masked_round.from_vector(strategy.layout, opened.mean, by_work)
        mean = Weights(base.parameters + change.parameters, base.statistics + change.statistics)
        metrics = MetricRecord({strategy.weighted_by_key: opened.weight})
        content = {strategy.arrayrecord_key: strategy.layout.record(mean), records.METRICS: metrics}
        request = Message(RecordDict(), 0, MessageType.TRAIN)
        set_message_id(request, f"batch of round {number}")
        self.dispatcher.register_batch(request.metadata.message_id, number, reports)
        return Message(RecordDict(content), reply_to=request)  # type: ignore[arg-type]


def _copy(message: Message, node: int) -> Message:
    """Return the same message for this node, with configs of its own."""
    content = RecordDict(dict(message.content.items()))
    for name, config in records.of_kind(content, ConfigRecord).items():
        content[name] = config.copy()
    return Message(content, node, message.metadata.message_type)
