"""An iterator that makes any training loop stop in time, and reports how far it got."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from flwr.app import Message

from sojourn.protocol import records
from sojourn.protocol.fleet import Assignment

Batch = TypeVar("Batch")


class LocalSteps:
    """Keeps to the steps and the time that a training message allows.

    steps = LocalSteps(message)
    for batch in steps.over(loader, epochs=5):
        ...
    metrics = MetricRecord({"num-examples": len(dataset), **steps.metrics})
    """

    def __init__(self, message: Message) -> None:
        assignment = Assignment.of(message)
        self.done = 0
        self._max_steps, self._full = assignment.steps, 0
        in_transit_s = max(0.0, time.time() - message.metadata.created_at)
        self._stop_s = time.monotonic() + assignment.train_s - in_transit_s

    def over(self, loader: Iterable[Batch], epochs: int = 1) -> Iterator[Batch]:
        """Yield at least one batch, and then each further one that should end in time."""
        self._full = epochs * len(loader) if isinstance(loader, Sized) else 0
        began_s = time.monotonic()
        for batch in itertools.chain.from_iterable(itertools.repeat(loader, epochs)):
            self.done += 1
            yield batch
            now_s = time.monotonic()
            next_ends_s = now_s + (now_s - began_s) / self.done
            if self.done >= self._max_steps or next_ends_s > self._stop_s:
                return

    @property
    def metrics(self) -> dict[str, int]:
        return {records.STEPS: self.done} | ({records.FULL_STEPS: self._full} if self._full else {})
