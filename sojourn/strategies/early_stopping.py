"""MR-VFL's Eq. 18, as early stopping with patience."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sojourn.errors import InputError


@dataclass
class EarlyStopping:
    """Stop after `patience` evaluations that beat the best by no more than `min_improvement`."""

    SAVED = ("_best", "_misses")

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
