"""Messages in flight: who was sent what, what came back, and when to stop waiting."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import Message

from sojourn.fleet import Assignment, Fleet, Outcome
from sojourn.scheduler import Choice

log = logging.getLogger("flwr.sojourn")

UNSCHEDULED = Choice(row=-1, assignment=Assignment(), cell=0, upload_end_s=0.0)


@dataclass(eq=False)
class Attempt:
    """One vehicle's turn, from its scheduling to its outcome."""

    round: int
    vehicle: int
    start_s: float = 0.0
    choice: Choice = UNSCHEDULED
    predicted_sojourn_s: float = math.inf
    examples: int = 0  # as declared
    reports: int = 1  # more where it stands in for an opened batch
    steps: int = 0
    alpha: float | None = None
    message_id: str | None = None
    end_s: float | None = None
    outcome: Outcome | None = None
    reason: str = ""

    @property
    def assignment(self) -> Assignment:
        return self.choice.assignment


class Record(NamedTuple):
    """Of one vehicle's turns so far."""

    turns: int = 0
    deliveries: int = 0
    last_round: int = 0
    loss: float = 0.0


# From the number of replies that a round has, read or not, to the messages to send now.
TopUp = Callable[[int], list[Message]]


class Dispatcher:
    SAVED = ("outcomes", "records", "turns", "flying", "held", "_arrived")

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.outcomes: Counter[Outcome] = Counter()
        self.records: dict[int, Record] = {}
        self.turns = 0
        self.flying: dict[str, Attempt] = {}
        self.enlisted: list[Attempt] = []  # in this round
        self.finished: list[Attempt] = []  # in this round
        self.held: list[Attempt] = []  # uploaded, in a batch that is not yet open
        self._round = 0
        self._arrived: list[Attempt] = []
        self._by_message: dict[str, Attempt] = {}
        self._by_node: dict[int, Attempt] = {}

    @property
    def unsettled(self) -> list[Attempt]:
        return [*self.flying.values(), *self._arrived]

    def tally(self) -> str:
        counts = (f"{count} {outcome}" for outcome, count in (+self.outcomes).most_common())
        return ", ".join(counts) or "nobody scheduled"

    def begin_round(self, server_round: int) -> None:
        self._round = server_round
        self.enlisted, self.finished, self._by_node = [], [], {}
        self._by_message = {str(attempt.message_id): attempt for attempt in self.unsettled}

    def enlist(self, attempt: Attempt) -> None:
        self.enlisted.append(attempt)
        self.turns += 1
        record = self.records.get(attempt.vehicle, Record())
        self.records[attempt.vehicle] = record._replace(
            turns=record.turns + 1, last_round=attempt.round
        )
        self._by_node[attempt.vehicle] = attempt

    def attempt_of(self, reply: Message) -> Attempt | None:
        """Also finds it by node, for a caller who sent the messages without us."""
        by_id = self._by_message.get(reply.metadata.reply_to_message_id)
        return by_id or self._by_node.get(reply.metadata.src_node_id)

    def send(self, messages: Iterable[Message]) -> None:
        if not (messages := list(messages)):
            return
        attempts = []
        for message in messages:
            node = message.metadata.dst_node_id
            if node not in self._by_node or self._by_node[node].message_id is not None:
                self.enlist(Attempt(self._round, node, self.fleet.now()))  # a subclass's own
            attempts.append(self._by_node[node])
        for attempt, message_id in zip(attempts, self.fleet.push_messages(messages), strict=True):
            attempt.message_id = message_id
            self.flying[message_id] = self._by_message[message_id] = attempt

    def send_again(self, messages: dict[Attempt, Message]) -> None:
        """Ask for held updates once more. Each stays one attempt, with one outcome."""
        self.held = [attempt for attempt in self.held if attempt not in messages]
        for attempt in messages:
            self.outcomes[Outcome.DELIVERED] -= 1
            record = self.records[attempt.vehicle]
            self.records[attempt.vehicle] = record._replace(deliveries=record.deliveries - 1)
            attempt.outcome = attempt.message_id = attempt.end_s = None
            self._by_node[attempt.vehicle] = attempt
        self.send(messages.values())

    def gather(
        self,
        wanted: int,
        deadline_s: float,
        top_up: TopUp | None = None,
        batch: int = 1,
        until: Callable[[], bool] = lambda: False,
    ) -> Iterator[Message]:
        """Yield replies until `wanted` of them were not rejected, or the deadline (Eq. 15).

        Replies are fetched `batch` at a time, so that a simulation computes them side by side.
        """
        valid = 0
        while valid < wanted:
            count = min(wanted - valid, batch)
            self._await(count, deadline_s, top_up, valid, until)
            attempts, self._arrived = self._arrived[:count], self._arrived[count:]
            if not attempts:
                return
            replies = self.fleet.pull_messages([str(attempt.message_id) for attempt in attempts])
            for attempt, reply in zip(attempts, replies, strict=True):
                self._finish(attempt, Outcome.DELIVERED)
                if reply.has_error():
                    self.reject(reply, str(reply.error.reason))
                else:
                    yield reply
                valid += attempt.outcome is Outcome.DELIVERED

    def reject(self, reply: Message, reason: str, outcome: Outcome = Outcome.FAILED) -> None:
        """Leave a reply out. Done before the next is read, this keeps its place open."""
        attempt = self.attempt_of(reply)
        if outcome is Outcome.FAILED:
            node = attempt.vehicle if attempt else reply.metadata.src_node_id
            log.warning("Left out the reply of node %d: %s", node, reason)
        if attempt is None or attempt.vehicle not in self.records:
            self.outcomes[outcome] += 1
        else:
            attempt.reason = reason
            self._finish(attempt, outcome)

    def note_loss(self, node: int, loss: object) -> None:
        if node in self.records and isinstance(loss, float) and 0 <= loss < 1e9:
            self.records[node] = self.records[node]._replace(loss=loss)

    def hold(self, attempt: Attempt) -> None:
        self._finish(attempt, Outcome.DELIVERED)
        self.finished.remove(attempt)
        self.held.append(attempt)

    def release(self, attempts: list[Attempt], outcome: Outcome, reason: str = "") -> None:
        self.held = [attempt for attempt in self.held if attempt not in attempts]
        for attempt in attempts:
            attempt.reason = reason
            self._finish(attempt, outcome)
        self.finished += attempts

    def stand_in(self, message_id: str, attempt: Attempt) -> None:
        self._by_message[message_id] = attempt

    def recall(self, among: Collection[Attempt] | None = None) -> None:
        """Close the barrier on those of these who are still at work, or else on everyone."""
        attempts = [attempt for attempt in self.unsettled if among is None or attempt in among]
        self.flying = {i: attempt for i, attempt in self.flying.items() if attempt not in attempts}
        self._arrived = [attempt for attempt in self._arrived if attempt not in attempts]
        self.fleet.recall([str(attempt.message_id) for attempt in attempts])
        for attempt in attempts:
            self._finish(attempt, Outcome.DEADLINE)

    def _await(
        self,
        count: int,
        deadline_s: float,
        top_up: TopUp | None,
        valid: int,
        until: Callable[[], bool],
    ) -> None:
        fleet = self.fleet
        while True:
            self._note_endings()
            if len(self._arrived) >= count or fleet.now() >= deadline_s or fleet.ended or until():
                return
            if top_up:
                self.send(top_up(valid + len(self._arrived)))
            if not self.flying and (not top_up or len(fleet.statuses()) >= fleet.size):
                return  # nobody is at work, and nobody new can come
            fleet.wait_until(deadline_s)

    def _note_endings(self) -> None:
        for ending in self.fleet.endings():
            if attempt := self.flying.pop(ending.message_id, None):
                attempt.end_s = ending.time_s
                if ending.outcome is Outcome.DELIVERED:
                    self._arrived.append(attempt)
                else:
                    self._finish(attempt, ending.outcome)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        if attempt.outcome is None:
            self.finished.append(attempt)
        else:
            self.outcomes[attempt.outcome] -= 1
        self.outcomes[outcome] += 1
        record = self.records[attempt.vehicle]
        change = (outcome is Outcome.DELIVERED) - (attempt.outcome is Outcome.DELIVERED)
        self.records[attempt.vehicle] = record._replace(deliveries=record.deliveries + change)
        attempt.outcome = outcome
        if attempt.end_s is None:
            attempt.end_s = self.fleet.now()
