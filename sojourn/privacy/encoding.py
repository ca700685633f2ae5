"""Weighted vectors as integers modulo 2³², bounded so that an honest sum cannot wrap."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import RefusedError

Words = NDArray[np.uint32]

ZERO_SLOTS = 4  # a wrong mask leaves them non-zero, except once in 2¹²⁸
TRAILER = 2 + ZERO_SLOTS  # after the values: the weight, the count of clipped values, the zeros
_BLOCK = 1 << 15  # values that are worked on while they are in the processor's cache


@dataclass(frozen=True)
class Decoded:
    mean: NDArray[np.float64]
    weight: float
    clipped: int
    resolution: float  # one step of the mean


@dataclass(frozen=True)
class Encoding:
    size: int
    largest_batch: int
    value_range: float  # of a value whose weight is `max_weight`
    max_weight: float

    def __post_init__(self) -> None:
        sound = self.size >= 1 and 2 <= self.largest_batch <= 2**20
        if not (sound and 0 < self.value_range < math.inf and 0 < self.max_weight < math.inf):
            raise RefusedError("the encoding's limits are not positive and finite")

    @property
    def slots(self) -> int:
        return self.size + TRAILER

    @property
    def bound(self) -> int:
        return (2**31 - 1) // self.largest_batch

    def encode(self, values: NDArray[Any], weight: float, random: np.random.Generator) -> Words:
        """[weight·values, weight, ...], rounded up or down at random so that no bias is left."""
        if values.shape != (self.size,) or not np.isfinite(values).all():
            raise RefusedError("its update has the wrong shape, or is not finite")
        if not 0 < weight <= self.max_weight:
            raise RefusedError("its weight is not between 0 and the strategy's max_weight")
        weight_units = max(1, round(weight * self._per_weight))
        scale = weight_units / self._per_weight * self._per_value
        slots, clipped = np.zeros(self.slots, np.int32), 0
        dither = random.random(_BLOCK)  # each value is unbiased even though blocks share it
        for start in range(0, self.size, _BLOCK):
            block = np.multiply(values[start : start + _BLOCK], scale, dtype=np.float64)
            if max(block.max(), -block.min()) > self.bound:
                clipped += int(np.count_nonzero(np.abs(block) > self.bound + 0.5))
                block.clip(-self.bound, self.bound, out=block)
            block += dither[: len(block)]
            slots[start : start + len(block)] = np.floor(block, out=block)
        slots[self.size : self.size + 2] = weight_units, min(clipped, self.bound)
        return slots.view(np.uint32)

    def decode(self, total: Words) -> Decoded:
        slots = total.view(np.int32)
        weight_units, clipped, *zeros = slots[self.size :].tolist()
        if any(zeros) or weight_units <= 0:
            raise RefusedError("the masks did not cancel")
        weight = weight_units / self._per_weight
        per_unit = self._per_value * weight
        return Decoded(slots[: self.size] / per_unit, weight, clipped, 1 / per_unit)

    @property
    def _per_value(self) -> float:
        return self.bound / (self.value_range * self.max_weight)

    @property
    def _per_weight(self) -> float:
        """A power of two, so that whole weights are carried exactly."""
        return float(2.0 ** math.floor(math.log2(self.bound / self.max_weight)))
