"""FedNova (Wang et al., 2020): w += (Σ p·a)·Σ p·Δ/a, which undoes unequal amounts of work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update, weighted_mean


class FedNova(Rule):
    """FedNova reads `num-steps`. A reply without it is taken to have done `full_steps`.

    local_momentum: that of the nodes' SGD.
    """

    needs_only_the_mean = True

    def __init__(self, *args: Any, local_momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.local_momentum = local_momentum

    def weighting(self) -> Weighting:
        return Weighting(momentum=self.local_momentum)

    def change(self, updates: Sequence[Update]) -> Vector:
        weights = [update.weight for update in updates]
        mean_work = np.average([update.work for update in updates], weights=weights)
        return weighted_mean(updates) * float(mean_work)
