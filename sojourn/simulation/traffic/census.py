"""Count traffic, and measure its stays in coverage, in a time that follows its legs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sojourn.numerics import Ints
from sojourn.radio.channel import Cells
from sojourn.simulation.traffic.frames import Legs
from sojourn.simulation.traffic.legs import MAX_ROWS, positions_m, stops, unrolled

_MARGIN_M = 1e-3  # a leg this near a cell's edge is looked at frame by frame


class Census:
    """The totals of some legs, which come in the order of their first frames."""

    def __init__(self, cells: Cells) -> None:
        self._cells, self._trips = cells, set[int]()
        self._low_m, self._high_m = np.full(2, np.inf), np.full(2, -np.inf)
        self._rows = self._peak = 0
        self._stays = [np.empty((0, 3), np.int64)]
        self._stops = np.empty(0, np.int64)  # of the legs that may still be under way

    def add(self, legs: Legs) -> None:
        if not len(legs):
            return
        self._trips.update(np.unique(legs["trip"]).tolist())
        self._rows += int(legs["count"].sum())
        ends_m = np.vstack([positions_m(legs, legs["frame"]), positions_m(legs, stops(legs) - 1)])
        self._low_m = np.minimum(self._low_m, ends_m.min(0))
        self._high_m = np.maximum(self._high_m, ends_m.max(0))
        self._stays.append(_joined(np.vstack([*_stays(legs, self._cells)])))

        begun = len(self._stops) + np.arange(1, len(legs) + 1)
        self._stops = np.sort(np.append(self._stops, stops(legs)))
        ended = np.searchsorted(self._stops, legs["frame"], "right")
        self._peak, self._stops = (
            max(self._peak, int((begun - ended).max())),
            self._stops[ended[-1] :],
        )

    def figures(self, frames: range, step_s: float) -> dict[str, Any]:
        trips, entered, left = _joined(np.vstack(self._stays)).T
        sojourns_s = step_s * (left - entered)[left < frames.stop]  # the others are cut short
        quantiles = np.quantile(sojourns_s, [0.1, 0.5, 0.9]).round(1) if len(sojourns_s) else None
        width_m, height_m = (self._high_m - self._low_m).tolist()
        return {
            "vehicles": len(self._trips),
            "duration_s": (len(frames) - 1) * step_s,
            "width_m": round(width_m, 2),
            "height_m": round(height_m, 2),
            "vehicle_rows": self._rows,
            "peak_concurrent": self._peak,
            "units_m": self._cells.centres_m.round(1).tolist(),
            "vehicles_covered": len(np.unique(trips)),
            "mean_in_coverage": round(int((left - entered).sum()) / len(frames), 2),
            **{
                name: None if quantiles is None else float(quantiles[index])
                for index, name in enumerate(("sojourn_p10_s", "sojourn_median_s", "sojourn_p90_s"))
            },
        }


def _stays(legs: Legs, cells: Cells) -> Iterator[Ints]:
    """Yield rows of a trip, a frame from which it is covered, and the frame until which."""
    first_m, last_m = (positions_m(legs, at) for at in (legs["frame"], stops(legs) - 1))
    reach_m = np.hypot(*(last_m - first_m).T) / 2 + _MARGIN_M
    nearest_m = cells.distances_m((first_m + last_m) / 2).min(axis=1)
    within = nearest_m + reach_m < cells.radius_m
    yield np.column_stack([legs["trip"], legs["frame"], stops(legs)])[within]

    crossing = legs[~within & (nearest_m - reach_m <= cells.radius_m)]
    part = crossing["count"].cumsum() * len(cells.centres_m) // MAX_ROWS
    for some in np.split(crossing, np.flatnonzero(np.diff(part)) + 1):
        rows, frames = unrolled(some)
        covered = cells.covers(positions_m(rows, frames))
        yield _joined(np.column_stack([rows["trip"], frames, frames + 1])[covered])


def _joined(stays: Ints) -> Ints:
    """Make one stay of those of a trip that follow each other without a break."""
    if not len(stays):
        return stays
    trips, entered, left = stays[np.lexsort((stays[:, 1], stays[:, 0]))].T
    apart = (trips[1:] != trips[:-1]) | (entered[1:] != left[:-1])
    first, last = np.append(True, apart), np.append(apart, True)
    return np.column_stack([trips[first], entered[first], left[last]])
