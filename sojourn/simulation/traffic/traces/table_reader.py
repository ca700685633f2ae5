"""Read GPS fixes from tables, with numbers and times in the ways that people write them."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyarrow import compute

from sojourn.config.keys import TrafficSettings
from sojourn.errors import InputError
from sojourn.simulation.traffic.classes import CONTAINER, PERSON, Selection
from sojourn.simulation.traffic.traces.columns import Columns, vehicle_marks
from sojourn.simulation.traffic.traces.fixes import Nature, load
from sojourn.simulation.traffic.traces.layouts import open_table
from sojourn.simulation.traffic.traces.tables import Table, damage_named
from sojourn.simulation.traffic.traces.units import METRES, SECONDS

_MISSING = pa.array(["", "nan", "na", "n/a", "null", "none", "#n/a", "-"])

_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DATES = {
    "day first": (
        *("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y"),
        *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y"),
    ),
    "month first": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%b %d, %Y", "%B %d, %Y"),
}


@dataclass(frozen=True)
class Form:
    """How the rows of the table `raw` are to be read."""

    columns: Columns
    decimal_mark: str
    frame_rate: float | None


def read_tables(
    database: DuckDBPyConnection,
    files: list[Path],
    settings: TrafficSettings,
    selection: Selection,
    counts: Counter[str],
) -> Nature:
    """Make the view `fixes` of the selected vehicles, in seconds, and in metres or degrees."""
    source = Path(settings.source)
    form = load_text(database, source, files, settings.columns)
    columns = form.columns
    blank = database.execute("DELETE FROM raw WHERE x IS NULL OR y IS NULL").fetchall()[0][0]
    if not columns.simulated:  # the receiver had no fix. For SUMO, the road was empty
        counts["rows_without_position"] = blank
    if not _exists(database, "true"):
        raise InputError(f"{source} holds no positions.")
    time, assumed_unit = _time(database, source, form, settings)
    vehicle = _vehicle(database, source, columns)
    x, y = coordinates(database, source, form, settings.length_unit)
    for axis in "" if columns.degrees else "xy":
        refuse_thousands(database, axis, source, form)
    if "serial" in columns.roles:  # NGSIM gives an id to another vehicle in each quarter of an hour
        vehicle = f"concat({vehicle}, '/', serial)"
    recording = "coalesce(recording, '')" if "recording" in columns.roles else "''"
    database.execute(
        f"CREATE TABLE listed AS SELECT {vehicle} id, {time} t, {x} x, {y} y, rowid nth, file, "
        f"{_class(database, columns, vehicle)} AS label, {recording} recording FROM raw"
    )
    database.execute("CREATE VIEW fixes AS FROM listed")
    if columns.layout.own_clock or "recording" in columns.roles:
        counts["recordings"] = _one_after_another(database, columns.layout.own_clock)
    _select(database, source, selection, columns.simulated)
    degrees = False if settings.length_unit else columns.degrees
    return Nature(degrees, columns.simulated, assumed_time_unit=assumed_unit)


def load_text(
    database: DuckDBPyConnection, source: Path, files: list[Path], given: str = ""
) -> Form:
    """Make the table `raw`: the rows that are not empty, as text, with a column for each role."""
    forms: list[Form] = []

    def batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            table = open_table(file, given)
            columns = Columns.of(table.names, given, file)
            form = Form(columns, table.decimal_mark, table.frame_rate or columns.layout.frame_rate)
            forms[1:] = [form]
            if _shape(form) != _shape(forms[0]):
                raise InputError(f"{file} has other columns or units than {files[0]}.")
            with damage_named(file):
                yield from _by_role(table, columns, file.relative_to(source).as_posix())

    if not load(database, "raw", batches()):
        raise InputError(f"{source} holds no positions.")
    for index in range(len(forms[0].columns.ids)):  # a spreadsheet's row of sums
        database.execute(f"DELETE FROM raw WHERE lower(id{index}) IN ('total', 'totals', 'sum')")
    return forms[0]


def _shape(form: Form) -> object:
    columns = form.columns
    units = {role: unit for role, unit in columns.units.items() if unit not in ("s", "m")}
    return columns.roles.keys() - {"class"}, len(columns.ids), units, form.frame_rate


def _by_role(table: Table, columns: Columns, name: str) -> Iterator[pa.RecordBatch]:
    places = columns.roles | {f"id{n}": at for n, at in enumerate(columns.ids.values())}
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
        labels = text.pop("class", pa.nulls(len(batch), pa.string()))
        rows = pa.record_batch(text | {"class": labels, "file": pa.repeat(name, len(batch))})
        used = [rows[role].is_valid() for role in ("x", "y", "time", "frame") if role in text]
        yield rows.filter(functools.reduce(compute.or_, used))


def _class(database: DuckDBPyConnection, columns: Columns, vehicle: str) -> str:
    """Return SQL for a row's label. SUMO lists persons among the vehicles, but with blanks."""
    label = "coalesce(sumo_type, '')" if "sumo_type" in columns.roles else "''"
    label = f"coalesce(class, {label})"
    if _exists(database, "class = 'train'") and _exists(database, "class = 'test'"):
        return "''"  # a data set's split, and no railway
    cases = [f"WHEN {label} = '{CONTAINER}' THEN '{CONTAINER}'"]
    if "sumo_tag" in columns.roles:
        cases.append(f"WHEN sumo_tag = 'person' THEN '{PERSON}'")
        cases.append(f"WHEN sumo_tag = 'container' THEN '{CONTAINER}'")
    for mark in vehicle_marks(columns):
        if _exists(database, f"{mark} IS NOT NULL"):
            case = f"WHEN {mark} IS NULL THEN '{PERSON}'"
            if not columns.simulated:  # a table that only looks like SUMO's may have other blanks
                case = f"WHEN count({mark}) OVER (PARTITION BY {vehicle}) = 0 THEN 'pedestrian'"
            cases.append(case)
            break
    return f"CASE {' '.join(cases)} ELSE {label} END"


def _select(
    database: DuckDBPyConnection, source: Path, selection: Selection, from_sumo: bool
) -> None:
    vehicles = dict(
        database.sql("SELECT label, count(DISTINCT id) FROM fixes GROUP BY 1").fetchall()
    )
    selection.check(source, vehicles.keys() - {PERSON, CONTAINER}, from_sumo)
    others = [label for label in vehicles if not selection.keeps(label)]
    for label in others:
        selection.leave_out(label, vehicles[label])
    if others:
        database.execute("DELETE FROM listed WHERE label IN (SELECT unnest(?))", [others])


def _one_after_another(database: DuckDBPyConnection, files_may_be_recordings: bool) -> int:
    """Let each recording start when the last has ended, with vehicles of its own. Count them."""
    # Files are parts of one recording, unless two of the same time use the same id.
    clashes = """
        FROM (SELECT file, min(t) AS start, max(t) AS stop FROM fixes GROUP BY file)
        JOIN (SELECT DISTINCT file, id FROM fixes) USING (file)
        QUALIFY start < lag(stop) OVER (PARTITION BY id ORDER BY start) LIMIT 1"""
    name = "recording"
    if files_may_be_recordings and database.sql(clashes).fetchall():
        # INTERACTION keeps the two halves of a recording apart.
        name = "concat(replace(file, 'pedestrian_tracks', 'vehicle_tracks'), '/', recording)"
    database.execute(f"""
        CREATE TABLE shifts AS SELECT name, sum(length) OVER (ORDER BY first) - length - start shift
        FROM (SELECT {name} AS name, min(nth) AS first, min(t) AS start,
            floor(max(t) - min(t)) + 1 AS length FROM listed GROUP BY 1)""")
    if (count := len(database.table("shifts"))) > 1:
        database.execute(f"""
            CREATE OR REPLACE VIEW fixes AS SELECT concat(name, '/', id) id, t + shift t, x, y,
            nth, label FROM listed JOIN shifts ON name = {name}""")
    return count


def _vehicle(database: DuckDBPyConnection, source: Path, columns: Columns) -> str:
    """Return SQL for the vehicle's name: the one column that can be it, or the file's name."""

    def distinct(expression: str) -> int:
        return int(database.sql(f"SELECT count(DISTINCT {expression}) FROM raw").fetchall()[0][0])

    names = {f"id{n}": name for n, name in enumerate(columns.ids)}
    if not columns.simulated and "id" not in columns.layout.roles:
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


def refuse_thousands(
    database: DuckDBPyConnection, column: str, source: Path, form: Form, even_alone: bool = False
) -> None:
    """Refuse `1.250` beside `950`, where the mark is not the one that goes with the separator."""
    mark = "," if form.decimal_mark == "." else "."
    grouped = f"regexp_full_match({column}, '[-+]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}')"
    small = f"regexp_full_match({column}, '[-+]?[0-9]{{1,3}}')"
    if _exists(database, f"NOT ({grouped} OR {small})"):
        return
    if (value := _first(database, column, grouped)) and (even_alone or _exists(database, small)):
        whole, fraction = value.replace(mark, ""), float(value.replace(",", "."))
        raise InputError(
            f"{source} has {value!r} in its {column} column, which may be {whole} or {fraction:g}. "
            f"Write it without a thousands separator, or with {form.decimal_mark!r} as its "
            "decimal mark."
        )


def _scaled(expression: str, factor: Fraction) -> str:
    return f"{expression} * {factor.numerator} / {factor.denominator}"


def coordinates(
    database: DuckDBPyConnection, source: Path, form: Form, given_unit: str | None = None
) -> list[str]:
    """Return SQL for x and for y, in metres unless they are degrees."""
    if given_unit and form.columns.degrees:
        raise InputError(f"traffic.length-unit does not apply to {source}, which is in degrees.")
    found = []
    for axis in "xy":
        unit = given_unit or form.columns.units.get(axis, "m")
        if unit not in (*METRES, "deg"):
            raise InputError(
                f"{source} has positions in {unit}. Convert them to metres or degrees."
            )
        found.append(_scaled(number(database, axis, source), METRES.get(unit, Fraction(1))))
    return found


def _time(
    database: DuckDBPyConnection, source: Path, form: Form, settings: TrafficSettings
) -> tuple[str, str | None]:
    """Return SQL for the time in seconds, and its unit if that is only assumed."""
    roles, units = form.columns.roles, form.columns.units
    if settings.time_unit and settings.frame_rate:
        raise InputError("Give traffic.time-unit or traffic.frame-rate, but not both.")
    unit = "frames" if settings.frame_rate else settings.time_unit or units.get("time")
    if "frame" in roles and (settings.frame_rate or "time" not in roles):
        database.execute(
            "ALTER TABLE raw DROP IF EXISTS time; ALTER TABLE raw RENAME frame TO time"
        )
        unit = settings.time_unit or "frames"
    elif "time" not in roles:
        raise InputError(
            f"{source} has no time column. Name it: --set traffic.columns=id,time,lon,lat"
        )
    if _exists(database, "time IS NULL"):
        raise InputError(f"{source} has a position without a time.")

    assumed = None
    if not unit and not _exists(database, "NOT regexp_full_match(time, '(19|20)[0-9]{12}')"):
        time = "epoch(try_strptime(time, '%Y%m%d%H%M%S'))"
    elif _exists(database, f"{_as_number('time')} IS NULL"):
        time = _calendar_seconds(database, source, form.columns.simulated)
        if settings.time_unit or settings.frame_rate:
            key = "time-unit" if settings.time_unit else "frame-rate"
            raise InputError(
                f"traffic.{key} does not apply to {source}, whose times are no numbers."
            )
    else:
        time = number(database, "time", source)
        refuse_thousands(database, "time", source, form)
        if not unit:
            largest = database.sql(f"SELECT max({time}) FROM raw").fetchall()[0][0]
            # Since 1970 in seconds, today has ten digits; each finer unit adds three.
            unit = assumed = ("s", "ms", "us", "ns")[sum(largest > n for n in (1e11, 1e14, 1e17))]
        if unit != "frames":
            time = _scaled(time, SECONDS[unit])
        elif rate := settings.frame_rate or form.frame_rate:
            time = f"{time} / {rate}"
        else:
            raise InputError(
                f"{source} counts frames, and not time. Say how many are in a second, as in "
                "--set traffic.frame-rate=25"
            )
    if "offset" in roles:
        offset = _scaled(number(database, '"offset"', source), SECONDS[units["offset"]])
        time += (
            f" + min({offset}) OVER (PARTITION BY id0, trip)" if "trip" in roles else f" + {offset}"
        )
    return time, assumed


def _calendar_seconds(database: DuckDBPyConnection, source: Path, simulated: bool) -> str:
    """Return SQL that reads the column `time`, of dates or of times of day, as seconds."""
    if simulated:  # SUMO's `--human-readable-time` may put days before the hours
        parts = (
            f"{length} * coalesce(try_cast(string_split(time, ':')[-{place}] AS DOUBLE), {absent})"
            for place, length, absent in ((1, 1, "NULL"), (2, 60, 0), (3, 3600, 0), (4, 86400, 0))
        )
        return " + ".join(parts)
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


def _exists(database: DuckDBPyConnection, condition: str) -> bool:
    return bool(database.sql(f"SELECT 1 FROM raw WHERE {condition} LIMIT 1").fetchall())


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
