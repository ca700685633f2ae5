"""The one form that all traffic takes: frames in metres, and their place on Earth."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from sojourn.numerics import Floats, Ints


@dataclass(frozen=True)
class Projection:
    """A map projection from longitude and latitude to a traffic source's metres."""

    proj: str
    offset_m: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def around(cls, longitude: float, latitude: float) -> Self:
        return cls(f"+proj=aeqd +lon_0={longitude:.4f} +lat_0={latitude:.4f} +ellps=WGS84")

    def to_metres(self, degrees: Floats) -> Floats:
        return np.asarray(np.column_stack(_transform(self.proj)(*degrees.T)) + self.offset_m)


@cache
def _transform(proj: str) -> Any:
    import pyproj  # slow to import, and most traffic is in metres

    return pyproj.Proj(proj)


CAR_PARK_M = 12.0  # from the unit to each side: near enough for a clear line of sight


@dataclass(frozen=True)
class Frame:
    """The vehicles on the road at one instant, in rising order of trip number."""

    trips: Ints
    position_m: Floats  # (trips, 2)
    velocity_mps: Floats  # (trips, 2)


@dataclass(frozen=True)
class SumoFrame(Frame):
    """A frame with all of SUMO's vehicles, before any class is left out."""

    classes: Ints  # places in `classes.CLASSES`

    @classmethod
    def of(cls, trips: Ints, classes: Ints, x_y_angle_speed: Floats) -> Self:
        order = np.argsort(trips)
        rows = x_y_angle_speed[order]
        bearing = np.radians(rows[:, 2])  # clockwise from north
        heading = np.column_stack([np.sin(bearing), np.cos(bearing)])
        return cls(trips[order], rows[:, :2], heading * rows[:, 3:], classes[order])


NOBODY = Frame(np.empty(0, np.int64), np.empty((0, 2)), np.empty((0, 2)))
Frames = Generator[Frame, None, None]
SumoFrames = Generator[SumoFrame, None, None]
Legs = npt.NDArray[np.void]  # of `legs.LEG`


@dataclass(frozen=True)
class Traffic:
    """An opened traffic source: a frame every `step_s` seconds, and what is known of its map."""

    frames: Iterator[Frame]
    step_s: float
    endless: bool = False
    projection: Callable[[], Projection | None] = lambda: None
    streets: Callable[[], Iterable[Floats]] = tuple
    counts: Mapping[str, int] = field(default_factory=dict)  # of what the source held, or lost
    legs: Callable[[], Iterator[Legs]] | None = None  # the same traffic, where it is a trace
    frame_range: range = range(0)  # the numbers of its frames, as the legs count them


def trip_numbers(names: Iterable[str]) -> Ints:
    """Number each vehicle by its name alone, whoever else drives and whenever it starts."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<i8")
