"""Traffic under coverage: which data owner rides in which trip, and who is in reach."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.radio.channel import Cells
from sojourn.simulation.traffic.frames import NOBODY, Frame

_UNSEEN, _PASSING = -2, -1  # a trip not yet in coverage; one that found no free owner

Observer = Callable[[Frame, int, Ints], None]  # of a frame, its number and its trips' owners


class Road:
    """A trip takes the longest-idle owner when it first enters coverage, and keeps it."""

    def __init__(self, frames: Iterator[Frame], step_s: float, cells: Cells, owners: int) -> None:
        self.step_s, self.cells = step_s, cells
        self.index = -1
        self.ended = False
        self.listeners: list[Callable[[], None]] = []  # called on each frame that differs
        self._observer: Observer | None = None
        self._frames = frames
        self._frame = NOBODY
        self._next: Frame | None = next(frames, None)
        self._owner = np.empty(0, np.int64)  # of each row of the frame
        self._covered = np.empty(0, bool)
        self._present = np.empty(0, np.int64)  # rows with an owner in coverage, by owner
        self._idle: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(owners))
        self._former_owner: dict[int, int] = {}  # of trips that vanished and may return
        self.advance()

    @property
    def next_frame_s(self) -> float:
        return (self.index + 1) * self.step_s

    @property
    def passing_trips(self) -> Ints:
        return np.asarray(self._frame.trips[self._covered & (self._owner == _PASSING)])

    def show(self, observer: Observer) -> None:
        """Show it this frame and all later ones, with the trips that are out of coverage too."""
        self._observer = observer
        observer(self._frame, self.index, self._owner)

    def advance(self) -> bool:
        """Move to the next frame, and say whether any owner came into coverage."""
        arrival = self._move()
        if self._observer:
            self._observer(self._frame, self.index, self._owner)
        return arrival

    def _move(self) -> bool:
        self.index += 1
        self.ended = self._next is None
        frame, self._next = self._next or NOBODY, next(self._frames, None)
        if frame is self._frame:
            return False
        vanished = (_rows(frame, self._frame.trips) < 0) & (self._owner >= 0)
        for row in np.flatnonzero(vanished).tolist():
            owner, trip = int(self._owner[row]), int(self._frame.trips[row])
            self._idle[owner], self._former_owner[trip] = trip, owner
        before = _rows(self._frame, frame.trips)
        was_covered = np.append(self._covered, False)[before]
        self._owner = np.append(self._owner, _UNSEEN)[before]
        self._frame, self._covered = frame, self.cells.covers(frame.position_m)
        entering = np.flatnonzero(self._covered & (self._owner == _UNSEEN)).tolist()
        for row in sorted(entering, key=lambda row: frame.trips[row] not in self._former_owner):
            self._owner[row] = self._take_owner(int(frame.trips[row]))
        present = np.flatnonzero(self._covered & (self._owner >= 0))
        self._present = present[np.argsort(self._owner[present])]
        for listener in self.listeners:
            listener()
        return bool((~was_covered[present]).any())

    def beacons(self, time_s: float) -> tuple[Ints, Ints, Floats, Floats]:
        """Return owner, trip, position and velocity of those in reach, from the last frame."""
        rows, frame = self._present, self._frame
        age_s = time_s - self.index * self.step_s
        position_m = frame.position_m[rows] + age_s * frame.velocity_mps[rows]
        inside = self.cells.covers(position_m)
        rows = rows[inside]
        return self._owner[rows], frame.trips[rows], position_m[inside], frame.velocity_mps[rows]

    def in_coverage(self, trips: Ints) -> list[bool]:
        """Return whether each trip is covered in the current frame."""
        return list(np.append(self._covered, False)[_rows(self._frame, trips)])

    def true_position_m(self, trips: Ints, time_s: float) -> Floats:
        """Interpolate towards the next frame. That is the future, so only the radio may ask."""
        here_m = self._frame.position_m[_rows(self._frame, trips)]
        if self._next is None or self._next is self._frame or not len(self._next.trips):
            return here_m
        rows = _rows(self._next, trips)
        there_m = np.where(rows[:, None] < 0, here_m, self._next.position_m[rows])
        share = min(max(time_s / self.step_s - self.index, 0.0), 1.0)
        return here_m + share * (there_m - here_m)

    def _take_owner(self, trip: int) -> int:
        if not self._idle:
            return _PASSING
        owner = self._former_owner.get(trip, next(iter(self._idle)))
        if (last_trip := self._idle.pop(owner)) is not None:
            del self._former_owner[last_trip]
        return owner


def _rows(frame: Frame, trips: Ints) -> Ints:
    """Return where these trips stand in the frame, or -1 for those that are not in it."""
    if not len(frame.trips):
        return np.full(len(trips), -1)
    rows = np.minimum(np.searchsorted(frame.trips, trips), len(frame.trips) - 1)
    return np.where(frame.trips[rows] == trips, rows, -1)
