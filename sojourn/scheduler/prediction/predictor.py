"""Sojourn prediction: the tracks that beacons leave, and the predictor that needs no training."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats
from sojourn.protocol.fleet import Beacons
from sojourn.radio.channel import Cells
from sojourn.storage.state import State

HISTORY = 8  # beacons
JUMP_M = 150.0  # further than this from its last beacon, a vehicle is on another trip
MOVING_MPS = 0.5


@dataclass(frozen=True)
class Moments:
    """Vehicles as they were at some beacon, a row each."""

    time_s: Floats
    position_m: Floats
    velocities_mps: Floats  # (rows, HISTORY, 2), the newest last
    heading: Floats  # as when it last moved
    entered_s: Floats
    stopped_s: Floats
    crowd_mps: Floats  # the mean speed of everyone in coverage

    def take(self, rows: NDArray[Any]) -> "Moments":
        return Moments(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def join(parts: list["Moments"]) -> "Moments":
        return Moments(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))


class Tracks:
    """A roadside unit's memory of each vehicle's last seconds, and of the visits that ended."""

    def __init__(self) -> None:
        self.node_id = np.empty(0, np.uint64)
        self.latest: Moments | None = None
        self.visit = np.empty(0, np.int64)  # a number for each row's stay in coverage
        self.ended: list[int] = []  # the visits that the last beacons no longer showed
        self._visits = self._arrivals = 0
        self._began_s = self.now_s = 0.0

    @property
    def arrivals_per_s(self) -> float:
        return self._arrivals / max(self.now_s - self._began_s, 1.0)

    def hear(self, beacons: Beacons) -> None:
        if self.latest is None:
            self._began_s = beacons.time_s
        moments, before = self._follow(beacons, is_new=True)
        new = before < 0
        visit = np.append(self.visit, -1)[before]
        visit[new] = self._visits + np.arange(new.sum())
        self.ended = np.setdiff1d(self.visit, visit, assume_unique=True).tolist()
        self._visits += int(new.sum())
        self._arrivals += int(new.sum()) if self.latest else 0
        self.node_id, self.latest, self.visit = beacons.node_id, moments, visit
        self.now_s = beacons.time_s

    def moments(self, beacons: Beacons) -> Moments:
        """Return these vehicles with their past, and leave the tracks as they are."""
        return self._follow(beacons, is_new=False)[0]

    def state_dict(self) -> State:
        return {
            "node_id": self.node_id,
            "latest": self.latest and vars(self.latest),
            "visit": self.visit,
            "ended": self.ended,
            "visits": self._visits,
            "arrivals": self._arrivals,
            "began_s": self._began_s,
            "now_s": self.now_s,
        }

    def load_state_dict(self, state: State) -> None:
        self.node_id, self.visit, self.ended = state["node_id"], state["visit"], state["ended"]
        self.latest = state["latest"] and Moments(**state["latest"])
        self._visits, self._arrivals = state["visits"], state["arrivals"]
        self._began_s, self.now_s = state["began_s"], state["now_s"]

    def _follow(self, beacons: Beacons, is_new: bool) -> tuple[Moments, NDArray[np.int64]]:
        count, velocity_mps, now_s = len(beacons.node_id), beacons.velocity_mps, beacons.time_s
        speed_mps = np.hypot(*velocity_mps.T)
        moving = speed_mps > MOVING_MPS
        velocities_mps = np.repeat(velocity_mps[:, None], HISTORY, axis=1)
        heading = velocity_mps / np.maximum(speed_mps, 1e-9)[:, None]
        entered_s, stopped_s = np.full(count, now_s), np.zeros(count)

        rows = defaultdict(
            lambda: -1, zip(self.node_id.tolist(), range(len(self.node_id)), strict=True)
        )
        before = np.array([rows[node] for node in beacons.node_id.tolist()], np.int64)
        if (last := self.latest) and len(self.node_id):
            before[np.hypot(*(beacons.position_m - last.position_m[before]).T) > JUMP_M] = -1
            known = before >= 0
            past = last.take(before[known])
            kept = slice(1, None) if is_new else slice(None, -1)
            velocities_mps[known, :-1] = past.velocities_mps[:, kept]
            heading[known] = np.where(moving[known, None], heading[known], past.heading)
            entered_s[known] = past.entered_s
            stopped_s[known] = ~moving[known] * (past.stopped_s + now_s - self.now_s)
        crowd_mps = speed_mps.mean() if count else 0.0
        moments = Moments(
            *(np.full(count, now_s), beacons.position_m, velocities_mps, heading),
            *(entered_s, stopped_s, np.full(count, crowd_mps)),
        )
        return moments, before


CRAWL_MPS = 5.0  # a slower vehicle is waiting at a junction, and will soon move on


def kinematic_sojourn_s(position_m: Floats, velocity_mps: Floats, cells: Cells) -> Floats:
    """Return the seconds that each vehicle stays in coverage if it keeps speed and heading."""
    if cells.radius_m == math.inf:
        return np.full(len(position_m), math.inf)
    speed_mps = np.hypot(*velocity_mps.T)
    heading = velocity_mps / np.maximum(speed_mps, 1e-9)[:, None]
    # Where the straight path enters and leaves each disc. At rest there is no heading, and the
    # result is the half chord across the vehicle's place.
    to_centre_m = cells.centres_m - position_m[:, None]
    along_m = (to_centre_m * heading[:, None]).sum(axis=2)
    squared_m2 = cells.radius_m**2 - (to_centre_m**2).sum(axis=2) + along_m**2
    half_chord_m = np.sqrt(np.maximum(squared_m2, 0))
    enter_m = np.where(squared_m2 >= 0, along_m - half_chord_m, math.inf)
    leave_m = along_m + half_chord_m

    reach_m, rows = np.zeros(len(position_m)), np.arange(len(position_m))
    for disc in np.argsort(enter_m, axis=1).T:
        handed_over = enter_m[rows, disc] <= reach_m
        reach_m = np.where(handed_over, np.maximum(reach_m, leave_m[rows, disc]), reach_m)
    return np.asarray(reach_m / np.maximum(speed_mps, CRAWL_MPS))


class Predictor(Protocol):
    def learn(self, tracks: Tracks, cells: Cells) -> None:
        """Learn from the tracks. This is called after each set of beacons."""

    def predict(self, moments: Moments, cells: Cells) -> tuple[Floats, Floats]:
        """Return the seconds left in coverage, as a safe figure and as a typical one."""


class Kinematic:
    def learn(self, tracks: Tracks, cells: Cells) -> None:
        """Geometry has nothing to learn."""

    def predict(self, moments: Moments, cells: Cells) -> tuple[Floats, Floats]:
        sojourn_s = kinematic_sojourn_s(moments.position_m, moments.velocities_mps[:, -1], cells)
        return sojourn_s, sojourn_s
