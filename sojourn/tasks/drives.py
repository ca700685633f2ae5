"""What vehicles have driven, which is where a task's `collect` finds its records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import InputError
from sojourn.numerics import Floats, stream

NEIGHBOURS, NEIGHBOUR_RANGE_M = 16, 100.0
NOBODY = -1  # the vehicle of a trip that is held out for testing or validation
ARRAYS = ("time_s", "position_m", "velocity_mps", "neighbour_offset_m", "neighbour_velocity_mps")


@dataclass(frozen=True)
class Drive:
    """An unbroken stretch of one trip. Each array has a row for each fix.

    vehicle: the vehicle that drove it, or -1 on a trip for the test or the validation data.
    time_s: the virtual time, which is negative before round 1.
    neighbour_offset_m: where the 16 nearest vehicles within 100 m were, relative to this one and
        the nearest first. NaN fills the places of those that are missing.
    first_new: the rows before this one were in an earlier drive, and are repeated as context.
    """

    vehicle: int
    trip: int
    time_s: Floats
    position_m: Floats
    velocity_mps: Floats
    neighbour_offset_m: NDArray[np.float32]
    neighbour_velocity_mps: NDArray[np.float32]
    first_new: int = 0
    seed: int = 0

    def random(self) -> np.random.Generator:
        """Return a generator that gives the same numbers whenever the run is repeated."""
        began_ms = round(1000 * self.time_s[self.first_new])
        return stream(self.seed, "collect", self.trip % 2**63, began_ms % 2**63)


@dataclass(frozen=True)
class History:
    """The drives before round 1, in the order of their starts. No trip is in two of the lists."""

    fleet: Sequence[Drive]
    test: Sequence[Drive]
    validation: Sequence[Drive]

    @property
    def public(self) -> list[Drive]:
        return [*self.test, *self.validation]


ReadHistory = Callable[[], History]  # called only by a task that needs it, since it plays traffic


def no_history() -> History:
    raise InputError("The task collects its data on the road, and this process has no traffic.")
