"""The seam for sojourn prediction, and its plainest filling."""

from typing import Protocol

from sojourn.numerics import Floats
from sojourn.radio.cells import Cells
from sojourn.scheduler.prediction.kinematic import kinematic_sojourn_s
from sojourn.scheduler.prediction.tracks import Moments, Tracks


class Predictor(Protocol):
    def learn(self, tracks: Tracks, cells: Cells) -> None:
        """Called after each set of beacons."""

    def predict(self, moments: Moments, cells: Cells) -> tuple[Floats, Floats]:
        """Seconds left in coverage: a safe figure, and a typical one."""


class Kinematic:
    def learn(self, tracks: Tracks, cells: Cells) -> None:
        """Geometry has nothing to learn."""

    def predict(self, moments: Moments, cells: Cells) -> tuple[Floats, Floats]:
        sojourn_s = kinematic_sojourn_s(moments.position_m, moments.velocities_mps[:, -1], cells)
        return sojourn_s, sojourn_s
