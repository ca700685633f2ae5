"""Telling a run that has diverged from one that only has bad rounds or bad vehicles."""

import math
from collections.abc import Iterable

from sojourn.fleet import Outcome
from sojourn.strategies.dispatcher import Attempt

NOT_FINITE = "NaN or infinity"  # in the reason for which an update was left out
MAX_LOSS_GROWTH = 100.0
MAX_EXCESS_UPDATES = 10


class Divergence:
    """A run has diverged when its loss explodes, or when most of its updates are not finite."""

    SAVED = ("_excess", "_updates", "_not_finite", "_was_high")

    def __init__(self, first_loss: float) -> None:
        self._first_loss, self._was_high = first_loss, False
        self._updates = self._not_finite = 0
        self._excess = 0  # of recent updates that were not finite, over those that were

    def cause(self, attempts: Iterable[Attempt], loss: float | None, is_last: bool) -> str:
        """Take in a round and its loss, if it was tested. Return the evidence, or nothing."""
        finite = [
            NOT_FINITE not in attempt.reason
            for attempt in attempts
            if attempt.outcome in (Outcome.DELIVERED, Outcome.BELOW_COHORT)
            or NOT_FINITE in attempt.reason
        ]
        self._updates += len(finite)
        self._not_finite += finite.count(False)
        self._excess = max(0, self._excess + finite.count(False) - finite.count(True))
        if self._excess >= MAX_EXCESS_UPDATES or (is_last and 2 * self._not_finite > self._updates):
            return f"{self._not_finite} of {self._updates} updates held {NOT_FINITE}"
        if loss is None or not math.isfinite(self._first_loss):
            return ""
        # An optimiser may overshoot once and recover, so a finite loss gets a second test.
        is_high = loss > MAX_LOSS_GROWTH * max(abs(self._first_loss), 1)
        exploded = not math.isfinite(loss) or (is_high and (self._was_high or is_last))
        self._was_high = is_high
        return f"the loss went from {self._first_loss:.3g} to {loss:.3g}" if exploded else ""
