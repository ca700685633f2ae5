"""A trace, converted once and cached by content."""

import contextlib
import math
import os
import tempfile
from pathlib import Path

import duckdb

from sojourn.config.keys import TrafficSettings
from sojourn.errors import InputError
from sojourn.simulation.traffic import cache, contents
from sojourn.simulation.traffic.frames import Traffic
from sojourn.simulation.traffic.traces import conversion, fixes, formats, table_reader
from sojourn.simulation.traffic.traces.fixes import Nature


def open_trace(kind: str, files: list[Path], settings: TrafficSettings, scratch: Path) -> Traffic:
    source = Path(settings.source)
    reading = repr([kind, settings.columns, kind == "fcd" and settings.duration])
    name = contents.text_hash([reading, contents.files_hash(source, files)])
    target = cache.folder() / f"{name}.parquet"
    if cache.is_intact(target):
        with contextlib.suppress(OSError):  # the cache may be deleted at any time
            return conversion.read_frames(target)
    try:  # beside the cache, since the system's temporary folder may be in memory
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError:
        target = scratch / target.name
    partial = target.with_suffix(f".{os.getpid()}.partial")
    try:
        with fixes.scratch_database(target.parent) as database:
            nature = _read(database, kind, source, files, settings)
            conversion.write_frames(database, nature, source, partial)
        cache.store(partial, target)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot convert {source} in {target.parent}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
    return conversion.read_frames(target)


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
        found = (fix for file in files for fix in formats.gpx(file, str(file.relative_to(source))))
        rows, nature = fixes.load_fixes(database, found), Nature(degrees=True, simulated=False)
    elif kind == "fcd":
        rows = fixes.load_fixes(database, formats.fcd_xml(source, settings.duration or math.inf))
        nature = Nature(degrees=None, simulated=True)
    else:
        rows = fixes.load_fixes(database, formats.ns2(source))
        nature = Nature(degrees=False, simulated=True, continuous=True)
    if not rows:
        raise InputError(f"{source} holds no vehicle's position.")
    return nature
