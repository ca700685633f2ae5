"""Planned use of one cell's band over time."""

import bisect
import math


class Calendar:
    def __init__(self, band_hz: float) -> None:
        self._band_hz = band_hz
        self._times_s = [-math.inf]
        self._used_hz = [0.0]  # from each time until the next

    def earliest_s(self, ready_s: float, air_s: float, bandwidth_hz: float) -> float:
        """The first start, from `ready_s` on, with this much bandwidth free throughout."""
        start_s = ready_s
        for index in range(bisect.bisect_right(self._times_s, ready_s) - 1, len(self._times_s) - 1):
            if self._times_s[index] >= start_s + air_s:
                break
            if self._used_hz[index] + bandwidth_hz > self._band_hz:
                start_s = self._times_s[index + 1]
        return start_s

    def book(self, start_s: float, end_s: float, bandwidth_hz: float) -> None:
        for index in range(self._split(start_s), self._split(end_s)):
            self._used_hz[index] += bandwidth_hz

    def _split(self, time_s: float) -> int:
        index = bisect.bisect_left(self._times_s, time_s)
        if index == len(self._times_s) or self._times_s[index] != time_s:
            self._times_s.insert(index, time_s)
            self._used_hz.insert(index, self._used_hz[index - 1])
        return index
