"""How much an update counts. The server applies these rules, or the vehicle, under a mask."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Amplification = Literal["none", "sqrt", "full", "scheduled"]


def amplification_factor(rule: Amplification, beta: float, cap: float, max_alpha: float) -> float:
    """α of MR-VFL's Eq. 13: between 1 and β = S/s, from the steps really done."""
    wanted = {"none": 1.0, "sqrt": math.sqrt(beta), "full": beta, "scheduled": cap}[rule]
    return max(1.0, min(wanted, beta, max_alpha))


LEAST_SCORE = 0.05


def jensen_shannon(counts: Sequence[float], reference: Sequence[float]) -> float:
    """In bits, so from 0 for the same shares to 1 for disjoint ones."""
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
        """A term that is switched off or unknown leaves its weight to the others."""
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
        return max(LEAST_SCORE, mean)

    def to_config(self) -> dict[str, Any]:
        return {"dhm": [float(x) for x in (self.norm_scale, *self.term_weights, *self.reference)]}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        values = config.get("dhm")
        return cls(values[0], tuple(values[1:4]), tuple(values[4:])) if values else None
