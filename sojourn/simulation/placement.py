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
from sojourn.simulation.traffic.frames import Frame, Traffic

SURVEY_S = 300.0
MAX_SITES, MAX_SIGHTINGS = 600, 4000
MAX_RSUS, MAX_TABLE_BYTES = 256, 1 << 20
ENDLESS_S = 600.0  # how much is surveyed of traffic that never ends


def place(traffic: Traffic, settings: RoadsideSettings) -> tuple[Cells, Iterator[Frame]]:
    """Return the RSUs' cells, and the frames from the start, since placing them reads ahead."""
    given = parse_positions(settings.positions)
    if settings.table:
        given = read_rsus(Path(settings.table), traffic)
    # Given RSUs need only proof that there is traffic; a live SUMO then does not run ahead.
    wanted = math.ceil(SURVEY_S / traffic.step_s) if given is None else 1
    ahead, frames = itertools.tee(traffic.frames)  # it lets go of what both have read
    surveyed = list(itertools.islice((f.position_m for f in ahead if len(f.trips)), wanted))
    if not surveyed:
        raise InputError("traffic.source has no vehicle on the road at any time that the run uses.")
    if given is None:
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


def read_rsus(path: Path, traffic: Traffic) -> Floats:
    """Read the RSUs' positions from a table that is in metres or in degrees."""
    from sojourn.simulation.traffic.traces import fixes, table_reader  # loads DuckDB

    if not path.is_file() or path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"roadside.table: {path} is no file, or is larger than 1 MB.")
    with fixes.scratch_database() as database:
        columns = table_reader.load_text(database, path, [path])
        if database.sql("FROM raw WHERE x IS NULL OR y IS NULL").fetchall():
            raise InputError(f"{path} has an RSU with only one of its two coordinates.")
        x, y = (table_reader.number(database, axis, path) for axis in "xy")
        positions = np.array(database.sql(f"SELECT {x}, {y} FROM raw ORDER BY rowid").fetchall())
    if len(positions) > MAX_RSUS:
        raise InputError(f"{path} lists {len(positions)} RSUs; the limit is {MAX_RSUS}.")
    if not columns.degrees:
        return positions
    if (projection := traffic.projection()) is None:
        raise InputError(
            f"{path} is in degrees, but the traffic has no place on Earth. Give x and y."
        )
    if not np.isfinite(positions_m := projection.to_metres(positions)).all():
        raise InputError(f"{path} has a longitude or a latitude that is out of range.")
    return positions_m


def survey(config: Config) -> dict[str, Any]:
    """Count the traffic's vehicles, and measure its extent, coverage and sojourn times."""
    from sojourn.simulation.traffic.sources import open_traffic  # placing needs no SUMO

    trips: set[int] = set()
    covered_trips: set[int] = set()
    entered_s: dict[int, float] = {}
    sojourns_s, low_m, high_m = list[float](), np.full(2, np.inf), np.full(2, -np.inf)
    rows = peak = covered_rows = 0
    time_s = 0.0
    with contextlib.ExitStack() as resources:
        traffic = open_traffic(config, resources)
        cells, frames = place(traffic, config.roadside)
        count = round(ENDLESS_S / traffic.step_s) if traffic.endless else None
        for index, frame in enumerate(itertools.islice(frames, count)):
            time_s, inside = index * traffic.step_s, set[int]()
            if len(frame.trips):
                inside = set(frame.trips[cells.covers(frame.position_m)].tolist())
                low_m = np.minimum(low_m, frame.position_m.min(0))
                high_m = np.maximum(high_m, frame.position_m.max(0))
            sojourns_s += [time_s - entered_s.pop(trip) for trip in entered_s.keys() - inside]
            entered_s |= dict.fromkeys(inside - entered_s.keys(), time_s)
            trips.update(frame.trips.tolist())
            covered_trips |= inside
            rows, peak = rows + len(frame.trips), max(peak, len(frame.trips))
            covered_rows += len(inside)
    width_m, height_m = (high_m - low_m).tolist()
    quantiles = (
        np.quantile(sojourns_s, [0.1, 0.5, 0.9]).round(1).tolist() if sojourns_s else [None] * 3
    )
    return {
        "vehicles": len(trips),
        "duration_s": time_s,
        "width_m": round(width_m, 2),
        "height_m": round(height_m, 2),
        "vehicle_rows": rows,
        "peak_concurrent": peak,
        "units_m": cells.centres_m.round(1).tolist(),
        "vehicles_covered": len(covered_trips),
        "mean_in_coverage": round(covered_rows / (time_s / traffic.step_s + 1), 2),
        **dict(zip(("sojourn_p10_s", "sojourn_median_s", "sojourn_p90_s"), quantiles, strict=True)),
        **traffic.counts,
    }
