"""Roadside units from a table, in metres or in degrees."""

from pathlib import Path

import numpy as np

from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.simulation.traffic.frames import Traffic
from sojourn.simulation.traffic.traces import spelling
from sojourn.simulation.traffic.traces.fixes import scratch_database
from sojourn.simulation.traffic.traces.table_reader import load_text

MAX_UNITS, MAX_BYTES = 256, 1 << 20


def read_units(path: Path, traffic: Traffic) -> Floats:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"roadside.table: {path} is no file, or is larger than 1 MB.")
    with scratch_database() as database:
        columns = load_text(database, path, [path])
        if database.sql("FROM raw WHERE x IS NULL OR y IS NULL").fetchall():
            raise InputError(f"{path} has a unit with only one of its two coordinates.")
        x, y = (spelling.number(database, axis, path) for axis in "xy")
        positions = np.array(database.sql(f"SELECT {x}, {y} FROM raw ORDER BY rowid").fetchall())
    if len(positions) > MAX_UNITS:
        raise InputError(f"{path} lists {len(positions)} units; the limit is {MAX_UNITS}.")
    if not columns.degrees:
        return positions
    if (projection := traffic.projection()) is None:
        raise InputError(
            f"{path} is in degrees, but the traffic has no place on Earth. Give x and y."
        )
    if not np.isfinite(positions_m := projection.to_metres(positions)).all():
        raise InputError(f"{path} has a longitude or a latitude that is out of range.")
    return positions_m
