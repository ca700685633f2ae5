"""Where roadside units stand, and what they cover."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Cells:
    centres_m: Floats  # (units, 2)
    radius_m: float

    @classmethod
    def everywhere(cls) -> Self:
        return cls(np.zeros((1, 2)), math.inf)

    def distances_m(self, position_m: Floats) -> Floats:
        """From each position (a row) to each unit (a column)."""
        offset = position_m[:, None] - self.centres_m
        return np.asarray(np.hypot(offset[..., 0], offset[..., 1]))

    def covers(self, position_m: Floats) -> Flags:
        return np.asarray((self.distances_m(position_m) <= self.radius_m).any(axis=1))
