"""Turn the places of vehicles, frame by frame, into drives."""

import itertools
from dataclasses import replace

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.tasks.drives import ARRAYS, NEIGHBOUR_RANGE_M, NEIGHBOURS, NOBODY, Drive

LEG_S = 10.0  # a vehicle takes up its new records this often
CONTEXT_S = 60.0  # of a trip's earlier fixes, with which a drive begins
MAX_UNCLAIMED_S = 600.0  # of a trip that is kept while no vehicle of the fleet rides in it


class Tracker:
    """Gathers frames, and cuts them into a drive for each unbroken stretch of a trip."""

    def __init__(self, step_s: float, seed: int) -> None:
        self._step_s, self._seed = step_s, seed
        self._seen: list[tuple[Ints | Floats, ...]] = []
        self._open: dict[int, tuple[int, Drive]] = {}  # by trip: its last frame, and its context

    def see(
        self,
        index: int,
        trips: Ints,
        position_m: Floats,
        velocity_mps: Floats,
        vehicles: Ints | None = None,
    ) -> None:
        """Take in the frame of this number. `vehicles` says who rides in each of its trips."""
        if count := len(trips):
            vehicles = np.full(count, NOBODY) if vehicles is None else vehicles.clip(NOBODY)
            motion = np.full(count, index * self._step_s), position_m, velocity_mps
            near = _neighbours(position_m, velocity_mps)
            self._seen.append((trips, np.full(count, index), vehicles, *motion, *near))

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
                earlier = (getattr(context, name) for name in ARRAYS)
                rows = [np.concatenate(pair) for pair in zip(earlier, rows, strict=True)]
                first_new = context.first_new
            vehicle = int(vehicles[start:stop].max())
            named = dict(zip(ARRAYS, rows, strict=True))
            drives.append(Drive(vehicle, trip, first_new=first_new, seed=self._seed, **named))
            self._open[trip] = int(indices[stop - 1]), _context(drives[-1])
        return drives


def _context(drive: Drive) -> Drive:
    """Return the end of a drive, with which the trip's next one begins."""
    is_claimed = drive.vehicle != NOBODY
    kept_s = CONTEXT_S if is_claimed else MAX_UNCLAIMED_S
    start = int(np.searchsorted(drive.time_s, drive.time_s[-1] - kept_s))
    first_new = len(drive.time_s) if is_claimed else max(drive.first_new, start)
    arrays = {name: getattr(drive, name)[start:] for name in ARRAYS}
    return replace(drive, first_new=first_new - start, **arrays)


def _neighbours(position_m: Floats, velocity_mps: Floats) -> tuple[Floats, Floats]:
    from scipy.spatial import KDTree  # slow to import, and few tasks collect

    count = len(position_m)
    _, rows = KDTree(position_m).query(
        position_m, NEIGHBOURS + 1, distance_upper_bound=NEIGHBOUR_RANGE_M
    )
    # Two vehicles can share a place, so the nearest is not always the vehicle itself.
    others = np.argsort(rows == np.arange(count)[:, None], axis=1, kind="stable")[:, :NEIGHBOURS]
    motion = np.vstack([np.hstack([position_m, velocity_mps]), np.full(4, np.nan)])
    near = motion[np.take_along_axis(rows, others, axis=1)]
    offset_m = near[..., :2] - position_m[:, None]
    return offset_m.astype(np.float32), near[..., 2:].astype(np.float32)
