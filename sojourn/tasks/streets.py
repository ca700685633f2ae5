"""`task.partition=road`: a data set laid out along the streets, for vehicles to drive past."""

import numpy as np

from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.tasks.drives import NOBODY, Drive, History
from sojourn.tasks.task import Examples

DISTRICTS = 8
CELL_M = 20.0  # a vehicle passes the records of each square that it enters
LATE_SHARE = 1 / 3  # of the records, which appear only after round 1 has begun
_DRAW_BITS = 17  # a draw has 53, from which a district, a place and a time are taken


class Streets:
    """Each record appears at a place and a time, and goes to one vehicle that passes it later.

    kinds: each record's label.
    proportions: how each label is shared out, with a column for each district.
    draws: a number in [0, 1) for each record, which alone decides where and when it appears.
        So records with one draw and one label stay together, and no record moves another.
    """

    def __init__(
        self,
        records: Examples,
        kinds: Ints,
        draws: Floats,
        proportions: Floats,
        history: History,
    ) -> None:
        drives = [*history.fleet, *history.public]
        driven_m = np.vstack([_path(drive)[1] for drive in drives])
        cells, firsts = np.unique(_cells(driven_m), return_index=True)
        if len(cells) < DISTRICTS:
            raise InputError("task.partition=road needs traffic that drives along some streets.")
        sites_m = driven_m[firsts]
        district_of_site = _districts(sites_m)
        for_district, for_site, for_time = (draws * 2.0 ** (_DRAW_BITS * i) % 1 for i in range(3))
        edges = proportions.cumsum(axis=1)[kinds, :-1]
        districts = (edges <= for_district[:, None]).sum(axis=1)
        sites = np.empty(len(records), np.int64)
        for district in range(DISTRICTS):
            here, own = districts == district, np.flatnonzero(district_of_site == district)
            sites[here] = own[(for_site[here] * len(own)).astype(int)]
        began_s = min(drive.time_s[0] for drive in drives)
        self._records, self._cells, self._sites = records, cells, sites
        self._by_site = np.split(
            np.argsort(sites), np.bincount(sites, minlength=len(cells)).cumsum()
        )
        self._map = np.column_stack([sites_m, np.zeros(len(cells)), district_of_site])
        self.place_m: Floats = sites_m[sites]
        self.appears_s: Floats = began_s * (1 - for_time / (1 - LATE_SHARE))
        self._is_taken = np.zeros(len(records), bool)

    def __call__(self, drive: Drive) -> Examples | None:
        if drive.vehicle == NOBODY:
            return None
        time_s, path_m = _path(drive)
        cells = _cells(path_m)
        sites = np.searchsorted(self._cells, cells).clip(max=len(self._cells) - 1)
        known = self._cells[sites] == cells
        left_s = dict(zip(sites[known].tolist(), time_s[known].tolist(), strict=True))
        if not left_s:
            return None
        near = [self._by_site[site] for site in left_s]
        rows, passed_s = np.concatenate(near), np.repeat([*left_s.values()], [*map(len, near)])
        rows = np.sort(rows[(self.appears_s[rows] <= passed_s) & ~self._is_taken[rows]])
        self._is_taken[rows] = True
        return self._records.subset(rows)

    def on_map(self) -> Floats:
        """Return rows of x, y, records and district, for the places that have been visited."""
        self._map[:, 2] = np.bincount(self._sites[self._is_taken], minlength=len(self._map))
        return self._map[self._map[:, 2] > 0]


def _path(drive: Drive) -> tuple[Floats, Floats]:
    """Return the times and places of the new part of a drive, in steps that skip no cell."""
    start = max(drive.first_new - 1, 0)
    fixes = np.column_stack([drive.time_s[start:], drive.position_m[start:]])
    longest_m = np.linalg.norm(np.diff(fixes[:, 1:], axis=0), axis=1).max(initial=0)
    pieces = min(1 + int(4 * longest_m / CELL_M), 16)  # more would be a jump, and not a drive
    between = np.arange((len(fixes) - 1) * pieces + 1) / pieces
    path = np.column_stack([np.interp(between, np.arange(len(fixes)), each) for each in fixes.T])
    return path[:, 0], path[:, 1:]


def _cells(position_m: Floats) -> Ints:
    return np.asarray(np.floor(position_m / CELL_M).astype(np.int64) @ [2**32, 1])


def _districts(sites_m: Floats) -> Ints:
    """Halve the map across its longer side, again and again, into equal lengths of street."""
    parts = [np.arange(len(sites_m))]
    while len(parts) < DISTRICTS:
        part = parts.pop(0)
        along_m = sites_m[part, np.ptp(sites_m[part], axis=0).argmax()]
        parts += np.array_split(part[np.argsort(along_m, kind="stable")], 2)
    districts = np.empty(len(sites_m), np.int64)
    for number, part in enumerate(parts):
        districts[part] = number
    return districts
