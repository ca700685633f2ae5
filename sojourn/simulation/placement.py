"""Place the roadside units (RSUs), and survey the traffic that they would cover."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sojourn.config import Config
from sojourn.config.keys import RoadsideSettings
from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.radio.channel import Cells
from sojourn.simulation.traffic import legs
from sojourn.simulation.traffic.census import Census
from sojourn.simulation.traffic.classes import nobody_left
from sojourn.simulation.traffic.frames import Frame, Traffic

SURVEY_S = 300.0
MAX_SITES, MAX_SIGHTINGS = 600, 4000
MAX_RSUS, MAX_TABLE_BYTES = 256, 1 << 20
NEAR_M = 50_000.0  # numbers that land this near the traffic when read as degrees are degrees
ENDLESS_S = 600.0  # how much is surveyed of traffic that never ends


def place(traffic: Traffic, settings: RoadsideSettings) -> tuple[Cells, Iterator[Frame]]:
    """Return the RSUs' cells, and the frames from the start, since placing them reads ahead."""
    given = parse_positions(settings.positions)
    # Given RSUs need only proof that there is traffic; a live SUMO then does not run ahead.
    wanted = 1 if given is not None or settings.table else math.ceil(SURVEY_S / traffic.step_s)
    ahead, frames = itertools.tee(traffic.frames)  # it lets go of what both have read
    surveyed = list(itertools.islice((f.position_m for f in ahead if len(f.trips)), wanted))
    if not surveyed:
        raise nobody_left("traffic.source", traffic.counts) or InputError(
            "traffic.source has no vehicle on the road at any time that the run uses."
        )
    if settings.table:
        given = read_rsus(Path(settings.table), traffic, surveyed[0])
    elif given is not None:
        projected = _if_degrees(given, traffic, surveyed[0], "roadside.positions")
        given = given if projected is None else projected
    else:
        given = busiest(np.vstack(surveyed), settings.units, settings.radius_m)
    return Cells(given, settings.radius_m), frames


def busiest(sightings_m: Floats, count: int, radius_m: float) -> Floats:
    """Place RSUs one by one, each where it covers the most vehicle-seconds not yet covered."""
    random = np.random.default_rng(0)
    sightings_m = sightings_m[random.permutation(len(sightings_m))[:MAX_SIGHTINGS]]
    sites_m = sightings_m[:MAX_SITES]
    covers = Cells(sites_m, radius_m).distances_m(sightings_m) <= radius_m
    times_covered = np.zeros(len(sightings_m))
    chosen: list[int] = []
    for _ in range(count):
        # Once everything is covered, further RSUs share the load where cover is thinnest.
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


def read_rsus(path: Path, traffic: Traffic, vehicles_m: Floats) -> Floats:
    """Read the RSUs' positions from a table that is in metres or in degrees."""
    from sojourn.simulation.traffic.traces import fixes, table_reader  # loads DuckDB

    if not path.is_file() or path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"roadside.table: {path} is no file, or is larger than 1 MB.")
    with fixes.scratch_database() as database:
        form = table_reader.load_text(database, path, [path])
        if database.sql("FROM raw WHERE x IS NULL OR y IS NULL").fetchall():
            raise InputError(f"{path} has an RSU with only one of its two coordinates.")
        x, y = table_reader.coordinates(database, path, form)
        positions = np.array(database.sql(f"SELECT {x}, {y} FROM raw ORDER BY rowid").fetchall())
        if len(positions) > MAX_RSUS:
            raise InputError(f"{path} lists {len(positions)} RSUs; the limit is {MAX_RSUS}.")
        if form.columns.degrees is None:
            projected = _if_degrees(positions, traffic, vehicles_m, str(path))
            if projected is not None:
                return projected
        if not form.columns.degrees:
            for axis in "xy":
                table_reader.refuse_thousands(database, axis, path, form, even_alone=True)
            return positions
    if (projection := traffic.projection()) is None:
        raise InputError(
            f"{path} is in degrees, but the traffic has no place on Earth. Give x and y."
        )
    if not np.isfinite(positions_m := projection.to_metres(positions)).all():
        raise InputError(f"{path} has a longitude or a latitude that is out of range.")
    return positions_m


def _if_degrees(
    positions: Floats, traffic: Traffic, vehicles_m: Floats, subject: str
) -> Floats | None:
    """Return the positions in metres if they are degrees, though nothing calls them so."""
    if np.abs(positions).max() > 180:
        return None
    if projection := traffic.projection():
        read_m, swapped_m = (projection.to_metres(each) for each in (positions, positions[:, ::-1]))
        middle_m = np.median(vehicles_m, axis=0)
        if np.hypot(*(read_m - middle_m).T).min() < NEAR_M:
            if not np.isfinite(read_m).all():
                raise InputError(f"{subject} has a longitude or a latitude that is out of range.")
            return read_m
        if np.hypot(*(swapped_m - middle_m).T).min() < NEAR_M:
            raise InputError(f"{subject} seems to be in degrees, latitude first. Swap the two.")
    if 0 < np.ptp(positions, axis=0).max() < 0.5:
        raise InputError(
            f"{subject} seems to be in degrees, since its RSUs would be under a metre apart, but "
            "the traffic is not at that place on Earth. Give x and y in the traffic's metres."
        )
    return None


def survey(config: Config) -> dict[str, Any]:
    """Count the traffic's vehicles, and measure its extent, coverage and sojourn times."""
    from sojourn.simulation.traffic.sources import open_traffic  # placing needs no SUMO

    with contextlib.ExitStack() as resources:
        traffic = open_traffic(config, resources)
        cells, frames = place(traffic, config.roadside)
        census, numbers = Census(cells), traffic.frame_range
        if traffic.legs:
            for batch in traffic.legs():
                census.add(batch)
        else:
            count = round(ENDLESS_S / traffic.step_s) if traffic.endless else None
            frames = itertools.islice(frames, count)
            while some := list(itertools.islice(frames, 32)):
                census.add(legs.of_frames(some, len(numbers)))
                numbers = range(len(numbers) + len(some))
    return census.figures(numbers, traffic.step_s) | dict(traffic.counts)
