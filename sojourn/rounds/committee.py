"""The helpers of secure aggregation, as the server reaches them."""

from typing import Any

from flwr.app import Message, MessageType

from sojourn.errors import InputError, RefusedError, RunFailedError
from sojourn.privacy.batch import Batch
from sojourn.privacy.encoding import Words
from sojourn.privacy.keys import KEY_BYTES, Roster
from sojourn.protocol import masked_round
from sojourn.protocol.fleet import Fleet
from sojourn.rounds.dispatch import log

ANSWER_S, PAUSE_S = 60.0, 1.0


class Committee:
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
        """A roster of relayed keys, from the first nodes that can help."""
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
        """Asks until every helper has answered. Raises RefusedError if one refuses."""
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
