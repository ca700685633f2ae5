"""Amplification-based vehicular federated learning (MR-VFL, Algorithm 1).

A vehicle trains for the steps that fit, and its update is scaled towards what all its steps
would have given: w += Σ n·α·Δ / Σ n over the arrivals.
"""

import math
from typing import Any, get_args

from sojourn.protocol.weighting import Amplification, Weighting
from sojourn.rounds.round import Rule


class AVFL(Rule):
    """AVFL reads each reply's `num-steps` metric. Without one, it equals FedAvg.

    amplification: α for a node that did 1/β of its steps: `none` (1), `sqrt` (√β), `full` (β),
        or `scheduled` (the scheduler's cap). Much of it can cost accuracy: see docs/papers.md.
    max_alpha: the ceiling of α.
    """

    needs_only_the_mean = True

    def __init__(
        self,
        *args: Any,
        amplification: Amplification = "scheduled",
        max_alpha: float = math.inf,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if amplification not in get_args(Amplification):
            raise ValueError(f"amplification must be one of {get_args(Amplification)}")
        if not max_alpha >= 1:
            raise ValueError("max_alpha must be at least 1")
        self.amplification, self.max_alpha = amplification, max_alpha

    def weighting(self) -> Weighting:
        return Weighting(amplification=self.amplification, max_alpha=self.max_alpha)
