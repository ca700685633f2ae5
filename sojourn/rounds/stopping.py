"""When to stop a run before its last round: it has stopped improving, or it has diverged."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sojourn.errors import InputError
from sojourn.protocol.fleet import Outcome
from sojourn.rounds.dispatch import Attempt
from sojourn.storage.state import State

NOT_FINITE = "NaN or infinity"  # in the reason for which an update was left out
MAX_LOSS_GROWTH = 100.0
MAX_EXCESS_UPDATES = 10


@dataclass
class EarlyStopping:
    """Stop after `patience` evaluations that beat the best by no more than `min_improvement`.

    This is MR-VFL's Eq. 18.
    """

    patience: int
    min_improvement: float = 0.0
    metric: str = "loss"
    lower_is_better: bool = True
    _best: float = field(default=math.inf, init=False)
    _misses: int = field(default=0, init=False)

    def should_stop(self, metrics: Mapping[str, Any]) -> bool:
        if self.metric not in metrics:
            raise InputError(f"Early stopping watches {self.metric!r}, but got {sorted(metrics)}.")
        value = metrics[self.metric] * (1 if self.lower_is_better else -1)
        if self._best - value > self.min_improvement:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
        return self._misses >= self.patience

    def state_dict(self) -> State:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: State) -> None:
        self._best, self._misses = state["best"], state["misses"]


class Divergence:
    """A run has diverged when its loss explodes, or when most of its updates are not finite."""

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

    def state_dict(self) -> State:
        counts = {"updates": self._updates, "not_finite": self._not_finite}
        return counts | {"excess": self._excess, "was_high": self._was_high}

    def load_state_dict(self, state: State) -> None:
        self._updates, self._not_finite = state["updates"], state["not_finite"]
        self._excess, self._was_high = state["excess"], state["was_high"]
