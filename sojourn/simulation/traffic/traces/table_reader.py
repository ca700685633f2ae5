"""Read GPS fixes from tables, with numbers and times in the ways that people write them."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyarrow import compute

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.fixes import Nature, load
from sojourn.simulation.traffic.traces.tables import Columns, Table, open_table

_MISSING = pa.array(["", "nan", "na", "n/a", "null", "none", "#n/a", "-"])

_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DATES = {
    "day first": (
        *("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y"),
        *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y"),
    ),
    "month first": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%b %d, %Y", "%B %d, %Y"),
}


def read_tables(
    database: DuckDBPyConnection, source: Path, files: list[Path], given: str
) -> Nature:
    columns = load_text(database, source, files, given)
    if "time" not in columns.roles:
        raise InputError(
            f"{source} has no time column. Name it: --set traffic.columns=id,time,lon,lat"
        )
    if columns.simulated and {"lane", "edge"} <= columns.roles.keys():
        # SUMO lists pedestrians among the vehicles, but on an edge and in no lane.
        database.execute("DELETE FROM raw WHERE lane IS NULL AND (FROM raw SELECT count(lane) > 0)")
    database.execute("DELETE FROM raw WHERE x IS NULL OR y IS NULL")  # the receiver had no fix
    if not database.sql("FROM raw LIMIT 1").fetchall():
        raise InputError(f"{source} holds no positions.")
    if database.sql("FROM raw WHERE time IS NULL LIMIT 1").fetchall():
        raise InputError(f"{source} has a position without a time.")
    vehicle, time = _vehicle(database, source, columns), seconds(database, source)
    x, y = (number(database, axis, source) for axis in "xy")
    database.execute(
        f"CREATE VIEW fixes AS SELECT {vehicle} id, {time} t, {x} x, {y} y, rowid nth FROM raw"
    )
    return Nature(columns.degrees, columns.simulated)


def load_text(
    database: DuckDBPyConnection, source: Path, files: list[Path], given: str = ""
) -> Columns:
    """Make the table `raw`: the rows that have a position, as text, with a column for each role."""
    first = open_table(files[0], given).columns

    def batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            table = open_table(file, given)
            if (table.columns.roles.keys(), len(table.columns.ids)) != (
                first.roles.keys(),
                len(first.ids),
            ):
                raise InputError(f"{file} has other columns than {files[0]}.")
            yield from _by_role(table, file.relative_to(source).as_posix())

    if not load(database, "raw", batches()):
        raise InputError(f"{source} holds no positions.")
    for index in range(len(first.ids)):  # a spreadsheet's row of sums
        database.execute(f"DELETE FROM raw WHERE lower(id{index}) IN ('total', 'totals', 'sum')")
    return first


def _by_role(table: Table, name: str) -> Iterator[pa.RecordBatch]:
    places = table.columns.roles | {f"id{n}": at for n, at in enumerate(table.columns.ids.values())}
    for batch in table.batches:
        text = {
            role: compute.utf8_trim_whitespace(batch[at].cast(pa.string()))
            for role, at in sorted(places.items())
        }
        text = {
            role: compute.if_else(
                compute.is_in(
                    compute.utf8_lower(cells), _MISSING[: 1 if role.startswith("id") else None]
                ),
                None,
                cells,
            )
            for role, cells in text.items()
        }
        if "date" in text:  # unless the time has a date of its own
            joined = compute.binary_join_element_wise(text.pop("date"), text["time"], " ")
            is_clock = compute.match_substring_regex(text["time"], r"^\d\d?:")
            text["time"] = compute.if_else(is_clock, joined, text["time"])
        rows = pa.record_batch(text | {"file": pa.repeat(name, len(batch))})
        yield rows.filter(compute.or_(rows["x"].is_valid(), rows["y"].is_valid()))


def _vehicle(database: DuckDBPyConnection, source: Path, columns: Columns) -> str:
    """Return SQL for the vehicle's name: the one column that can be it, or the file's name."""

    def distinct(expression: str) -> int:
        return int(database.sql(f"SELECT count(DISTINCT {expression}) FROM raw").fetchall()[0][0])

    names = {f"id{n}": name for n, name in enumerate(columns.ids)}
    if not columns.simulated:
        # A column that never repeats numbers the rows.
        rows, moments = distinct("rowid"), distinct("time")
        names = {c: n for c, n in names.items() if moments == 1 or distinct(f"(file, {c})") < rows}
    if not names:
        if distinct("(file, time, x, y)") > 1.5 * distinct("(file, time)"):
            raise InputError(
                f"{source} has several vehicles at a time, and no column that names them. "
                "Name the columns: --set traffic.columns=id,time,lon,lat"
            )
        return "file"
    column, *others = names
    for other in others:
        if not distinct(column) == distinct(other) == distinct(f"({column}, {other})"):
            raise InputError(
                f"In {source}, both {names[column]!r} and {names[other]!r} could name the vehicle. "
                "Choose with traffic.columns, as in id,-,time,lon,lat"
            )
    if database.sql(f"FROM raw WHERE {column} IS NULL LIMIT 1").fetchall():
        raise InputError(f"{source} has a position without a {names[column]!r}.")
    return column


def _as_number(column: str) -> str:
    return f"try_cast(replace(replace({column}, ',', '.'), '−', '-') AS DOUBLE)"


def number(database: DuckDBPyConnection, column: str, source: Path) -> str:
    """Return SQL that reads a column as numbers. It must keep to one decimal mark."""
    expression = _as_number(column)
    _refuse(database, column, f"NOT coalesce(isfinite({expression}), false)", source, "a number")
    if _first(database, column, f"contains({column}, '.')"):
        _refuse(database, column, f"contains({column}, ',')", source, "a number like the others")
    return expression


def seconds(database: DuckDBPyConnection, source: Path) -> str:
    """Return SQL that reads the column `time` as seconds."""
    if not _first(database, "time", "NOT regexp_full_match(time, '(19|20)[0-9]{12}')"):
        return "epoch(try_strptime(time, '%Y%m%d%H%M%S'))"
    if not _first(database, "time", f"{_as_number('time')} IS NULL"):
        value = number(database, "time", source)
        largest = database.sql(f"SELECT max({value}) FROM raw").fetchall()[0][0]
        # Since 1970 in seconds, today has ten digits; each finer unit adds three.
        return f"{value} / {1000 ** sum(largest > limit for limit in (1e11, 1e14, 1e17))}"

    text = "regexp_replace(time, '(:[0-9]{2}),([0-9])', '\\1.\\2')"
    iso = f"epoch(try_cast({text} AS TIMESTAMPTZ))"
    year_first = f"CASE WHEN regexp_matches(time, '^[0-9]{{4}}') THEN {iso} END"
    if not _first(database, "time", f"({year_first}) IS NULL"):
        return year_first
    clock = f"epoch(try_strptime({text}, {list(_CLOCKS)}))"
    if not _first(database, "time", f"{clock} IS NULL"):
        _refuse_midnight(database, clock, source)
        return clock

    readings = {}
    for order, dates in _DATES.items():
        formats = [" ".join(parts) for parts in itertools.product(dates, _CLOCKS)]
        readings[order] = f"coalesce({year_first}, epoch(try_strptime({text}, {formats})))"
    whole = [sql for sql in readings.values() if not _first(database, "time", f"{sql} IS NULL")]
    if not whole:
        unreadable = f"coalesce({', '.join([_as_number('time'), *readings.values()])}) IS NULL"
        _refuse(database, "time", unreadable, source, "a time")
        raise InputError(f"{source} mixes several ways of writing a time. Keep to one.")
    # Only differences matter, so two readings that agree on those are as good as one.
    offsets = f"SELECT count(DISTINCT round({whole[0]} - {whole[-1]})) FROM raw"
    if database.sql(offsets).fetchall()[0][0] > 1:
        raise InputError(
            f"In {source}, dates such as {_first(database, 'time', 'true')!r} may put the day or "
            "the month first. Write them as 2024-02-01."
        )
    return whole[0]


def _refuse_midnight(database: DuckDBPyConnection, clock: str, source: Path) -> None:
    if database.sql(f"SELECT max({clock}) - min({clock}) FROM raw").fetchall()[0][0] > 23 * 3600:
        raise InputError(f"The times in {source} may pass midnight, but have no date. Add one.")


def _first(database: DuckDBPyConnection, column: str, condition: str) -> str | None:
    found = database.sql(f"SELECT {column} FROM raw WHERE {condition} LIMIT 1").fetchall()
    return str(found[0][0]) if found else None


def _refuse(
    database: DuckDBPyConnection, column: str, condition: str, source: Path, what: str
) -> None:
    if (value := _first(database, column, condition)) is not None:
        raise InputError(
            f"{source} has {value[:60]!r} in its {column} column, which is not {what}."
        )
