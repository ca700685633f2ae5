"""An ordinary Grid seen as a Fleet: nodes that are all alike, on the wall clock."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, cast

from flwr.app import Message
from flwr.serverapp import Grid

from sojourn.errors import RunFailedError
from sojourn.protocol.fleet import Beacons, Ending, Fleet, Outcome, Timing, VehicleStatus, split_off
from sojourn.protocol.flower_internals import is_on_superlink
from sojourn.radio.channel import Cells
from sojourn.rounds.dispatch import log
from sojourn.rounds.superlink import LINK_ERRORS, SuperLink
from sojourn.storage.state import State

MIN_GRACE_S = 15.0  # for a cancelled node to answer, before its message counts as lost
MAX_OUTAGE_S = 60.0  # for which calls to the Grid may keep failing


class Transport(Protocol):
    """The methods of a Grid that a fleet needs."""

    def get_node_ids(self) -> Iterable[int]: ...

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]: ...


def without_stalls(grid: Transport) -> Transport:
    """Wrap a Grid whose `pull_messages` would wait for a node, and leave any other as it is."""
    return SuperLink(cast(Grid, grid)) if is_on_superlink(grid) else grid


class GridFleet(Fleet):
    virtual = False
    cells = Cells.everywhere()
    band_hz = math.inf
    overhead_s = 0.0
    poll_s = 0.05

    def __init__(self, grid: Transport) -> None:
        self._grid = without_stalls(grid)
        self.lossy = is_on_superlink(grid)  # whether a link can lose a message without a word
        self.max_wait_s = math.inf  # after which a message that nobody cancelled counts as lost
        self._began_s = time.monotonic()
        # A node cannot be interrupted, so it stays busy until it answers even if cancelled.
        self._busy: dict[str, int] = {}
        self._sent_s: dict[str, float] = {}  # of every message that is not yet answered
        self._cancelled: dict[str, float] = {}  # when each one's node is free without an answer
        self._lapses: Counter[int] = Counter()  # how often in a row a node was freed in that way
        self._aside: set[int] = set()
        self._connected: set[int] = set()
        self._failing_since_s: dict[str, float] = {}
        self._replies: dict[str, Message] = {}
        self._endings: list[Ending] = []

    def now(self) -> float:
        return time.monotonic() - self._began_s

    def wait_until(self, time_s: float) -> None:
        if not self._poll():
            time.sleep(max(0.0, min(self.poll_s, time_s - self.now())))
            self._poll()

    def listen(self, hear: Callable[[Beacons], None]) -> None:
        """These nodes send no beacons."""

    def wait_for_vehicles(self, count: int) -> None:
        self._poll()
        for polls in itertools.count():
            if (connected := len(self._node_ids())) >= count:  # helpers count too
                return
            if polls % 200 == 0:
                log.info("Waiting for nodes to connect: %d of %d.", connected, count)
            time.sleep(self.poll_s)

    @property
    def size(self) -> int:
        return len(self._node_ids() - self._aside)

    def statuses(self) -> VehicleStatus:
        free = self._node_ids() - self._aside - {*self._busy.values()}
        return VehicleStatus.alike(sorted(free))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        nodes = [message.metadata.dst_node_id for message in messages]
        ids: list[str] = []
        with self._tolerating_outage("send messages"):
            ids = list(self._grid.push_messages(messages))
        if len(ids) != len(nodes) or not all(ids):
            # Flower gives no id to a message that it refused, as to a node that has just gone.
            taken = set(filter(None, ids))
            ids = [message.metadata.message_id for message in messages]
            for index, message_id in enumerate(ids):
                if message_id not in taken:
                    ids[index] = f"refused {nodes[index]} {self.now()}"
                    self._endings.append(Ending(ids[index], Outcome.LINK_LOST, self.now()))
        refused = {ending.message_id for ending in self._endings}
        sent = {i: node for i, node in zip(ids, nodes, strict=True) if i not in refused}
        self._busy |= sent
        self._sent_s |= dict.fromkeys(sent, self.now())
        return ids

    def endings(self) -> list[Ending]:
        endings, self._endings = self._endings, []
        return endings

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def cancel(self, message_ids: Iterable[str]) -> dict[str, Timing]:
        cancelled = dict.fromkeys(message_ids)
        timings = split_off(self._endings, cancelled)
        for message_id in cancelled:
            self._replies.pop(message_id, None)
            if self._is_awaited(message_id):
                self._cancelled[message_id] = self.now() + self._grace_s(message_id)
                if timing := self._timing(message_id):
                    timings[message_id] = timing
        return timings

    def hurry(self, message_ids: Iterable[str]) -> None:
        """Flower gives a node one message at a time, so there is only waiting."""

    def stationary(self) -> list[int]:
        return sorted(self._node_ids())

    def set_aside(self, node_ids: Iterable[int]) -> None:
        self._aside.update(node_ids)

    def ask(self, messages: list[Message], timeout_s: float) -> list[Message]:
        give_up_s = self.now() + timeout_s
        # Two messages at once to a simulated node would lose an update of its state.
        nodes = {message.metadata.dst_node_id for message in messages} - self._aside
        while not self.lossy and nodes & {*self._busy.values()} and self.now() < give_up_s:
            self.wait_until(give_up_s)
        ids = self.push_messages(messages)
        while any(map(self._is_awaited, ids)) and self.now() < give_up_s:
            self.wait_until(give_up_s)
        replies = self.pull_messages([i for i in ids if i in self._replies])
        self.cancel(ids)
        return replies

    def state_dict(self) -> State:
        return {"now_s": self.now()}

    def load_state_dict(self, state: State) -> None:
        self._began_s = time.monotonic() - state["now_s"]

    def _end(self, message_id: str, outcome: Outcome) -> None:
        timing = self._timing(message_id)
        self._endings.append(Ending(message_id, outcome, self.now(), timing))

    def _timing(self, message_id: str) -> Timing | None:
        """A plain Grid's nodes say nothing of how their time was spent."""
        return None

    def _is_awaited(self, message_id: str) -> bool:
        return message_id in self._busy and message_id not in self._cancelled

    def _grace_s(self, message_id: str) -> float:
        """Return how long a cancelled message keeps its node busy, if no answer comes.

        A node that lost the message to a cut link never answers, and looks just like a slow one.
        The time doubles with each lapse, so that messages do not pile up at a slow node.
        """
        age_s = self.now() - self._sent_s[message_id]
        return max(age_s, MIN_GRACE_S) * 2.0 ** self._lapses[self._busy[message_id]]

    def _poll(self) -> bool:
        replies: list[Message] = []
        if self._sent_s:
            with self._tolerating_outage("fetch replies"):
                replies = list(self._grid.pull_messages(list(self._sent_s)))
        for reply in replies:
            message_id = reply.metadata.reply_to_message_id
            if self._is_awaited(message_id):
                self._replies[message_id] = reply
                self._end(message_id, Outcome.DELIVERED)
                del self._lapses[self._busy[message_id]]
            for unanswered in (self._sent_s, self._busy, self._cancelled):
                unanswered.pop(message_id, None)
        if self.lossy:
            self._free_silent_nodes()
        return bool(replies)

    def _free_silent_nodes(self) -> None:
        """Let nodes that stay silent be asked again. A late reply is still fetched and dropped."""
        now_s = self.now()
        for message_id, node in list(self._busy.items()):
            if now_s >= self._cancelled.get(message_id, self._sent_s[message_id] + self.max_wait_s):
                if self._is_awaited(message_id):
                    self._end(message_id, Outcome.LINK_LOST)
                self._cancelled.pop(message_id, None)
                del self._busy[message_id]
                self._lapses[node] += 1

    def _node_ids(self) -> set[int]:
        with self._tolerating_outage("list its nodes"):
            self._connected = set(self._grid.get_node_ids())
        return self._connected

    @contextlib.contextmanager
    def _tolerating_outage(self, action: str) -> Iterator[None]:
        """Go on without the result of a call to the Grid that fails, unless it keeps failing."""
        try:
            yield
        except LINK_ERRORS as error:
            if action not in self._failing_since_s:
                log.warning("The Grid failed to %s (%r). The run goes on.", action, error)
            if self.now() - self._failing_since_s.setdefault(action, self.now()) > MAX_OUTAGE_S:
                raise RunFailedError(
                    f"The Grid has failed to {action} for over {MAX_OUTAGE_S:g} s ({error!r}). "
                    "See the SuperLink's log."
                ) from error
        else:
            self._failing_since_s.pop(action, None)
