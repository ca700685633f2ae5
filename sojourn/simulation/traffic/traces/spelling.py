"""Numbers and times as people spell them. Each function reads a column of text in DuckDB."""

import itertools
from pathlib import Path

from duckdb import DuckDBPyConnection

from sojourn.errors import InputError

_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DATES = {
    "day first": (
        "%d/%m/%y",
        "%d/%m/%Y",
        "%d.%m.%y",
        "%d.%m.%Y",
        "%d-%m-%Y",
        "%d %b %Y",
        "%d-%b-%Y",
        "%d-%b-%y",
        "%d %B %Y",
    ),
    "month first": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%b %d, %Y", "%B %d, %Y"),
}


def _as_number(column: str) -> str:
    return f"try_cast(replace(replace({column}, ',', '.'), '−', '-') AS DOUBLE)"


def number(database: DuckDBPyConnection, column: str, source: Path) -> str:
    """SQL for the column as numbers. A column keeps to one decimal mark."""
    expression = _as_number(column)
    _refuse(database, column, f"NOT coalesce(isfinite({expression}), false)", source, "a number")
    if _first(database, column, f"contains({column}, '.')"):
        _refuse(database, column, f"contains({column}, ',')", source, "a number like the others")
    return expression


def seconds(database: DuckDBPyConnection, source: Path) -> str:
    """SQL for the column `time` as seconds."""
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
    if (
        database.sql(f"SELECT count(DISTINCT round({whole[0]} - {whole[-1]})) FROM raw").fetchall()[
            0
        ][0]
        > 1
    ):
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
