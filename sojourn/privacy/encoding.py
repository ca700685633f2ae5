"""Weighted vectors as integers modulo 2³², bounded so that an honest sum cannot wrap.

A value usually takes one word. Where that is too little, it is written with further digits above
or below, a word each. Digits are summed apart, and leave room so that no sum carries.
"""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import RefusedError

Words = NDArray[np.uint32]

ZERO_SLOTS = 3  # a wrong mask leaves them non-zero, except once in 2⁹⁶
TRAILER = 2 + ZERO_SLOTS  # the count of clipped values, the vote on faintness, and the zeros
MIN_DETAIL_UNITS = 2**10  # an update that spans fewer rounding steps is called faint
ZOOM = 2**8  # faint updates are this much finer in the same word, and still far from its limit
MAX_EXTRA_WORDS = 8  # above and below each, which reaches past both ends of single precision
_BLOCK = 1 << 15  # values that are worked on while they are in the processor's cache


@dataclass(frozen=True)
class Decoded:
    mean: NDArray[np.float64]
    weight: float
    clipped: int  # how many values were out of range; if any was, the mean is wrong
    faint: bool  # most of the updates that moved at all were too small for the rounding


@dataclass(frozen=True)
class Width:
    """How an encoding differs from one word over the expected range."""

    high_words: int = 0
    low_words: int = 0
    zoomed: bool = False

    def __post_init__(self) -> None:
        if not {self.high_words, self.low_words} <= {*range(MAX_EXTRA_WORDS + 1)}:
            raise RefusedError("the encoding has too many words")

    @property
    def words(self) -> int:
        """The number of words that each value, and the weight, takes."""
        return self.high_words + 1 + self.low_words

    def after(self, opened: Decoded) -> Self | None:
        """Return the width to try next, or None if this one has carried the sum faithfully."""
        if opened.clipped:
            if self.high_words == MAX_EXTRA_WORDS:
                raise RefusedError("its updates are so large that they count as NaN or infinity")
            return replace(self, high_words=self.high_words + 1)
        if not opened.faint or self.low_words == MAX_EXTRA_WORDS:
            return None
        if self.words == 1 and not self.zoomed:
            return replace(self, zoomed=True)
        return replace(self, low_words=self.low_words + 1)

    def covering(self, other: Self) -> Self:
        return type(self)(*map(max, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Encoding:
    size: int
    largest_batch: int
    value_range: float  # of a value whose weight is `max_weight`, at the usual width
    max_weight: float
    width: Width = Width()

    def __post_init__(self) -> None:
        sound = self.size >= 1 and 2 <= self.largest_batch <= 2**20
        if not (sound and 0 < self.value_range < math.inf and 0 < self.max_weight < math.inf):
            raise RefusedError("the encoding's limits are not positive and finite")

    @property
    def slots(self) -> int:
        return self.width.words * (self.size + 1) + TRAILER

    @property
    def bound(self) -> int:
        return (2**31 - 1) // self.largest_batch

    @property
    def weight_limit(self) -> float:
        return self.max_weight * self._base**self.width.high_words

    def encode(
        self, values: NDArray[Any], weight: float, random: np.random.Generator, detail: float = 0.0
    ) -> Words:
        """Encode weight·values and the weight, rounding at random so that no bias is left.

        detail: the size of the smallest change that rounding must preserve, or 0 for none.
        """
        if values.shape != (self.size,):
            raise RefusedError("its update has the wrong shape")
        if not np.isfinite(values).all():
            raise RefusedError("its update holds NaN or infinity")
        if not 0 < weight <= self.weight_limit:
            raise RefusedError("its weight is not positive, or is too large")
        weight_units = max(1, round(weight * self._per_weight))
        scale = weight_units / self._per_weight * self._per_value
        slots, clipped = np.zeros(self.slots, np.int32), 0
        digits, limit = self._digits(slots), self.bound * self._base ** (self.width.words - 1)
        dither = random.random(_BLOCK)  # each value is unbiased even though blocks share it
        for start in range(0, self.size, _BLOCK):
            block = np.multiply(values[start : start + _BLOCK], scale, dtype=np.float64)
            if max(block.max(), -block.min()) > limit:
                clipped += int(np.count_nonzero(np.abs(block) > limit + 0.5))
                block.clip(-limit, limit, out=block)
            self._write(block, dither[: len(block)], digits[:, start : start + len(block)])
        self._write(np.array([weight_units], float), np.zeros(1), digits[:, self.size :])
        is_faint = detail * weight * self._per_value < MIN_DETAIL_UNITS
        vote = 0 if not detail else 1 if is_faint else -1
        slots[-TRAILER:-ZERO_SLOTS] = min(clipped, self.bound), vote
        return slots.view(np.uint32)

    def overflow(self) -> Words:
        """Return the stand-in for an update whose weight is too large, which counts as clipped."""
        slots = np.zeros(self.slots, np.int32)
        self._digits(slots)[-1, -1] = slots[-TRAILER] = 1
        return slots.view(np.uint32)

    def decode(self, total: Words) -> Decoded:
        slots = total.view(np.int32)
        clipped, votes, *zeros = slots[-TRAILER:].tolist()
        highest, *lower = self._digits(slots)
        units = highest.astype(np.float64)
        for digit in lower:
            units = units * self._base + digit
        if any(zeros) or abs(votes) > self.largest_batch or units[-1] <= 0:
            raise RefusedError("the masks did not cancel")
        weight = float(units[-1]) / self._per_weight
        units /= self._per_value * weight
        return Decoded(units[:-1], weight, clipped, faint=votes > 0)

    def _digits(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return a view with a row for each word, highest first. The last column is the weight."""
        return slots[:-TRAILER].reshape(self.width.words, self.size + 1)

    def _write(
        self, units: NDArray[np.float64], dither: NDArray[np.float64], digits: NDArray[np.int32]
    ) -> None:
        for row in range(self.width.words - 1):
            place = self._base ** (self.width.words - 1 - row)
            digits[row] = np.trunc(units / place)
            units -= digits[row] * place
        units += dither
        digits[-1] = np.floor(units, out=units)

    @property
    def _base(self) -> float:
        """The digits' base is a power of two, so that taking a value apart loses nothing."""
        return float(1 << (self.bound.bit_length() - 1))

    @property
    def _per_value(self) -> float:
        usual = self.bound / (self.value_range * self.max_weight)
        return usual * (ZOOM if self.width.zoomed else 1) * self._base**self.width.low_words

    @property
    def _per_weight(self) -> float:
        """The units per weight are a power of two, so that whole weights are carried exactly."""
        whole = float(2.0 ** math.floor(math.log2(self.bound / self.max_weight)))
        return whole * self._base**self.width.low_words
