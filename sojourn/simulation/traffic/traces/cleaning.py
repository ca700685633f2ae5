"""Remove one vehicle's impossible fixes, and sample the others at the frames' times."""

from dataclasses import dataclass

import numpy as np

from sojourn.numerics import Floats, Ints

MAX_SPEED_MPS = 70.0


@dataclass(frozen=True)
class Rules:
    start_s: float
    step_s: float
    max_gap_s: float
    max_speed_mps: float  # infinite for simulated traffic


def without_jumps(time_s: Floats, position_m: Floats, rules: Rules) -> Ints:
    """Return the rows to keep. A fix is dropped if neither neighbour could have reached it."""
    rows = np.arange(len(time_s))
    # The ends go last: one next to a stray fix looks just as unreachable as that one.
    for at_an_end in (False, True):
        too_fast = _too_fast(time_s[rows], position_m[rows], rules)
        if too_fast.any():
            rows = rows[~(np.append(at_an_end, too_fast) & np.append(too_fast, at_an_end))]
    return rows


def resample(time_s: Floats, position_m: Floats, rules: Rules) -> tuple[Ints, Floats]:
    """Return the frames in which the vehicle is on the road, and its x, y and velocity in each.

    A gap or a jump that remains ends the trip, and is not driven across.
    """
    broken = (np.diff(time_s) > rules.max_gap_s) | _too_fast(time_s, position_m, rules)
    stretch = np.append(0, broken.cumsum())
    ticks = np.round((time_s - rules.start_s) / rules.step_s, 4)
    first = np.ceil(ticks[np.append(True, broken)]).astype(np.int64)
    counts = np.floor(ticks[np.append(broken, True)]).astype(np.int64) - first + 1
    frames = np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    here_m = np.column_stack([np.interp(frames, ticks, axis) for axis in position_m.T])

    # Velocity looks back, as a beacon would. Only a stretch's first frame has to look ahead.
    of_stretch = np.repeat(np.arange(stretch[-1] + 1), counts)
    moves_mps = np.diff(here_m, axis=0) / rules.step_s * (np.diff(of_stretch) == 0)[:, None]
    padded = np.vstack([np.zeros(2), moves_mps, np.zeros(2)])
    is_first = np.diff(of_stretch, prepend=-1) > 0
    return frames, np.hstack([here_m, padded[np.arange(len(frames)) + is_first]])


def _too_fast(time_s: Floats, position_m: Floats, rules: Rules) -> np.ndarray:
    return np.asarray(
        np.hypot(*np.diff(position_m, axis=0).T) > rules.max_speed_mps * np.diff(time_s)
    )
