"""Cut traffic into drives: the history before a run, and then what the fleet drives during it."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.simulation.road import Observer
from sojourn.simulation.traffic.frames import Frame, Traffic
from sojourn.simulation.traffic.sources import open_traffic
from sojourn.tasks.drives import NOBODY, Drive, History
from sojourn.tasks.tracker import LEG_S, Tracker

TEST_SHARE = 0.1  # of the history's trips
MIN_HISTORY_S = 120.0  # of traffic, or a small fleet in a busy city would get scraps of trips
MAX_HISTORY_FIXES = 5_000_000


class Past:
    """Plays the start of the traffic as the fleet's history, if a task calls for it.

    The run then begins where the history ends, so that no stretch of a trip is driven twice.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._resources = config, contextlib.ExitStack()
        self._history: History | None = None
        self.rest: Traffic | None = None
        self.close = weakref.finalize(self, self._resources.close)

    def __call__(self) -> History:
        if self._history is None:
            traffic = open_traffic(self._config, self._resources)
            frames, rest = self._split(traffic)
            self.rest = replace(traffic, frames=rest)
            tracker = Tracker(traffic.step_s, self._config.seed)
            for index, frame in enumerate(frames, -len(frames)):
                tracker.see(index, frame.trips, frame.position_m, frame.velocity_mps)
            self._history = self._hold_out(sorted(tracker.cut(), key=lambda d: d.time_s[0]))
        return self._history

    def _split(self, traffic: Traffic) -> tuple[list[Frame], Iterator[Frame]]:
        config, frames = self._config, iter(traffic.frames)
        fleet_share = (1 - TEST_SHARE) * (1 - config.task.validation)
        wanted = config.fleet.size * config.task.history_s / traffic.step_s / fleet_share
        if wanted > MAX_HISTORY_FIXES:
            raise InputError(
                f"The fleet's history would have {wanted:,.0f} fixes, and the limit is "
                f"{MAX_HISTORY_FIXES:,}. Lower task.history-s or fleet.size."
            )
        ahead, fixes, shortest_s = [], 0, min(config.task.history_s, MIN_HISTORY_S)
        for frame in frames:
            ahead.append(frame)
            fixes += len(frame.trips)
            if fixes >= wanted and len(ahead) * traffic.step_s >= shortest_s:
                break
        count = len(ahead)
        if not traffic.endless:
            ahead += itertools.islice(frames, count)
            count = len(ahead) // 2
        return ahead[:count], itertools.chain(ahead[count:], frames)

    def _hold_out(self, drives: list[Drive]) -> History:
        trips = sorted({drive.trip for drive in drives})  # their numbers are hashes
        if len(trips) < 3:
            raise InputError(
                f"The task collects its data on the road, but the first half of the traffic has "
                f"{len(trips)} trips. It needs at least 3: to train, to validate and to test on."
            )
        tested = math.ceil(TEST_SHARE * len(trips))
        held = min(tested + math.ceil(self._config.task.validation * len(trips)), len(trips) - 1)
        parts = map(set, (trips[held:], trips[:tested], trips[tested:held]))
        fleet, *public = ([drive for drive in drives if drive.trip in part] for part in parts)
        config, driven_s = self._config, np.cumsum([np.ptp(drive.time_s) for drive in fleet])
        enough = int(np.searchsorted(driven_s, config.fleet.size * config.task.history_s)) + 1
        return History(fleet[: max(enough, config.fleet.size)], *public)


def follow(seed: int, step_s: float, take: Callable[[list[Drive]], None]) -> Observer:
    """Return an observer of the road, which hands over the fleet's drives leg by leg."""
    tracker, leg = Tracker(step_s, seed), max(1, round(LEG_S / step_s))

    def observe(frame: Frame, index: int, vehicles: Ints) -> None:
        tracker.see(index, frame.trips, frame.position_m, frame.velocity_mps, vehicles)
        if index % leg == leg - 1:
            take([drive for drive in tracker.cut() if drive.vehicle != NOBODY])

    return observe
