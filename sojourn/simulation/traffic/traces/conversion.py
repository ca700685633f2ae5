"""Convert a trace to a file of frames, once and in bounded memory, and read that file."""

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
from sojourn.simulation.traffic import cache
from sojourn.simulation.traffic.frames import (
    NOBODY,
    Frame,
    Frames,
    Projection,
    Traffic,
    trip_numbers,
)
from sojourn.simulation.traffic.traces import cleaning, fixes, table_reader
from sojourn.simulation.traffic.traces.fixes import BATCH_ROWS, Nature

MAX_DAYS = 400
MIN_GAP_S, MAX_GAP_S = 120.0, 1800.0  # a trip ends at five usual intervals, within these bounds
_MOTION = ["x", "y", "vx", "vy"]


def open_trace(kind: str, files: list[Path], settings: TrafficSettings, scratch: Path) -> Traffic:
    """Return a trace's traffic from the cache, after converting it if it is not there."""
    source = Path(settings.source)
    reading = repr([kind, settings.columns, kind == "fcd" and settings.duration])
    name = cache.text_hash([reading, cache.files_hash(source, files)])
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
            nature = _read(database, kind, source, files, settings)
            write_frames(database, nature, source, partial)
        cache.store(partial, target)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot convert {source} in {target.parent}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
    return read_frames(target)


def _read(
    database: duckdb.DuckDBPyConnection,
    kind: str,
    source: Path,
    files: list[Path],
    settings: TrafficSettings,
) -> Nature:
    if kind == "table":
        return table_reader.read_tables(database, source, files, settings.columns)
    if kind == "gpx":
        found = (fix for file in files for fix in fixes.gpx(file, str(file.relative_to(source))))
        rows, nature = fixes.load_fixes(database, found), Nature(degrees=True, simulated=False)
    elif kind == "fcd":
        rows = fixes.load_fixes(database, fixes.fcd_xml(source, settings.duration or math.inf))
        nature = Nature(degrees=None, simulated=True)
    else:
        rows = fixes.load_fixes(database, fixes.ns2(source))
        nature = Nature(degrees=False, simulated=True, continuous=True)
    if not rows:
        raise InputError(f"{source} holds no vehicle's position.")
    return nature


def write_frames(database: DuckDBPyConnection, nature: Nature, source: Path, target: Path) -> None:
    if database.sql("FROM fixes WHERE NOT coalesce(isfinite(t + x + y), false) LIMIT 1").fetchall():
        raise InputError(f"{source} has a time or a position that is not a finite number.")
    projection = _projection(database, nature, source)
    rules = _rules(database, nature, source)
    counts = Counter(rows=0, repeated_rows=0, zero_fixes=0, jumps=0)

    def batches() -> Iterator[pa.RecordBatch]:
        for name, rows in _by_vehicle(database.cursor()):
            real = rows[:, 1:].any(axis=1) | nature.simulated | (projection is None)
            counts.update(rows=len(rows), zero_fixes=int((~real).sum()))
            rows = rows[real]
            fresh = np.diff(rows[:, 0], prepend=-math.inf) > 1e-6
            time_s, position = rows[fresh, 0], rows[fresh, 1:]
            position_m = projection.to_metres(position) if projection else position
            kept = cleaning.without_jumps(time_s, position_m, rules)
            counts.update(repeated_rows=int((~fresh).sum()), jumps=len(time_s) - len(kept))
            if len(kept):
                frames, motion = cleaning.resample(time_s[kept], position_m[kept], rules)
                trips = np.repeat(trip_numbers([name]), len(frames))
                yield pa.record_batch([frames, trips, *motion.T], ["frame", "trip", *_MOTION])

    samples = fixes.load(database, "samples", batches())
    if not samples or counts["jumps"] > counts["rows"] / 2:
        raise InputError(
            f"Of the {counts['rows']} fixes in {source}, {counts['zero_fixes']} lie at 0,0 and "
            f"{counts['jumps']} need over {cleaning.MAX_SPEED_MPS:g} m/s. Are its numeric times "
            "seconds, and is there a column that names the vehicle?"
        )
    label = {"step_s": rules.step_s, "counts": counts, "proj": projection and projection.proj}
    reader = database.sql("FROM samples ORDER BY frame, trip").to_arrow_reader(BATCH_ROWS)
    schema = reader.schema.with_metadata({"sojourn": json.dumps(label)})
    with parquet.ParquetWriter(
        target, schema, use_dictionary=["frame", "trip"], write_page_checksum=True
    ) as writer:
        for batch in reader:
            writer.write_batch(batch)


def read_frames(path: Path) -> Traffic:
    file = parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)
    label = json.loads(file.schema_arrow.metadata[b"sojourn"])
    projection = Projection(label["proj"]) if label["proj"] else None
    return Traffic(
        _frames(_batches(file, path)),
        label["step_s"],
        projection=lambda: projection,
        counts=label["counts"],
    )


def _batches(file: parquet.ParquetFile, path: Path) -> Iterator[pa.RecordBatch]:
    try:
        for group in range(file.num_row_groups):
            yield from file.read_row_group(group).to_batches()
    except (OSError, pa.ArrowException):
        raise RunFailedError(
            f"{path}, the trace's cache, was damaged while it was in use. "
            "The next run makes it again, also when it resumes this one."
        ) from None


def _frames(batches: Iterator[pa.RecordBatch]) -> Frames:
    upcoming = None
    for rows in _runs(batches, "frame"):
        index = rows["frame"][0].as_py()
        yield from (NOBODY for _ in range(0 if upcoming is None else index - upcoming))
        motion, upcoming = np.column_stack([rows[name] for name in _MOTION]), index + 1
        yield Frame(rows["trip"].to_numpy(), motion[:, :2], motion[:, 2:])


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


def _rules(database: DuckDBPyConnection, nature: Nature, source: Path) -> cleaning.Rules:
    start_s, end_s = database.sql("SELECT min(t), max(t) FROM fixes").fetchall()[0]
    if end_s - start_s > MAX_DAYS * 86400:
        raise InputError(
            f"{source} runs from time {start_s:.0f} to {end_s:.0f}; the limit is {MAX_DAYS} days."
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
    return cleaning.Rules(
        start_s, 1.0, min(max(5 * usual_s, MIN_GAP_S), MAX_GAP_S), cleaning.MAX_SPEED_MPS
    )
