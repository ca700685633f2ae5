"""Macro scheduling: a cohort that starts small and grows (MR-VFL, Eq. 31)."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Growth:
    first: int
    most: int
    rounds: int
    shape: Literal["sigmoid", "linear", "constant"] = "sigmoid"
    slope: float | None = None  # κ1
    midpoint: float | None = None  # κ2

    def __call__(self, server_round: int) -> int:
        share = 1.0
        if self.shape == "linear" and self.rounds > 1:
            share = min(1.0, (server_round - 1) / (self.rounds - 1))
        elif self.shape == "sigmoid":
            slope = 10 / self.rounds if self.slope is None else self.slope
            midpoint = self.rounds / 3 if self.midpoint is None else self.midpoint
            share = (1 + math.tanh(slope * (server_round - midpoint) / 2)) / 2
        return round(self.first + (self.most - self.first) * share)
