"""Remove one vehicle's impossible fixes, and join the others by legs."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.simulation.traffic.frames import Legs
from sojourn.simulation.traffic.legs import LEG, positions_m, stops

MAX_SPEED_MPS = 70.0
MAX_HOLD_S = 6.0  # a position that is repeated for longer is a stop
MIN_GAP_S, MAX_GAP_S = 120.0, 1800.0  # a trip ends at five usual intervals, within these bounds


@dataclass(frozen=True)
class Rules:
    start_s: float
    step_s: float
    max_gap_s: float | None  # None where it follows each vehicle's usual interval
    max_speed_mps: float  # infinite for simulated traffic
    usual_interval_s: float = 0.0  # of the whole trace


def cleaned(time_s: Floats, position_m: Floats, rules: Rules, counts: Counter[str]) -> Legs:
    """Return the legs of fixes that are in order of time, and count what was dropped."""
    fresh = np.diff(time_s, prepend=-np.inf) > 1e-6
    reach_m = MAX_SPEED_MPS * max(1, rules.usual_interval_s)  # within one tick of a coarse clock
    elsewhere = ~fresh[1:] & (np.hypot(*np.diff(position_m, axis=0).T) > reach_m)
    counts.update(repeated_rows=int((~fresh).sum()), elsewhere=int(elsewhere.sum()))
    time_s, position_m = time_s[fresh], position_m[fresh]
    for name, without in (("held_fixes", without_held), ("jumps", without_jumps)):
        kept = without(time_s, position_m, rules)
        counts[name] += len(time_s) - len(kept)
        time_s, position_m = time_s[kept], position_m[kept]
    if not len(time_s):
        return np.empty(0, LEG)
    broken = breaks(time_s, position_m, rules)
    legs = legs_between(time_s, position_m, broken, rules)
    counts.update(gaps=int(broken.sum()), vehicles_between_frames=int(not len(legs)))
    return legs


def without_held(time_s: Floats, position_m: Floats, rules: Rules) -> Ints:
    """Return the rows to keep. A logger that is faster than its receiver repeats each position,
    and the next one then seems a jump. Where that is common, such repeats are dropped."""
    moved = np.hypot(*np.diff(position_m, axis=0).T) > 0
    leaps = _too_fast(time_s, position_m, rules)[1:] & ~moved[:-1]
    if leaps.sum() <= max(2, moved.sum() / 10):
        return np.arange(len(time_s))
    moves_s = np.append(time_s[1:][moved], np.inf)
    until_next_s = moves_s[np.searchsorted(moves_s, time_s, "right")] - time_s
    return np.flatnonzero(np.append(True, moved) | (until_next_s > MAX_HOLD_S))


def without_jumps(time_s: Floats, position_m: Floats, rules: Rules) -> Ints:
    """Return the rows to keep. A fix is dropped if neither neighbour could have reached it."""
    rows = np.arange(len(time_s))
    # The ends go last: one next to a stray fix looks just as unreachable as that one.
    for at_an_end in (False, True):
        too_fast = _too_fast(time_s[rows], position_m[rows], rules)
        if too_fast.any():
            rows = rows[~(np.append(at_an_end, too_fast) & np.append(too_fast, at_an_end))]
    return rows


def breaks(time_s: Floats, position_m: Floats, rules: Rules) -> np.ndarray:
    """Return which hops are not driven across: gaps, and the jumps that remain."""
    hops_s, max_gap_s = np.diff(time_s), rules.max_gap_s
    if max_gap_s is None:
        usual_s = rules.usual_interval_s
        own_s = np.sort(hops_s)[(len(hops_s) - 1) // 2] if len(hops_s) > 1 else usual_s
        # The whole trace knows its rhythm better, unless this vehicle clearly has another.
        usual_s = usual_s if usual_s / 2 <= own_s <= 2 * usual_s else own_s
        max_gap_s = min(max(5 * usual_s, MIN_GAP_S), MAX_GAP_S)
    return np.asarray((hops_s > max_gap_s) | _too_fast(time_s, position_m, rules))


def legs_between(time_s: Floats, position_m: Floats, broken: np.ndarray, rules: Rules) -> Legs:
    """Return a leg from each fix to the next, if a frame falls between them."""
    ticks = np.round((time_s - rules.start_s) / rules.step_s, 4)
    goes_on, first = np.append(~broken, False), np.ceil(ticks)
    stop = np.minimum(np.append(first[1:], np.inf), np.where(goes_on, np.inf, np.floor(ticks) + 1))
    rows = np.flatnonzero(stop > first)
    ahead = rows + goes_on[rows]
    span = np.where(goes_on[rows], ticks[ahead] - ticks[rows], 1)
    legs = np.zeros(len(rows), LEG)
    legs["frame"], legs["count"], legs["tick"] = first[rows], (stop - first)[rows], ticks[rows]
    legs["x"], legs["y"] = position_m[rows].T
    legs["dx"], legs["dy"] = (position_m[ahead] - position_m[rows]).T / span

    # Velocity looks back, as a beacon would. Only a stretch's first frame has to look ahead.
    first_m, is_single = positions_m(legs, legs["frame"]), legs["count"] == 1
    follows = np.diff(np.append(0, broken.cumsum())[rows], prepend=-1) == 0
    from_last_m = first_m - np.roll(positions_m(legs, stops(legs) - 1), 1, axis=0)
    from_last_m *= follows[:, None]
    to_second_m = positions_m(legs, legs["frame"] + 1) - first_m
    to_second_m[is_single] = np.roll(from_last_m, -1, axis=0)[is_single]
    legs["vx"], legs["vy"] = np.where(follows, from_last_m.T, to_second_m.T) / rules.step_s

    # A leg of one frame needs no slope, and takes less room without.
    legs["x"][is_single], legs["y"][is_single] = first_m[is_single].T
    legs[["tick", "dx", "dy"]][is_single] = 0
    return legs


def _too_fast(time_s: Floats, position_m: Floats, rules: Rules) -> np.ndarray:
    return np.asarray(
        np.hypot(*np.diff(position_m, axis=0).T) > rules.max_speed_mps * np.diff(time_s)
    )
