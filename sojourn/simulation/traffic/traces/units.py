"""Units of time and length, and the check that a trace's speeds suit the assumed ones."""

from fractions import Fraction
from pathlib import Path

import numpy as np

from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.simulation.traffic.traces.cleaning import MAX_SPEED_MPS

SECONDS = {
    "s": Fraction(1),
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
    "min": Fraction(60),
    "h": Fraction(3600),
    "d": Fraction(86400),
}
METRES = {
    "m": Fraction(1),
    "ft": Fraction("0.3048"),
    "cm": Fraction(1, 100),
    "km": Fraction(1000),
    "mi": Fraction("1609.344"),
    "mm": Fraction(1, 1000),
    "yd": Fraction("0.9144"),
}
_SPELLINGS = {
    "s": "seconds second sec secs",
    "ms": "milliseconds millisecond millis msec msecs millisec",
    "us": "microseconds microsecond micros usec µs μs",
    "ns": "nanoseconds nanosecond nanos nsec",
    "min": "minutes minute mins",
    "h": "hours hour hr hrs",
    "d": "days",
    "frames": "frames frame",
    "m": "metres meters metre meter",
    "ft": "feet foot ftus",
    "cm": "centimetres centimeters",
    "km": "kilometres kilometers",
    "mi": "miles mile",
    "mm": "millimetres millimeters",
    "yd": "yards",
    "deg": "degrees degree °",
    "rad": "radians",
    "px": "pixels pixel pix",
}
UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in (unit, *words.split())}

_DEGREE_M = 100_000  # roughly
CRAWL_MPS = 0.25  # that no vehicle ever passes, if times in milliseconds are read as seconds
RACE_MPS = 55.0
_USUAL_MPS = (1.0, 45.0)


def check_speeds(
    source: Path,
    vehicles: Ints,
    time_s: Floats,
    position_m: Floats,
    time_unit: str | None,
    length_unit: str | None,
) -> None:
    """Refuse fixes, in order of vehicle and time, if other units than the assumed are likelier.

    A unit is None if it is known. A stray fix and the jitter of a parked car prove nothing.
    """
    if not len(time_s):
        return
    is_new = np.append(True, np.diff(position_m, axis=0).any(axis=1) | (np.diff(vehicles) != 0))
    vehicles, time_s, position_m = vehicles[is_new], time_s[is_new], position_m[is_new]
    hop_s = np.where(np.diff(vehicles) == 0, np.diff(time_s), np.nan)
    hop_m = np.hypot(*np.diff(position_m, axis=0).T)
    hop_mps = hop_m / hop_s
    if not (moves := hop_mps > 0).any():
        return
    # Over two hops, a vehicle that drives gets about as far as it goes.
    way_m, chord_m = hop_m[1:] + hop_m[:-1], np.hypot(*(position_m[2:] - position_m[:-2]).T)
    paired = moves[1:] & moves[:-1]
    steady = paired & (chord_m > 0.9 * way_m)
    steady_mps = np.minimum(hop_mps[1:], hop_mps[:-1])[steady]
    usual_mps = float(np.median(hop_mps[moves]))

    too_fast = steady_mps[steady_mps > MAX_SPEED_MPS]
    races = usual_mps > RACE_MPS and len(steady_mps) >= paired.sum() / 2
    way_m = np.minimum(way_m, 200)  # or one stray fix would outweigh the others
    drives = way_m[steady].sum() > way_m[paired].sum() / 2 or np.median(hop_m[moves]) > 50
    crawls = drives and max(usual_mps, steady_mps.max(initial=0)) < CRAWL_MPS
    if races or crawls:
        speed_mps = float(np.median(steady_mps)) if len(steady_mps) else usual_mps
    elif len(too_fast) > max(2, 0.1 * moves.sum()):  # while the others are in a jam
        speed_mps = float(np.median(too_fast))
    else:
        return
    causes = _likely_causes(speed_mps, time_unit, length_unit)
    rounded_mps = float(f"{speed_mps:.2g}")
    assumed = {"time": time_unit, "length": length_unit}
    read = " and ".join(f"{kind}s in {_name(unit)}" for kind, unit in assumed.items() if unit)
    keys = " and ".join(f"traffic.{kind}-unit" for kind, unit in assumed.items() if unit)
    raise InputError(
        f"With {read}, the vehicles of {source} would drive at {rounded_mps:g} m/s. "
        + (f"Most likely {', or '.join(causes[:2])}. " if causes else "")
        + f"Other units, or these if they are right, are given with {keys}."
    )


def _likely_causes(speed_mps: float, time_unit: str | None, length_unit: str | None) -> list[str]:
    """Name the units that would give a usual speed, the commonest mistakes first."""
    factors: dict[str, float] = {}
    metres = _DEGREE_M if length_unit == "deg" else 1
    for unit in ("ms", "ft", "us", "ns", "cm", "km", "mi", "min", "h", "s", "m"):
        if time_unit and unit in SECONDS:
            cause = f"its times are {_name(unit)} (--set traffic.time-unit={unit})"
            factors[cause] = float(SECONDS[time_unit] / SECONDS[unit])
        elif length_unit and unit in METRES:
            cause = f"its positions are {_name(unit)} (--set traffic.length-unit={unit})"
            factors[cause] = float(METRES[unit] / metres)
    if time_unit == "s":
        factors["its times count frames (give traffic.frame-rate)"] = 25
        factors["its times are a spreadsheet's days (save them as dates)"] = 1 / 86400
    if length_unit == "m":
        factors["its positions are degrees (call their columns lon and lat)"] = _DEGREE_M
    low, high = _USUAL_MPS
    return [cause for cause, factor in factors.items() if low <= speed_mps * factor <= high]


def _name(unit: str) -> str:
    return _SPELLINGS[unit].split()[0]
