"""Rounds without a barrier: a buffer of replies ends one, and the others work on."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from flwr.app import Message

from sojourn.fleet import Outcome
from sojourn.strategies.averaging import Averaging

_REJECTED = (Outcome.FAILED, Outcome.DEADLINE)


class Asynchronous(Averaging):
    """The cohort is how many nodes are kept at work, and `deadline_s` the longest turn to plan.

    buffer_size: the replies that make one change to the model.
    """

    keeps_partial_work = False
    default_buffer_size: ClassVar[int]

    def __init__(self, *args: Any, buffer_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.buffer_size = self.default_buffer_size if buffer_size is None else buffer_size
        if self.buffer_size < 1 or self.close_at:
            raise ValueError("buffer_size, and not close_at, ends a round; it must be at least 1")

    def top_up(self, arrived: int) -> list[Message]:
        dispatcher = self.dispatcher
        # A node that has just failed would likely fail again, and keep the round open for ever.
        failed = [a.vehicle for a in dispatcher.finished if a.outcome in _REJECTED]
        asked = [a.vehicle for a in dispatcher.enlisted if self.once_a_round]
        places = self.round.cohort - len(dispatcher.unsettled)
        deadline_s = dispatcher.fleet.now() + self.window_s
        return [self.summon(attempt) for attempt in self.plan(places, deadline_s, failed + asked)]

    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        self.dispatcher.send(messages)
        yield from self.more(self.buffer_size)

    def more(self, count: int, until_s: float = math.inf) -> Iterator[Message]:
        give_up_s = min(until_s, self.round.start_s + self.timeout_s)
        return self.dispatcher.gather(count, give_up_s, self.top_up)
