"""Where the roadside units stand: as given, or where the vehicles are."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sojourn.config.keys import RoadsideSettings
from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.radio.channel import Cells
from sojourn.simulation.traffic.frames import Frame, Traffic

SURVEY_S = 300.0
MAX_SITES, MAX_SIGHTINGS = 600, 4000


def place(traffic: Traffic, settings: RoadsideSettings) -> tuple[Cells, Iterator[Frame]]:
    """The cells, and the traffic from its start, since placing them may have read ahead."""
    given = parse_positions(settings.positions)
    if settings.table:
        from sojourn.simulation.unit_table import read_units  # loads DuckDB

        given = read_units(Path(settings.table), traffic)
    # Given units need only proof that there is traffic; a live SUMO then does not run ahead.
    wanted = math.ceil(SURVEY_S / traffic.step_s) if given is None else 1
    seen, surveyed = [], []
    for frame in traffic.frames:
        seen.append(frame)
        if len(frame.trips):
            surveyed.append(frame.position_m)
        if len(surveyed) == wanted:
            break
    if not surveyed:
        raise InputError("traffic.source has no vehicle on the road at any time that the run uses.")
    if given is None:
        given = busiest(np.vstack(surveyed), settings.units, settings.radius_m)
    return Cells(given, settings.radius_m), itertools.chain(_drain(seen), traffic.frames)


def busiest(sightings_m: Floats, units: int, radius_m: float) -> Floats:
    """Each unit in turn goes where it covers the most vehicle-seconds that are still uncovered."""
    random = np.random.default_rng(0)
    sightings_m = sightings_m[random.permutation(len(sightings_m))[:MAX_SIGHTINGS]]
    sites_m = sightings_m[:MAX_SITES]
    covers = Cells(sites_m, radius_m).distances_m(sightings_m) <= radius_m
    times_covered = np.zeros(len(sightings_m))
    chosen: list[int] = []
    for _ in range(units):
        # Once everything is covered, further units share the load where cover is thinnest.
        worth = covers[times_covered == times_covered.min()].sum(axis=0) + 1e-6 * (
            (0.5**times_covered) @ covers
        )
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
        times_covered += covers[:, chosen[-1]]
    return sites_m[chosen]


def parse_positions(text: str) -> Floats | None:
    if not text.strip():
        return None
    try:
        pairs = [pair.split(",") for pair in text.split(";") if pair.strip()]
        positions_m = np.array([(float(x), float(y)) for x, y in pairs])
    except ValueError:
        positions_m = np.array([])
    if not (positions_m.size and np.isfinite(positions_m).all()):
        raise InputError(f"roadside.positions is {text!r}, but should be like '500,0; 1000,0'.")
    return positions_m


def _drain(frames: list[Frame]) -> Iterator[Frame]:
    frames.reverse()
    while frames:
        yield frames.pop()
