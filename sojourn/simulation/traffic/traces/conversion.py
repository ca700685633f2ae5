"""Convert a trace to a file of legs, once and in bounded memory, and read that file."""

import contextlib
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyarrow import compute, parquet

from sojourn.config.keys import TrafficSettings
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats
from sojourn.simulation.traffic import cache, legs
from sojourn.simulation.traffic.classes import Selection, nobody_left
from sojourn.simulation.traffic.frames import Legs, Projection, Traffic, trip_numbers
from sojourn.simulation.traffic.traces import cleaning, fixes, table_reader, units
from sojourn.simulation.traffic.traces.fixes import BATCH_ROWS, Nature

MAX_DAYS = 400
_READING = {"columns", "time_unit", "length_unit", "frame_rate", "classes"}
_COUNTS = (
    "rows",
    "repeated_rows",
    "zero_fixes",
    "held_fixes",
    "jumps",
    "gaps",
    "vehicles_between_frames",
)


def open_trace(
    kind: str, files: list[Path], contents: str, settings: TrafficSettings, scratch: Path
) -> Traffic:
    """Return a trace's traffic from the cache, after converting it if it is not there."""
    source = Path(settings.source)
    reading = settings.model_dump_json(
        include=_READING | ({"duration"} if kind == "fcd" else set())
    )
    name = cache.text_hash([kind, reading, contents])
    target = cache.folder() / f"{name}.parquet"
    if cache.is_intact(target):
        with contextlib.suppress(OSError):  # the cache may be deleted at any time
            return read_frames(target)
    try:  # beside the cache, since the system's temporary folder may be in memory
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError:
        target = scratch / target.name
    partial = target.with_suffix(f".{os.getpid()}.partial")
    try:
        with fixes.scratch_database(target.parent) as database:
            counts = Counter(dict.fromkeys(_COUNTS, 0))
            nature = _read(database, kind, files, settings, counts)
            write_frames(database, nature, source, counts, partial)
        cache.store(partial, target)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot convert {source} in {target.parent}: {error}") from None
    except (MemoryError, duckdb.OutOfMemoryException):
        raise RunFailedError(
            f"There is too little memory to convert {source}. Raise the limit (ulimit -v)."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    return read_frames(target)


def _read(
    database: DuckDBPyConnection,
    kind: str,
    files: list[Path],
    settings: TrafficSettings,
    counts: Counter[str],
) -> Nature:
    source, selection = Path(settings.source), Selection(settings.classes)
    if kind in ("table", "geojson"):
        nature = table_reader.read_tables(database, files, settings, selection, counts)
        rows = len(database.sql("FROM fixes LIMIT 1").fetchall())
    elif kind == "gpx":
        found = (fix for file in files for fix in fixes.gpx(file, str(file.relative_to(source))))
        rows, nature = fixes.load_fixes(database, found), Nature(degrees=True, simulated=False)
    elif kind == "fcd":
        found_in_fcd = fixes.fcd_xml(source, selection, settings.duration or math.inf)
        rows, nature = fixes.load_fixes(database, found_in_fcd), Nature(None, simulated=True)
    else:
        rows = fixes.load_fixes(database, fixes.ns2(source))
        nature = Nature(degrees=False, simulated=True, continuous=True)
    counts.update(dict(sorted(selection.left_out.items())))
    if not rows:
        raise nobody_left(source, counts) or InputError(f"{source} holds no vehicle's position.")
    return nature


def write_frames(
    database: DuckDBPyConnection, nature: Nature, source: Path, counts: Counter[str], target: Path
) -> None:
    if database.sql("FROM fixes WHERE NOT coalesce(isfinite(t + x + y), false) LIMIT 1").fetchall():
        raise InputError(f"{source} has a time or a position that is not a finite number.")
    projection = _projection(database, nature, source)
    _check_units(database, nature, projection, source)
    rules = _rules(database, nature, source)

    def batches() -> Iterator[pa.RecordBatch]:
        for name, rows in _by_vehicle(database.cursor()):
            real = rows[:, 1:].any(axis=1) | nature.simulated | (projection is None)
            counts.update(rows=len(rows), zero_fixes=int((~real).sum()))
            if real.any():
                time_s, position = rows[real, 0], rows[real, 1:]
                position_m = projection.to_metres(position) if projection else position
                found = cleaning.cleaned(time_s, position_m, rules, counts)
                found["trip"] = trip_numbers([name])
                yield pa.record_batch({field: found[field] for field in legs.FIELDS})

    if not fixes.load(database, "legs", batches()) or counts["jumps"] > counts["rows"] / 2:
        raise InputError(
            f"Of the {counts['rows']} fixes in {source}, {counts['zero_fixes']} lie at 0,0 and "
            f"{counts['jumps']} need over {cleaning.MAX_SPEED_MPS:g} m/s. Are its units right "
            "(traffic.time-unit, traffic.length-unit), and does a column name the vehicle?"
        )
    if (elsewhere := counts.pop("elsewhere", 0)) > max(2, counts["rows"] / 4):
        raise InputError(
            f"In {source}, {elsewhere} fixes put a vehicle in two places at once. If it holds "
            "several recordings that use the same ids, give one of them."
        )
    start, stop = database.sql("SELECT min(frame), max(frame + count) FROM legs").fetchall()[0]
    label = {"step_s": rules.step_s, "counts": counts, "proj": projection and projection.proj}
    reader = database.sql("FROM legs ORDER BY frame, trip").to_arrow_reader(BATCH_ROWS)
    metadata = {"sojourn": json.dumps(label | {"start": start, "stop": stop})}
    with parquet.ParquetWriter(
        target,
        reader.schema.with_metadata(metadata),
        use_dictionary=["frame", "count", "trip", "tick", "dx", "dy"],
        write_page_checksum=True,
    ) as writer:
        for batch in reader:
            writer.write_batch(batch)


def read_frames(path: Path) -> Traffic:
    file = parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)
    label = json.loads(file.schema_arrow.metadata[b"sojourn"])
    projection = Projection(label["proj"]) if label["proj"] else None

    def stored() -> Iterator[Legs]:
        for batch in _batches(file, path):
            found = np.empty(len(batch), legs.LEG)
            for field in legs.FIELDS:
                found[field] = batch[field].to_numpy()
            yield found

    start, step_s = label["start"], label["step_s"]
    return Traffic(
        legs.to_frames(stored(), start, step_s),
        step_s,
        projection=lambda: projection,
        counts=label["counts"],
        legs=stored,
        frame_range=range(start, label["stop"]),
    )


def _batches(file: parquet.ParquetFile, path: Path) -> Iterator[pa.RecordBatch]:
    try:
        for group in range(file.num_row_groups):
            yield from file.read_row_group(group, use_threads=False).to_batches(legs.BATCH_LEGS)
    except (OSError, pa.ArrowException):
        raise RunFailedError(
            f"{path}, the trace's cache, was damaged while it was in use. "
            "The next run makes it again, also when it resumes this one."
        ) from None


def _by_vehicle(database: DuckDBPyConnection) -> Iterator[tuple[str, Floats]]:
    ordered = database.sql("SELECT id, t, x, y FROM fixes ORDER BY id, t, nth")
    for rows in _runs(ordered.to_arrow_reader(BATCH_ROWS), "id"):
        yield rows["id"][0].as_py(), np.column_stack([rows[name] for name in "txy"])


def _runs(batches: Iterator[pa.RecordBatch], key: str) -> Iterator[pa.RecordBatch]:
    """Yield the rows that share each value of a sorted column."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        start = 0
        for end in compute.run_end_encode(batch[key]).run_ends.to_pylist():
            if held and held[0][key][0] != batch[key][start]:
                yield pa.concat_batches(held)
                held = []
            held.append(batch.slice(start, end - start))
            start = end
    if held:
        yield pa.concat_batches(held)


def _projection(database: DuckDBPyConnection, nature: Nature, source: Path) -> Projection | None:
    located = "FROM fixes WHERE (x != 0 OR y != 0)"
    extent = database.sql(f"SELECT min(x), max(x), min(y), max(y) {located}")
    west, east, south, north = extent.fetchall()[0]
    if west is None or nature.degrees is False:
        return None
    on_earth = max(-west, east) <= 180 and max(-south, north) <= 90
    if nature.degrees and not on_earth:
        raise InputError(
            f"{source} has longitudes from {west:g} to {east:g} and latitudes from {south:g} to "
            f"{north:g}. If they are swapped, or are metres, say so with traffic.columns."
        )
    # Quantiles, which a stray fix cannot move.
    levels = "[0.02, 0.5, 0.98]"
    sample = f"SELECT x, y {located} LIMIT 1e6"
    query = f"SELECT quantile_disc(x, {levels}), quantile_disc(y, {levels}) FROM ({sample})"
    low, middle, high = np.transpose(database.sql(query).fetchall()[0])
    # Columns called x and y may be degrees: no traffic stays within a few metres.
    is_tiny = on_earth and (west, south) != (east, north) and (high - low).max() < 4
    return Projection.around(*middle) if nature.degrees or is_tiny else None


def _check_units(
    database: DuckDBPyConnection, nature: Nature, projection: Projection | None, source: Path
) -> None:
    length_unit = None if nature.degrees is not None else "deg" if projection else "m"
    if nature.simulated or not (nature.assumed_time_unit or length_unit):
        return
    sample = database.sql(
        "SELECT dense_rank() OVER (ORDER BY id) vehicle, t, arg_min(x, nth) x, arg_min(y, nth) y "
        "FROM (FROM fixes WHERE x != 0 OR y != 0 ORDER BY nth LIMIT 200_000) "
        "GROUP BY id, t ORDER BY id, t"
    ).to_arrow_table()
    vehicles, time_s, *position = (column.to_numpy() for column in sample.columns)
    position_m = np.column_stack(position)
    position_m = projection.to_metres(position_m) if projection else position_m
    units.check_speeds(source, vehicles, time_s, position_m, nature.assumed_time_unit, length_unit)


def _rules(database: DuckDBPyConnection, nature: Nature, source: Path) -> cleaning.Rules:
    start_s, end_s = database.sql("SELECT min(t), max(t) FROM fixes").fetchall()[0]
    if end_s - start_s > MAX_DAYS * 86400:
        raise InputError(
            f"{source} runs from time {start_s:.0f} to {end_s:.0f}; the limit is {MAX_DAYS} days. "
            "Give a part of it, or traffic.time-unit if its times are not seconds."
        )
    if nature.continuous:
        return cleaning.Rules(start_s, 1.0, math.inf, math.inf)
    if nature.simulated:
        steps = "SELECT t - lag(t) OVER (ORDER BY t) gap FROM (SELECT DISTINCT t FROM fixes)"
        period_s = round(database.sql(f"SELECT min(gap) FROM ({steps})").fetchall()[0][0] or 1.0, 3)
        return cleaning.Rules(start_s, 1.0, 1.5 * period_s, math.inf)
    gaps = (
        "SELECT t - lag(t) OVER (PARTITION BY id ORDER BY t) gap FROM (FROM fixes WHERE nth < 1e6)"
    )
    usual_s = database.sql(f"SELECT median(gap) FROM ({gaps}) WHERE gap > 0").fetchall()[0][0] or 0
    return cleaning.Rules(start_s, 1.0, None, cleaning.MAX_SPEED_MPS, usual_s)
