"""FedAsync (Xie et al., 2019): each reply is mixed in as it arrives, less so when stale."""

from collections.abc import Sequence
from typing import Any

from sojourn.protocol import records
from sojourn.protocol.weights import Vector
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update


class FedAsync(Rule):
    """w = (1 − a)·w + a·wᵢ, with a = mixing·(1 + τ)^−exponent.

    hinge: if given, a = mixing up to this staleness, then mixing / (hinge_slope·(τ − hinge) + 1).
    proximal_mu: sent to the nodes as `proximal-mu`, as FedProx does.
    """

    keeps_partial_work = False
    default_buffer_size = 1

    def __init__(
        self,
        *args: Any,
        mixing: float = 0.6,
        exponent: float = 0.5,
        hinge: int | None = None,
        hinge_slope: float = 10.0,
        proximal_mu: float = 0.005,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.mixing, self.exponent = mixing, exponent
        self.hinge, self.hinge_slope = hinge, hinge_slope
        self.proximal_mu = proximal_mu

    def node_config(self) -> dict[str, Any]:
        return {records.PROXIMAL_MU: self.proximal_mu}

    def change(self, updates: Sequence[Update]) -> Vector:
        mixed = current = self.round.weights.parameters
        for update in updates:
            mixed = mixed + self._share(update.staleness) * (update.base + update.delta - mixed)
        return mixed - current

    def _share(self, staleness: int) -> float:
        if self.hinge is None:
            return float(self.mixing * (1 + staleness) ** -self.exponent)
        return self.mixing / (self.hinge_slope * max(0, staleness - self.hinge) + 1)
