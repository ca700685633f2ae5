"""The server's side of masks: the batches of reports, and the helpers that open them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flwr.app import Message, MessageType

from sojourn.errors import InputError, RefusedError, RunFailedError
from sojourn.privacy.encoding import Words
from sojourn.privacy.keys import KEY_BYTES, Roster
from sojourn.privacy.report import Batch, Header
from sojourn.protocol import masked_round
from sojourn.protocol.fleet import Fleet
from sojourn.protocol.flower_internals import message_from_state, message_state
from sojourn.rounds.dispatch import Attempt, log
from sojourn.storage.state import State

ANSWER_S, PAUSE_S = 60.0, 1.0


@dataclass
class Wave:
    """The vehicles that were sent one model, and the batch of their reports."""

    batch: Batch
    start_s: float
    give_up_s: float = math.inf  # when a batch that is large enough stops waiting for the rest
    members: list[Attempt] = field(default_factory=list)
    request: Message | None = None  # what they were sent, if the round began by sending any
    settings: bytes = b""  # the digest that most reports have, and so the batch
    # Reports that were made under other settings are summed apart, by the digest of those.
    odd: dict[bytes, tuple[Batch, list[Attempt]]] = field(default_factory=dict)

    def add(self, attempt: Attempt, header: Header, vector: Words) -> None:
        """Reports are summed by their settings, so that one odd vehicle cannot sink the others."""
        settings, batch = header.training.settings, self.batch
        if not (self.members and self.settings) or settings == self.settings:
            batch.add(header.to_bytes(), vector)
            self.members.append(attempt)
            self.settings = settings
            return
        empty = Batch(batch.context, batch.encoding, batch.roster, vehicles=batch.vehicles)
        other, members = self.odd.get(settings, (empty, []))
        other.add(header.to_bytes(), vector)
        self.odd[settings] = other, [*members, attempt]
        if len(members) >= len(self.members):
            self.odd[self.settings] = batch, self.members
            self.settings, (self.batch, self.members) = settings, self.odd.pop(settings)

    def objection(self) -> str:
        """Return why the helpers would not open this batch, if they would not."""
        try:
            self.batch.check()
        except RefusedError as error:
            return str(error)
        return ""

    def state_dict(self) -> State:
        def part(batch: Batch, members: list[Attempt]) -> State:
            return {"batch": batch.state_dict(), "members": [each.message_id for each in members]}

        return part(self.batch, self.members) | {
            "start_s": self.start_s,
            "give_up_s": self.give_up_s,
            "request": self.request and message_state(self.request),
            "settings": self.settings,
            "odd": {settings: part(*each) for settings, each in self.odd.items()},
        }

    @classmethod
    def from_state_dict(cls, state: State, held: Mapping[str, Attempt]) -> Self:
        def part(each: State) -> tuple[Batch, list[Attempt]]:
            return Batch.from_state_dict(each["batch"]), [held[name] for name in each["members"]]

        batch, members = part(state)
        odd = {settings: part(each) for settings, each in state["odd"].items()}
        for other, _ in odd.values():
            other.vehicles = batch.vehicles
        request = state["request"] and message_from_state(state["request"])
        times_s = state["start_s"], state["give_up_s"]
        return cls(batch, *times_s, members, request, state["settings"], odd)


class Committee:
    """The helpers of secure aggregation, as the server reaches them."""

    def __init__(self, fleet: Fleet, timeout_s: float) -> None:
        self._fleet, self._timeout_s = fleet, timeout_s
        self.nodes: dict[bytes, int] = {}  # by public key
        self._complaint = ""

    def find(self, roster: Roster) -> None:
        """Learn which nodes hold the roster's keys. They are kept from training."""
        give_up_s = self._fleet.now() + self._timeout_s
        while not self._greet(self._fleet.stationary(), set(roster.helpers)):
            self._pause(give_up_s, "The roster's helpers did not all answer")
        self._fleet.set_aside([self.nodes[key] for key in roster.helpers])

    def appoint(self, count: int, min_cohort: int) -> Roster:
        """Return a roster of relayed keys, from the first nodes that can help."""
        nodes = self._fleet.stationary()[:count]
        self._greet(nodes, set())
        if len(self.nodes) < count:
            raise InputError(
                f"Secure aggregation needs {count} stationary helpers, not {len(self.nodes)}. "
                "Nodes need SecureAggregationMod(relayed_keys=True), and a MobileGrid needs "
                f"stationary={count}. {self._complaint}"
            )
        return Roster(tuple(sorted(self.nodes)), min_cohort)

    def mask_sums(self, roster: Roster, batch: Batch) -> list[Words]:
        """Ask until every helper has answered. Raise RefusedError if one refuses."""
        fields = {
            "roster": roster.to_json(),
            "context": batch.context,
            "headers": batch.headers,
            "slots": batch.encoding.slots,
        }
        sums: dict[bytes, Words] = {}
        give_up_s = self._fleet.now() + self._timeout_s
        while True:
            missing = {self.nodes[key]: key for key in roster.helpers if key not in sums}
            for reply in self._ask(list(missing), masked_round.OPEN, fields):
                if refusal := masked_round.fields_of(reply).get("refused"):
                    raise RefusedError(f"helper {reply.metadata.src_node_id} refused: {refusal}")
                sums[missing[reply.metadata.src_node_id]] = masked_round.words_of(reply)
            if len(sums) == len(roster.helpers):
                return list(sums.values())
            log.warning("A helper is down. The batch is kept, and asked for again.")
            self._pause(give_up_s, "A helper stayed down")
            if roster.authority and not {*missing} <= {*self._fleet.stationary()}:
                self.find(roster)  # a restarted node may have a new id

    def _greet(self, nodes: list[int], wanted: set[bytes]) -> bool:
        found = set()
        for reply in self._ask(nodes, masked_round.HELLO, {}):
            key = masked_round.fields_of(reply).get("helper")
            if isinstance(key, bytes) and len(key) == KEY_BYTES:
                self.nodes[key] = reply.metadata.src_node_id
                found.add(key)
        return wanted <= found

    def _ask(self, nodes: list[int], kind: str, fields: dict[str, Any]) -> list[Message]:
        content = masked_round.content({masked_round.REQUEST: kind, **fields})
        messages = [Message(content, node, MessageType.TRAIN) for node in nodes]
        replies = self._fleet.ask(messages, min(ANSWER_S, self._timeout_s))
        for reply in replies:
            if reply.has_error():
                self._complaint = f"A node said: {reply.error.reason}."
        return [reply for reply in replies if not reply.has_error()]

    def _pause(self, give_up_s: float, what: str) -> None:
        fleet = self._fleet
        if fleet.now() >= give_up_s or fleet.ended:
            raise RunFailedError(f"{what} within {self._timeout_s:g} s. {self._complaint}")
        fleet.sleep(min(PAUSE_S, self._timeout_s / 10))
