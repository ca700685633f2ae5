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
from sojourn.numerics import Floats, Ints
from sojourn.simulation.road import Observer
from sojourn.simulation.traffic.frames import Frame, Traffic
from sojourn.simulation.traffic.sources import open_traffic
from sojourn.tasks.drives import NEIGHBOUR_RANGE_M, NEIGHBOURS, NOBODY, Drive, History

LEG_S = 10.0  # a vehicle takes up its new records this often
CONTEXT_S = 30.0  # of a trip's earlier fixes, with which a drive begins
MAX_UNCLAIMED_S = 600.0  # of a trip that is kept while no vehicle of the fleet rides in it
TEST_SHARE = 0.1  # of the history's trips
MAX_HISTORY_FIXES = 5_000_000
_ARRAYS = ("time_s", "position_m", "velocity_mps", "neighbour_offset_m", "neighbour_velocity_mps")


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
            self.rest, tracker = replace(traffic, frames=rest), Tracker(self._config.seed)
            for index, frame in enumerate(frames, -len(frames)):
                tracker.see(frame, index, traffic.step_s)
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
        ahead, fixes = [], 0
        for frame in frames:
            ahead.append(frame)
            if (fixes := fixes + len(frame.trips)) >= wanted:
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
        return History(*([drive for drive in drives if drive.trip in part] for part in parts))


class Tracker:
    """Gathers frames, and cuts them into a drive for each unbroken stretch of a trip."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._seen: list[tuple[Ints | Floats, ...]] = []
        self._open: dict[int, tuple[int, Drive]] = {}  # by trip: its last frame, and its context

    def see(self, frame: Frame, index: int, step_s: float, vehicles: Ints | None = None) -> None:
        """Take in the frame of this number. `vehicles` says who rides in each of its trips."""
        if count := len(frame.trips):
            vehicles = np.full(count, NOBODY) if vehicles is None else vehicles.clip(NOBODY)
            motion = np.full(count, index * step_s), frame.position_m, frame.velocity_mps
            labels = frame.trips, np.full(count, index), vehicles
            self._seen.append((*labels, *motion, *_neighbours(frame)))

    def cut(self) -> list[Drive]:
        """Return what was driven since the last cut.

        A trip in which no vehicle rides yet is returned again with the next cut, so that a vehicle
        which joins it at the edge of a cell also gets the way there.
        """
        seen, self._seen, before, self._open = self._seen, [], self._open, {}
        if not seen:
            return []
        columns = [np.concatenate(column) for column in zip(*seen, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        trips, indices, vehicles, *arrays = (column[order] for column in columns)
        breaks = np.flatnonzero((trips[1:] != trips[:-1]) | (np.diff(indices) != 1)) + 1
        drives = []
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(trips)]):
            trip, rows, first_new = int(trips[start]), [a[start:stop] for a in arrays], 0
            last_index, context = before.get(trip, (None, None))
            if context and last_index == indices[start] - 1:
                earlier = (getattr(context, name) for name in _ARRAYS)
                rows = [np.concatenate(pair) for pair in zip(earlier, rows, strict=True)]
                first_new = context.first_new
            vehicle = int(vehicles[start:stop].max())
            named = dict(zip(_ARRAYS, rows, strict=True))
            drives.append(Drive(vehicle, trip, first_new=first_new, seed=self._seed, **named))
            self._open[trip] = int(indices[stop - 1]), _context(drives[-1])
        return drives


def follow(seed: int, step_s: float, take: Callable[[list[Drive]], None]) -> Observer:
    """Return an observer of the road, which hands over the fleet's drives leg by leg."""
    tracker, leg = Tracker(seed), max(1, round(LEG_S / step_s))

    def observe(frame: Frame, index: int, vehicles: Ints) -> None:
        tracker.see(frame, index, step_s, vehicles)
        if index % leg == leg - 1:
            take([drive for drive in tracker.cut() if drive.vehicle != NOBODY])

    return observe


def _context(drive: Drive) -> Drive:
    """Return the end of a drive, with which the trip's next one begins."""
    is_claimed = drive.vehicle != NOBODY
    kept_s = CONTEXT_S if is_claimed else MAX_UNCLAIMED_S
    start = int(np.searchsorted(drive.time_s, drive.time_s[-1] - kept_s))
    first_new = len(drive.time_s) if is_claimed else max(drive.first_new, start)
    arrays = {name: getattr(drive, name)[start:] for name in _ARRAYS}
    return replace(drive, first_new=first_new - start, **arrays)


def _neighbours(frame: Frame) -> tuple[Floats, Floats]:
    from scipy.spatial import KDTree  # slow to import, and few tasks collect

    position_m, count = frame.position_m, len(frame.trips)
    _, rows = KDTree(position_m).query(
        position_m, NEIGHBOURS + 1, distance_upper_bound=NEIGHBOUR_RANGE_M
    )
    # Two vehicles can share a place, so the nearest is not always the vehicle itself.
    others = np.argsort(rows == np.arange(count)[:, None], axis=1, kind="stable")[:, :NEIGHBOURS]
    motion = np.vstack([np.hstack([position_m, frame.velocity_mps]), np.full(4, np.nan)])
    near = motion[np.take_along_axis(rows, others, axis=1)]
    offset_m = near[..., :2] - position_m[:, None]
    return offset_m.astype(np.float32), near[..., 2:].astype(np.float32)
