"""How much an update counts. The server applies these rules, or the vehicle, under a mask."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import InputError
from sojourn.protocol import records
from sojourn.protocol.fleet import UNLIMITED_STEPS

Amplification = Literal["none", "sqrt", "full", "scheduled"]
WeighBy = Literal["examples", "reports", "score"]
MAX_MASKED_ALPHA = 8.0


def beta(steps: float | None, full_steps: float | None) -> float:
    """Return the steps wanted over the steps done, or 1 where either is unknown."""
    return max(1.0, full_steps / steps) if steps and full_steps else 1.0


def wanted_steps(*limits: float | None) -> float | None:
    """Return S, the steps of a full local update: the lowest of the limits that are known."""
    return min((limit for limit in limits if limit and limit < UNLIMITED_STEPS), default=None)


def effective_steps(steps: float, momentum: float) -> float:
    """Return the sum of the factors with which SGD with momentum applies its gradients."""
    return float((steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum))


MIN_SCORE = 0.05


def jensen_shannon(counts: Sequence[float], reference: Sequence[float]) -> float:
    """Return the divergence in bits, which is 0 for the same shares and 1 for disjoint ones."""
    shares = np.maximum(np.array([counts, reference], float), 1e-300)
    shares /= shares.sum(axis=1, keepdims=True)
    return float((shares * np.log2(shares / shares.mean(axis=0))).sum() / 2)


@dataclass(frozen=True)
class HeterogeneityMeasure:
    """FedHeRM's score, with each term scaled to [0, 1] by public constants."""

    norm_scale: float = 1.0  # C: an update this long counts in full
    term_weights: tuple[float, ...] = (0.3, 0.4, 0.3)  # of norm, similarity and performance
    reference: tuple[float, ...] = ()  # the global label shares; even if empty

    def score(
        self, norm: float, counts: Sequence[float] | None = None, performance: float | None = None
    ) -> float:
        """Return the weighted mean of the terms that are switched on and known."""
        similarity = None
        if counts is not None:
            similarity = 1 - jensen_shannon(counts, self.reference or [1.0] * len(counts))
        terms = zip(
            self.term_weights, (norm / self.norm_scale, similarity, performance), strict=True
        )
        known = [(w, min(1.0, max(0.0, term))) for w, term in terms if w and term is not None]
        if not known:
            return 1.0
        mean = sum(weight * term for weight, term in known) / sum(weight for weight, _ in known)
        return max(MIN_SCORE, mean)

    def score_of(self, metrics: Mapping[str, Any], delta: NDArray[Any]) -> float:
        """Return the node's own score, or else a score from its update's norm alone."""
        return float(metrics.get(records.DHM_SCORE) or self.score(float(np.linalg.norm(delta))))

    def to_config(self) -> dict[str, Any]:
        return {"dhm": [float(x) for x in (self.norm_scale, *self.term_weights, *self.reference)]}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        values = config.get("dhm")
        return cls(values[0], tuple(values[1:4]), tuple(values[4:])) if values else None


@dataclass(frozen=True)
class Weighting:
    """How much one update counts, as data, so that a vehicle can apply it inside its mask.

    by: an update's weight is its number of `examples`, 1 for each of the `reports`, or DHM's
        `score`.
    amplification: the gain α of an update that did 1/β of its steps: 1, √β, β or the scheduler's.
    """

    by: WeighBy = "examples"
    examples_key: str = records.EXAMPLES
    takes_unfinished: bool = True
    amplification: Amplification = "none"
    max_alpha: float = math.inf
    momentum: float | None = None  # FedNova's: given, updates are divided by their work
    measure: Sequence[float] = ()  # DHM's, for a reply without a score
    full_steps: int | None = None  # S, where the strategy itself limits it

    def __post_init__(self) -> None:
        for name, kind in (("by", WeighBy), ("amplification", Amplification)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(f"{name} must be one of {get_args(kind)}, but is {value!r}.")

    @property
    def planned_gain(self) -> float:
        """The largest α that a masked update can have, for which its encoding must leave room."""
        return 1.0 if self.amplification == "none" else self.bounded().max_alpha

    def bounded(self) -> Self:
        """Return this with α capped, so that a server cannot make one masked update stand out."""
        return replace(self, max_alpha=min(self.max_alpha, MAX_MASKED_ALPHA))

    def weight(self, metrics: Mapping[str, Any], delta: NDArray[Any]) -> float:
        if measure := HeterogeneityMeasure.from_config({"dhm": self.measure}):
            return measure.score_of(metrics, delta)
        return float(metrics.get(self.examples_key, 0)) if self.by == "examples" else 1.0

    def alpha(self, steps: float | None, full_steps: float | None, cap: float) -> float:
        """Return α between 1 and β = S/s, from the steps really done (MR-VFL, Eq. 13)."""
        most = beta(steps, full_steps)
        wanted = {"none": 1.0, "sqrt": math.sqrt(most), "full": most, "scheduled": cap}
        return max(1.0, min(wanted[self.amplification], most, self.max_alpha))

    def gain_and_work(
        self, steps: float | None, full_steps: float | None, cap: float
    ) -> tuple[float, float]:
        if self.momentum is None:
            return self.alpha(steps, full_steps, cap), 1.0
        work = effective_steps(steps or full_steps or 1, self.momentum)
        return 1 / work, work
