"""Cut a drive into records: what a car knows at one instant, and where it is 1 to 3 s later.

All is seen from the car, with x ahead and y to its left, and is worked out as complex numbers.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.tasks.drives import NEIGHBOUR_RANGE_M, Drive

PAST_S, FUTURE_S = 3, 3
MOVING_MPS = 0.3  # a slower car keeps the heading that it had
HALF_LANE_M = 1.8
MAX_WAIT_S = 60.0

_GROUPS = ("beside", "behind", "oncoming", "crossing")
COLUMN_NAMES = (
    *("x_m", "y_m", "heading_cos", "heading_sin", "speed_mps", "waited_s"),
    # How the mean velocity in each past second differed from the present one.
    *(f"past_{axis}_mps_{second}" for axis in "xy" for second in range(-PAST_S, 0)),
    *(f"ahead_{what}_{car}" for what in ("gap_m", "x_mps", "y_mps") for car in (1, 2, 3)),
    *(f"{group}_{what}" for what in ("count", "mps") for group in _GROUPS),
)
PLACE, SPEED, WAITED, PAST, AHEAD, AROUND = itertools.starmap(
    slice, itertools.pairwise((0, 4, 5, 6, 12, 21, 29))
)

Complex = NDArray[np.complex128]
Singles = NDArray[np.float32]


def records(drive: Drive) -> tuple[Singles, Singles]:
    """Return a record for each whole second whose future has become known with this drive.

    A target is how far the car ends up from where constant velocity would take it, in metres.
    """
    time_s, place, velocity = drive.time_s, _complex(drive.position_m), _complex(drive.velocity_mps)
    known_s = time_s[drive.first_new - 1] if drive.first_new else -np.inf
    is_whole = np.diff(np.floor(time_s + 1e-6), prepend=-np.inf) > 0
    is_new = (time_s + FUTURE_S > known_s) & (time_s + FUTURE_S <= time_s[-1])
    now = np.flatnonzero(is_whole & is_new & (time_s - PAST_S >= time_s[0]))

    moved = np.maximum.accumulate((abs(velocity) > MOVING_MPS) * np.arange(len(time_s)))[now]
    heading = np.exp(1j * np.angle(velocity[moved]))[:, None]
    offsets_s = np.arange(-PAST_S, FUTURE_S + 1)
    path = (np.interp(time_s[now, None] + offsets_s, time_s, place) - place[now, None]) / heading
    own = velocity[now, None] / heading
    waited_s = np.minimum(time_s[now] - time_s[moved], MAX_WAIT_S)
    near = _complex(drive.neighbour_offset_m[now]) / heading
    theirs = _complex(drive.neighbour_velocity_mps[now]) / heading
    inputs = [
        *(_pairs(place[now, None]), _pairs(heading), own.real, waited_s),
        _pairs(np.diff(path[:, : PAST_S + 1]) - own),
        *(_ahead(near, theirs, own), _around(near, theirs)),
    ]
    beyond = (path - own * offsets_s)[:, PAST_S + 1 :]
    targets = np.stack([beyond.real, beyond.imag], -1)
    return np.column_stack(inputs).astype(np.float32), targets.astype(np.float32)


def _ahead(near: Complex, theirs: Complex, own: Complex) -> NDArray[Any]:
    """Describe the next three cars in the lane. A missing one is far off and as fast as we are."""
    in_lane = (near.real > 0) & (abs(near.imag) < HALF_LANE_M + 0.05 * near.real)
    gap_m = np.where(in_lane & (theirs.real > -MOVING_MPS), near.real, NEIGHBOUR_RANGE_M)
    order = np.argsort(gap_m, axis=1)[:, :3]
    gap_m, velocity = (np.take_along_axis(each, order, 1) for each in (gap_m, theirs))
    return np.hstack([gap_m, _pairs(np.where(gap_m < NEIGHBOUR_RANGE_M, velocity, own))])


def _around(near: Complex, theirs: Complex) -> NDArray[Any]:
    """Sum up the cars beside us, behind us, oncoming and crossing. Nearer ones count for more."""
    speed_mps, nearness = np.nan_to_num(abs(theirs)), np.nan_to_num(np.exp(-abs(near) / 25))
    crossing = (abs(theirs.imag) > abs(theirs.real)) & (speed_mps > MOVING_MPS)
    oncoming = ~crossing & (theirs.real < -MOVING_MPS)
    along = ~crossing & ~oncoming
    beside = along & (abs(near.imag) > HALF_LANE_M) & (abs(near.imag) < 5 * HALF_LANE_M)
    groups = beside & (near.real > -5), along & (near.real < 0), oncoming, crossing
    weights = np.stack(groups, 1) * nearness[:, None]
    counts = weights.sum(axis=2)
    return np.hstack([counts, (weights * speed_mps[:, None]).sum(axis=2) / (counts + 0.05)])


def _complex(pairs: NDArray[Any]) -> Complex:
    return np.asarray(pairs[..., 0] + 1j * pairs[..., 1], np.complex128)


def _pairs(numbers: Complex) -> NDArray[Any]:
    return np.hstack([numbers.real, numbers.imag])
