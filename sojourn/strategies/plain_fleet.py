"""An ordinary Grid seen as a Fleet: nodes that are all alike, on the wall clock."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from flwr.app import Message

from sojourn.fleet import Beacons, Ending, Fleet, Outcome, VehicleStatus
from sojourn.radio.cells import Cells
from sojourn.strategies.dispatcher import log


class Wires(Protocol):
    """As much of a Grid as a fleet needs."""

    def get_node_ids(self) -> Iterable[int]: ...

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]: ...


class PlainFleet(Fleet):
    virtual = False
    cells = Cells.everywhere()
    band_hz = math.inf
    overhead_s = 0.0
    poll_s = 0.05

    def __init__(self, grid: Wires) -> None:
        self._grid = grid
        self._began_s = time.monotonic()
        # A node cannot be interrupted, so it stays busy until it answers even if recalled.
        self._busy: dict[str, int] = {}
        self._aside: set[int] = set()
        self._recalled: set[str] = set()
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
            if (connected := len(list(self._grid.get_node_ids()))) >= count:  # helpers count too
                return
            if polls % 200 == 0:
                log.info("Waiting for nodes to connect: %d of %d.", connected, count)
            time.sleep(self.poll_s)

    @property
    def size(self) -> int:
        return len({*self._grid.get_node_ids()} - self._aside)

    def statuses(self) -> VehicleStatus:
        free = {*self._grid.get_node_ids()} - self._aside - {*self._busy.values()}
        return VehicleStatus.alike(sorted(free))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        nodes = [message.metadata.dst_node_id for message in messages]
        ids = list(self._grid.push_messages(messages))
        if len(ids) != len(nodes) or None in ids:
            # Flower leaves out a message that it refused, as to a node that has just gone.
            taken = set(ids)
            ids = [message.metadata.message_id for message in messages]
            for index, message_id in enumerate(ids):
                if message_id not in taken:
                    ids[index] = f"refused {nodes[index]} {self.now()}"
                    self._endings.append(Ending(ids[index], Outcome.LINK_LOST, self.now()))
        refused = {ending.message_id for ending in self._endings}
        self._busy |= {i: node for i, node in zip(ids, nodes, strict=True) if i not in refused}
        return ids

    def endings(self) -> list[Ending]:
        endings, self._endings = self._endings, []
        return endings

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def recall(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            self._replies.pop(message_id, None)
            if message_id in self._busy:
                self._recalled.add(message_id)

    def hurry(self, message_ids: Iterable[str]) -> None:
        """Flower gives a node one message at a time, so there is only waiting."""

    def stationary(self) -> list[int]:
        return sorted(self._grid.get_node_ids())

    def set_aside(self, node_ids: Iterable[int]) -> None:
        self._aside.update(node_ids)

    def ask(self, messages: list[Message], timeout_s: float) -> list[Message]:
        give_up_s = self.now() + timeout_s
        # Two messages at once to a simulated node would lose an update of its state.
        nodes = {message.metadata.dst_node_id for message in messages} - self._aside
        while nodes & {*self._busy.values()} and self.now() < give_up_s:
            self.wait_until(give_up_s)
        ids = self.push_messages(messages)
        while any(i in self._busy for i in ids) and self.now() < give_up_s:
            self.wait_until(give_up_s)
        replies = self.pull_messages([i for i in ids if i in self._replies])
        self._endings = [ending for ending in self._endings if ending.message_id not in ids]
        self.recall(ids)
        return replies

    def _poll(self) -> bool:
        replies = list(self._grid.pull_messages(list(self._busy))) if self._busy else []
        for reply in replies:
            message_id = reply.metadata.reply_to_message_id
            self._busy.pop(message_id, None)
            if message_id in self._recalled:
                self._recalled.remove(message_id)
            else:
                self._replies[message_id] = reply
                self._endings.append(Ending(message_id, Outcome.DELIVERED, self.now()))
        return bool(replies)
