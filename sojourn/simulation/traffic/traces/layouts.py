"""Open any file of positions as a table that has a header, and a row for each fix.

The data sets that have no header, or that keep a whole trip in one row, are known here.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces import geojson, tables
from sojourn.simulation.traffic.traces.columns import has_position, plain
from sojourn.simulation.traffic.traces.tables import Table, Text, batch_of, damaged

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DATE, _CLOCK, _DECIMAL = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d", r"-?[\d.]+"
_NGSIM = (
    "Vehicle_ID Frame_ID Total_Frames Global_Time Local_X Local_Y Global_X Global_Y - - v_Class"
)
# Data sets without a header: a row with commas between its cells, and the names of the first cells.
_HEADLESS = {
    rf"(\d+,){{3}}1\d{{12}}(,{_DECIMAL}){{14}}((,{_DECIMAL}){{6}})?": _NGSIM,
    rf"({_DECIMAL},){{5}}{_DATE},{_CLOCK}": "lat lon - - - date time",  # GeoLife
    rf"\d+,{_DATE} {_CLOCK},11\d\.\d+,[34]\d\.\d+": "id time lon lat",  # T-Drive, in Beijing
    rf"\w+,{_DATE} {_CLOCK}[^,]*,POINT ?\(.*\),?": "DriverID Timestamp Position",  # Rome
}
_POINTS = ("geometry", "geom", "thegeom", "wkt", "point", "position")
_SHAPE = re.compile(r"POINT[ ZM]*\(|\[ *\[", re.IGNORECASE)
_IN_ROME = re.compile(r"POINT ?\(4[12]\.\d+ 12\.")
PORTO_INTERVAL_S = 15


def open_table(path: Path, given: str = "") -> Table:
    """Open the file. `given` is `traffic.columns`, which helps to find the first row."""
    head = tables.head_of(path)
    if head.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive. Save its table as CSV.")
    if head.startswith(b"PAR1"):
        table = tables.parquet_table(path)
    elif geojson.is_json(path, head):
        return geojson.open_table(Text.of(path, head))
    else:
        table = _text(Text.of(path, head), given)
    keys = [plain(name) for name in table.names]
    if {"taxiid", "timestamp", "polyline"} <= set(keys):
        _refuse_columns(given, path, "Porto")
        return _porto(table, keys, path)
    points = [key for key in _POINTS if key in keys]
    start = head.replace(b"\0", b"").decode("latin-1")
    if points and not has_position(table.names) and _SHAPE.search(start):
        is_rome = keys[:3] == ["driverid", "timestamp", "position"] and table.decimal_mark == ","
        axes = ("lat", "lon") if is_rome or _IN_ROME.search(start) else ("x", "y")
        return _well_known_text(table, keys.index(points[0]), axes, path)
    if {"vclass", "localx"} <= set(keys):
        return _ngsim_classes(table, keys.index("vclass"))
    return _with_companions(table, keys, path)


def _text(text: Text, given: str) -> Table:
    if header := text.header(
        lambda cells: {"traveledd", "avgspeed", "lat"} <= {*map(plain, cells)}
    ):
        _refuse_columns(given, text.path, "pNEUMA")
        return _pneuma(text, *header)
    named = text.header(has_position)
    if not named and (table := _headless(text)):
        return table
    if not named and (header := text.header(_has_shapes)) and _SHAPE.search("".join(text.head)):
        return text.below(*header)
    if given:
        return text.fitted(given)
    if named:
        return text.below(*named)
    raise InputError(
        f"{text.path} has no header that names x and y, or lon and lat, so its columns are "
        "unknown. Name them: --set traffic.columns=id,time,lon,lat"
    )


def _headless(text: Text) -> Table | None:
    """Return the table of a known data set, if most of the first rows have its form."""
    shapes = defaultdict(list)
    for number, separator, cells in text.rows():
        if len(cells) > 2 and re.search(r"\d", cells[1]):
            shapes[separator, len(cells)].append((number, ",".join(map(str.strip, cells))))
    for ((separator, width), rows), (form, known) in product(shapes.items(), _HEADLESS.items()):
        fitting, names = sum(bool(re.fullmatch(form, row)) for _, row in rows), known.split()
        if fitting > len(rows) / 2 and width >= len(names):
            return text.table(names + ["-"] * (width - len(names)), separator, rows[0][0])
    return None


def _has_shapes(cells: list[str]) -> bool:
    is_named = any(plain(cell) in ("polyline", *_POINTS) for cell in cells)
    return len(cells) > 1 and is_named and not _SHAPE.search("".join(cells))


def _refuse_columns(given: str, path: Path, layout: str) -> None:
    if given:
        raise InputError(f"traffic.columns does not apply to {path}, which has {layout}'s layout.")


def _pneuma(text: Text, header: int, separator: str, names: list[str]) -> Table:
    """A row is a vehicle: its own cells, and then those from `lat` on, again for each fix."""
    names = [name for name in names if name.strip()]
    own = [plain(name) for name in names].index("lat")
    each = len(names) - own

    def batches() -> Iterator[pa.RecordBatch]:
        for line in text.lines(header + 1):
            cells = line.replace('"', "").rstrip(f"{separator} \r\n\x1a").split(separator)
            fixes, rest = divmod(len(cells) - own, each)
            if rest and cells != [""]:
                raise damaged(text.path, f"the row of vehicle {cells[0]} ends within a fix.")
            if fixes > 0:
                columns = [cells[own + index :: each] for index in range(each)]
                yield batch_of(*([cell] * fixes for cell in cells[:own]), *columns)

    return Table(names, batches())


def _porto(table: Table, keys: list[str], path: Path) -> Table:
    """A row is a trip. One with a fix missing has no known times, and so no usable position."""
    taxi, start, line = (f"#{keys.index(key) + 1}" for key in ("taxiid", "timestamp", "polyline"))
    is_whole = "true"
    if "missingdata" in keys:
        is_whole = f"lower(#{keys.index('missingdata') + 1}::TEXT) != 'true'"
    query = f"""
        SELECT taxi, start, {PORTO_INTERVAL_S} * (generate_subscripts(line, 1) - 1) since_s,
            if(whole, unnest(line)[1], NULL) lon, unnest(line)[2] lat
        FROM (SELECT {taxi} taxi, {start} AS start, {is_whole} whole,
            nullif({line}::TEXT, '')::DOUBLE[][] line FROM batch)"""
    names = ["taxi_id", "timestamp", "since_start (s)", "lon", "lat"]
    return Table(names, _queried(table, query, path))


def _well_known_text(table: Table, at: int, axes: tuple[str, str], path: Path) -> Table:
    """A cell is `POINT(x y)`. Only Rome's taxis put the latitude first."""
    cells = [f"#{index + 1}" for index in range(len(table.names))]
    point = (
        rf"regexp_extract(#{at + 1}::TEXT, '(?i)POINT[ ZM]*\( *([^ ,]+)[ ,]+([^ )]+)', ['a', 'b'])"
    )
    # What is no point stays as it is, and is then refused as no number.
    cells[at : at + 1] = [f"coalesce(nullif({point}.{part}, ''), #{at + 1}::TEXT)" for part in "ab"]
    names = [*table.names[:at], *axes, *table.names[at + 1 :]]
    return Table(names, _queried(table, f"SELECT {', '.join(cells)} FROM batch", path))


def _queried(table: Table, query: str, path: Path) -> Iterator[pa.RecordBatch]:
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        for batch in table.batches:
            try:
                yield from (
                    database.register("batch", batch).sql(query).to_arrow_table().to_batches()
                )
            except duckdb.DataError as error:
                raise damaged(path, error) from None


def _ngsim_classes(table: Table, at: int) -> Table:
    names = {"1": "motorcycle", "2": "passenger", "3": "truck"}
    return _with_class(table, lambda batch: [names.get(n, n) for n in _cells(batch, at)])


def _with_companions(table: Table, keys: list[str], path: Path) -> Table:
    """Add what the files beside it say: highD's frame rate and classes, or GeoLife's modes."""
    files = tables.companions(path)
    if file := files.get("recordingMeta"):
        rates = [rate for (rate,) in _records(file, "framerate")]
        if not rates or not re.fullmatch(r"[1-9]\d*(\.\d*)?", rates[0]):
            raise InputError(f"{file} has no usable frameRate.")
        table = replace(table, frame_rate=float(rates[0]))
    if (file := files.get("tracksMeta")) and (ids := {"trackid", "id"} & set(keys)):
        classes = {row[0]: row[1] for row in _records(file, max(ids), "class")}
        at = keys.index(max(ids))
        return _with_class(table, lambda batch: [classes.get(n, "") for n in _cells(batch, at)])
    if (file := files.get("labels")) and keys[5:] == ["date", "time"]:
        spans = sorted(_records(file, "starttime", "endtime", "transportationmode"))
        starts, ends, modes = np.strings.replace(np.array([("", "", ""), *spans]), "/", "-").T

        def modes_of(batch: pa.RecordBatch) -> list[str]:
            times = np.array([*map(" ".join, zip(_cells(batch, 5), _cells(batch, 6), strict=True))])
            latest = np.searchsorted(starts, times, "right") - 1
            found = np.where(times <= ends[latest], modes[latest], "")
            return ["walk" if mode == "run" else mode for mode in found.tolist()]

        return _with_class(table, modes_of)
    return table


def _records(path: Path, *keys: str) -> list[tuple[str, ...]]:
    """Return these columns of a small table."""
    text = Text.of(path, tables.head_of(path))
    if not (header := text.header(lambda cells: set(keys) <= {*map(plain, cells)})):
        raise InputError(f"{path} lacks one of the columns {', '.join(keys)}.")
    places = [[*map(plain, header[2])].index(key) for key in keys]
    with tables.damage_named(path):
        batches = list(text.below(*header).batches)
    return [row for b in batches for row in zip(*(_cells(b, at) for at in places), strict=True)]


def _cells(batch: pa.RecordBatch, at: int) -> list[str]:
    return [(cell or "").strip() for cell in batch[at].cast(pa.string()).to_pylist()]


def _with_class(table: Table, classes: Callable[[pa.RecordBatch], list[str]]) -> Table:
    batches = (b.append_column("class", pa.array(classes(b), pa.string())) for b in table.batches)
    return replace(table, names=[*table.names, "class"], batches=batches)
