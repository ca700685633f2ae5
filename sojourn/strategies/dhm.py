"""FedHeRM's dynamic heterogeneity measure: w += Σ s·Δ / Σ s."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sojourn.protocol.weighting import HeterogeneityMeasure, Weighting
from sojourn.rounds.round import Rule


class DHM(Rule):
    """DHM weighs by the score that `sojourn.client.dhm_mod` adds to a reply.

    A reply without a score gets the one term that the server can work out, the update's norm.

    use_norm, use_similarity, use_performance: the three terms.
    norm_scale, reference: see `HeterogeneityMeasure`.
    """

    needs_only_the_mean = True

    def __init__(
        self,
        *args: Any,
        use_norm: bool = True,
        use_similarity: bool = True,
        use_performance: bool = True,
        norm_scale: float = 1.0,
        reference: Sequence[float] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if not norm_scale > 0:
            raise ValueError(f"norm_scale must be positive, but is {norm_scale}")
        used = (use_norm, use_similarity, use_performance)
        weights = np.multiply(HeterogeneityMeasure.term_weights, used)
        measure = HeterogeneityMeasure(norm_scale, tuple(weights), tuple(reference))
        self._config = measure.to_config()

    def node_config(self) -> dict[str, Any]:
        return self._config

    def weighting(self) -> Weighting:
        return Weighting(by="score", measure=self._config["dhm"])
