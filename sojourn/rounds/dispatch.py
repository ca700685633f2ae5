"""Track a run's messages: who was sent what, what came back, and what became of it."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from flwr.app import Message

from sojourn.protocol.fleet import Assignment, Fleet, Outcome, Timing
from sojourn.scheduler import Choice
from sojourn.storage.state import State

log = logging.getLogger("flwr.sojourn")

UNSCHEDULED = Choice(row=-1, assignment=Assignment(), cell=0, upload_end_s=0.0)
BATCH = -1  # in place of a vehicle, where an attempt stands for an opened batch
PRIOR_DELIVERIES = 20  # so that one early loss does not double the cohort
_LOSSES = (Outcome.LEFT_COVERAGE, Outcome.LINK_LOST, Outcome.FAILED)


@dataclass(eq=False)
class Attempt:
    """One vehicle's local update, from its selection to its outcome."""

    round: int
    vehicle: int
    start_s: float = 0.0
    choice: Choice = UNSCHEDULED
    position_m: tuple[float, float] = (0.0, 0.0)  # when it was selected, as is its speed
    speed_mps: float = 0.0
    predicted_sojourn_s: float = math.inf
    examples: int = 0  # as declared
    reports: int = 1  # above 1 for the unmasked sum of a batch
    steps: int = 0
    alpha: float | None = None
    message_id: str | None = None
    end_s: float | None = None
    timing: Timing | None = None
    outcome: Outcome | None = None
    reason: str = ""

    @property
    def assignment(self) -> Assignment:
        return self.choice.assignment

    def state_dict(self) -> State:
        return asdict(self) | {"outcome": self.outcome and self.outcome.value}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        choice, timing, outcome = state["choice"], state["timing"], state["outcome"]
        parts: State = {
            "choice": Choice(**choice | {"assignment": Assignment(**choice["assignment"])}),
            "timing": timing and Timing(**timing),
            "outcome": outcome and Outcome(outcome),
        }
        return cls(**state | parts)


class History(NamedTuple):
    """One vehicle's attempts so far, and the loss that it last reported."""

    attempts: int = 0
    deliveries: int = 0
    last_round: int = 0
    loss: float = 0.0


class Dispatcher:
    """Sends, fetches and cancels when it is told to. It never waits, and decides nothing."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.outcomes: Counter[Outcome] = Counter()
        self.histories: dict[int, History] = {}
        self.dispatched = 0
        self.in_flight: dict[str, Attempt] = {}
        self.arrived: list[Attempt] = []  # and not yet fetched
        self.held: list[Attempt] = []  # fetched, in a masked batch that is not yet open
        self.begin_round(0)

    def begin_round(self, server_round: int) -> None:
        self._round = server_round
        self.selected: list[Attempt] = []
        self.finished: list[Attempt] = []
        self.accepted = 0  # replies that were fetched and not rejected
        self._by_node: dict[int, Attempt] = {}
        self._by_message = {str(attempt.message_id): attempt for attempt in self.unsettled}

    @property
    def unsettled(self) -> list[Attempt]:
        return [*self.in_flight.values(), *self.arrived]

    @property
    def loss_rate(self) -> float:
        """The share of attempts that were lost for another reason than a round's end."""
        lost = sum(self.outcomes[outcome] for outcome in _LOSSES)
        return lost / (lost + self.outcomes[Outcome.DELIVERED] + PRIOR_DELIVERIES)

    def tally(self) -> str:
        counts = (f"{count} {outcome}" for outcome, count in (+self.outcomes).most_common())
        return ", ".join(counts) or "nobody scheduled"

    def register(self, attempt: Attempt) -> None:
        """Count a selected vehicle's attempt, whose message is about to be sent."""
        self.selected.append(attempt)
        self.dispatched += 1
        history = self.histories.get(attempt.vehicle, History())
        self.histories[attempt.vehicle] = history._replace(
            attempts=history.attempts + 1, last_round=attempt.round
        )
        self._by_node[attempt.vehicle] = attempt

    def attempt_of(self, reply: Message) -> Attempt | None:
        """Find it by its message, or by its node for a caller who sent the messages without us."""
        by_id = self._by_message.get(reply.metadata.reply_to_message_id)
        return by_id or self._by_node.get(reply.metadata.src_node_id)

    def send(self, messages: Iterable[Message]) -> None:
        if not (messages := list(messages)):
            return
        attempts = []
        for message in messages:
            node = message.metadata.dst_node_id
            if node not in self._by_node or self._by_node[node].message_id is not None:
                # A user's `configure_train` has made this message without `message_for`.
                self.register(Attempt(self._round, node, self.fleet.now()))
            attempts.append(self._by_node[node])
        for attempt, message_id in zip(attempts, self.fleet.push_messages(messages), strict=True):
            attempt.message_id = message_id
            self.in_flight[message_id] = self._by_message[message_id] = attempt

    def send_again(self, messages: Mapping[Attempt, Message]) -> None:
        """Ask for held updates once more. Each stays one attempt, with one outcome."""
        self.held = [attempt for attempt in self.held if attempt not in messages]
        for attempt in messages:
            self._count(attempt, -1)
            attempt.outcome = attempt.message_id = attempt.end_s = attempt.timing = None
            self._by_node[attempt.vehicle] = attempt
        self.send(messages.values())

    def poll(self) -> None:
        """Take note of the replies that have arrived, and of the messages that were lost."""
        for ending in self.fleet.endings():
            if attempt := self.in_flight.pop(ending.message_id, None):
                attempt.end_s, attempt.timing = ending.time_s, ending.timing
                if ending.outcome is Outcome.DELIVERED:
                    self.arrived.append(attempt)
                else:
                    self.finish(attempt, ending.outcome)

    def fetch(self, count: int) -> list[Message]:
        """Return up to this many replies. They count as delivered unless they are rejected."""
        attempts, self.arrived = self.arrived[:count], self.arrived[count:]
        for attempt in attempts:
            self.finish(attempt, Outcome.DELIVERED)
        return list(self.fleet.pull_messages([str(attempt.message_id) for attempt in attempts]))

    def reject(self, reply: Message, reason: str, outcome: Outcome = Outcome.FAILED) -> None:
        """Leave a reply out, which opens its slot again."""
        attempt = self.attempt_of(reply)
        if outcome is Outcome.FAILED:
            node = attempt.vehicle if attempt else reply.metadata.src_node_id
            log.warning("Left out the reply of node %d: %s", node, reason)
        if attempt is None or attempt.vehicle == BATCH:
            self.outcomes[outcome] += 1
        else:
            self.finish(attempt, outcome, reason)

    def note_loss(self, node: int, loss: object) -> None:
        if node in self.histories and isinstance(loss, float) and 0 <= loss < 1e9:
            self.histories[node] = self.histories[node]._replace(loss=loss)

    def hold(self, attempt: Attempt) -> None:
        """Keep a masked report's outcome open until its batch is."""
        self.finish(attempt, Outcome.DELIVERED)
        self.finished.remove(attempt)
        self.held.append(attempt)

    def release(self, attempts: list[Attempt], outcome: Outcome, reason: str = "") -> None:
        self.held = [attempt for attempt in self.held if attempt not in attempts]
        for attempt in attempts:
            self.finish(attempt, outcome, reason)
        self.finished += attempts

    def register_batch(self, message_id: str, server_round: int, reports: int) -> None:
        """Let the reply to this id stand for an opened batch."""
        self._by_message[message_id] = Attempt(server_round, BATCH, reports=reports)

    def cancel(self, among: Collection[Attempt] | None = None) -> None:
        """Give up on those of these attempts that are unsettled, or else on all that are."""
        attempts = [attempt for attempt in self.unsettled if among is None or attempt in among]
        self.in_flight = {i: each for i, each in self.in_flight.items() if each not in attempts}
        self.arrived = [attempt for attempt in self.arrived if attempt not in attempts]
        timings = self.fleet.cancel([str(attempt.message_id) for attempt in attempts])
        for attempt in attempts:
            attempt.timing = timings.get(str(attempt.message_id), attempt.timing)
            self.finish(attempt, Outcome.DEADLINE)

    def finish(self, attempt: Attempt, outcome: Outcome, reason: str = "") -> None:
        """Set an attempt's outcome, or correct it."""
        if attempt.outcome is None:
            self.finished.append(attempt)
        self._count(attempt, -1)
        attempt.outcome, attempt.reason = outcome, reason
        self._count(attempt, 1)
        if attempt.end_s is None:
            attempt.end_s = self.fleet.now()

    def _count(self, attempt: Attempt, change: int) -> None:
        if attempt.outcome:
            self.outcomes[attempt.outcome] += change
        if attempt.outcome is Outcome.DELIVERED:
            self.accepted += change
            history = self.histories[attempt.vehicle]
            self.histories[attempt.vehicle] = history._replace(
                deliveries=history.deliveries + change
            )

    def state_dict(self) -> State:
        return {
            "outcomes": {outcome.value: count for outcome, count in self.outcomes.items()},
            "histories": {node: list(history) for node, history in self.histories.items()},
            "dispatched": self.dispatched,
            "in_flight": [attempt.state_dict() for attempt in self.in_flight.values()],
            "arrived": [attempt.state_dict() for attempt in self.arrived],
            "held": [attempt.state_dict() for attempt in self.held],
        }

    def load_state_dict(self, state: State) -> None:
        self.outcomes = Counter({Outcome(name): n for name, n in state["outcomes"].items()})
        self.histories = {node: History(*row) for node, row in state["histories"].items()}
        self.dispatched = state["dispatched"]
        in_flight, self.arrived, self.held = (
            list(map(Attempt.from_state_dict, state[key]))
            for key in ("in_flight", "arrived", "held")
        )
        self.in_flight = {str(attempt.message_id): attempt for attempt in in_flight}
