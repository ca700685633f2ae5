"""A real SuperLink's Grid, read so that no node's upload holds up another's.

A SuperLink announces a reply as soon as its upload begins, and only once. Flower's own
`pull_messages` then waits for all its parts, one reply after another, and gives up on a silent
link only after three minutes. Here, a reply that is not yet whole is left for a later call.
"""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from sojourn.protocol import flower_internals
from sojourn.protocol.flower_internals import HTTP_GRID_SINCE, Upload, announced_uploads, dotted
from sojourn.rounds.dispatch import log

LINK_ERRORS = flower_internals.link_errors()
MIN_BACKOFF_S, MAX_BACKOFF_S = 0.1, 1.0  # between two looks at an upload that is not whole
PUSH_BACKOFFS_S = (0.2, 1.0)


@dataclass
class _Pending:
    upload: Upload
    next_look_s: float = 0.0
    backoff_s: float = MIN_BACKOFF_S


class SuperLink:
    """The methods of a Grid that a fleet needs. None of them waits for a node."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._pending: dict[str, _Pending] = {}  # by the id of the message that it answers
        self._sees_parts = flower_internals.FLOWER >= HTTP_GRID_SINCE
        if not self._sees_parts:
            log.warning(
                "On Flower %s, a link that is cut during an upload can hold up a round beyond its "
                "deadline. To avoid that, use Flower %s or later.",
                dotted(flower_internals.FLOWER),
                dotted(HTTP_GRID_SINCE),
            )

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Try again after an error. The SuperLink knows a message by its hash, and keeps one."""
        messages = list(messages)
        for backoff_s in PUSH_BACKOFFS_S:
            with contextlib.suppress(*LINK_ERRORS):
                return self._grid.push_messages(messages)
            time.sleep(backoff_s)
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that are whole by now."""
        message_ids = list(message_ids)
        if not self._sees_parts:
            return list(self._grid.pull_messages(message_ids))
        if unannounced := [i for i in message_ids if i not in self._pending]:
            uploads = announced_uploads(self._grid, unannounced)
            self._pending |= {i: _Pending(uploads[i]) for i in unannounced if i in uploads}
        replies = (self._look(i) for i in message_ids if i in self._pending)
        return [reply for reply in replies if reply is not None]

    def _look(self, message_id: str) -> Message | None:
        pending = self._pending[message_id]
        if time.monotonic() < pending.next_look_s:
            return None
        with contextlib.suppress(*LINK_ERRORS):  # the parts fetched so far are kept
            if (reply := pending.upload.fetch()) is not None:
                del self._pending[message_id]
                return reply
        pending.next_look_s = time.monotonic() + pending.backoff_s
        pending.backoff_s = min(2 * pending.backoff_s, MAX_BACKOFF_S)
        return None
