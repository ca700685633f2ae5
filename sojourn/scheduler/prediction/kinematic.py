"""Sojourn time if a vehicle keeps its speed and heading."""

import math

import numpy as np

from sojourn.numerics import Floats
from sojourn.radio.cells import Cells

CRAWL_MPS = 5.0  # a slower vehicle is waiting at a junction, and will soon move on


def kinematic_sojourn_s(position_m: Floats, velocity_mps: Floats, cells: Cells) -> Floats:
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
