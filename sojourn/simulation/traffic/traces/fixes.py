"""The DuckDB table `fixes` that every trace is read into, and readers for FCD, GPX and ns-2.

A fix is one position of one vehicle. The table's columns are id, t, x, y and nth, its row number.
"""

import contextlib
import datetime
import itertools
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.parsers import expat

import duckdb
import pyarrow as pa
from sumolib.miscutils import parseTime

from sojourn.errors import InputError
from sojourn.simulation.traffic.classes import CONTAINER, PERSON, Selection

MEMORY = "384MB"  # past this, DuckDB works on disk
BATCH_ROWS = 100_000

Fix = tuple[str, float, float, float]

_NO_VEHICLES = {"person": PERSON, "container": CONTAINER}
_NS2_PLACE = re.compile(r"\$node_\((\d+)\)\s+set\s+([XY])_\s+([^\s\"]+)")
_NS2_MOVE = re.compile(
    r"\$ns_\s+at\s+(\S+)\s+\"\s*\$node_\((\d+)\)\s+setdest\s+(\S+)\s+(\S+)\s+([^\s\"]+)\s*\""
)


@dataclass(frozen=True)
class Nature:
    """What kind of positions a trace holds, which decides how they are cleaned."""

    degrees: bool | None  # None where only the values can tell
    simulated: bool  # then every position is true, and a missing step means absence
    continuous: bool = False  # then vehicles move straight between fixes, however far apart
    assumed_time_unit: str | None = None  # where nothing states one


@contextlib.contextmanager
def scratch_database(parent: Path | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    options: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": MEMORY,
        "threads": 2,
        "autoinstall_known_extensions": False,
    }
    with (
        tempfile.TemporaryDirectory(prefix="sojourn-", dir=parent) as folder,
        duckdb.connect(Path(folder, "fixes.db"), config=options) as database,
    ):
        database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield database


def load(database: duckdb.DuckDBPyConnection, table: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Make the table, and return its number of rows."""
    rows, held, statement = 0, list[pa.RecordBatch](), f"CREATE TABLE {table} AS FROM batch"
    for batch in itertools.chain(batches, [None]):
        held += [] if batch is None else [batch]
        if held and (batch is None or len(held) > 100 or sum(map(len, held)) >= BATCH_ROWS):
            database.register("batch", pa.Table.from_batches(held)).execute(statement)
            rows, held = rows + sum(map(len, held)), []
            statement = f"INSERT INTO {table} FROM batch"
    return rows


def load_fixes(database: duckdb.DuckDBPyConnection, fixes: Iterable[Fix]) -> int:
    def batches(rest: Iterator[Fix]) -> Iterator[pa.RecordBatch]:
        while some := list(itertools.islice(rest, BATCH_ROWS)):
            names, *numbers = zip(*some, strict=True)
            columns = [pa.array(names, pa.string()), *(pa.array(n, pa.float64()) for n in numbers)]
            yield pa.record_batch(columns, ["id", "t", "x", "y"])

    if rows := load(database, "raw", batches(iter(fixes))):
        database.execute("CREATE VIEW fixes AS SELECT *, rowid nth FROM raw")
    return rows


def fcd_xml(path: Path, selection: Selection, duration_s: float = math.inf) -> Iterator[Fix]:
    """Yield the fixes of SUMO's floating car data, or of another output that has x and y."""
    fixes: list[Fix] = []
    time_s, first_s = math.nan, math.inf
    kept: dict[str, bool] = {}  # for each type
    others: set[tuple[str, str]] = set()

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal time_s
        if tag == "vehicle" or tag in _NO_VEHICLES:
            name, label = attributes["id"], _NO_VEHICLES.get(tag) or attributes.get("type", "")
            if label not in kept:
                kept[label] = selection.keeps(label)
            if kept[label]:
                fixes.append((name, time_s, float(attributes["x"]), float(attributes["y"])))
            elif (tag, name) not in others:
                others.add((tag, name))
                selection.leave_out(label)
        elif tag in ("timestep", "data"):
            time_s = float(parseTime(attributes["time" if tag == "timestep" else "timestep"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    try:
        with pa.input_stream(str(path)) as file:
            while not time_s > first_s + duration_s:
                block = file.read(1 << 20)
                parser.Parse(block, not block)
                first_s = min(first_s, fixes[0][1]) if fixes else first_s
                yield from fixes
                fixes.clear()
                if not block:
                    break
    except (expat.ExpatError, OSError) as error:
        raise InputError(f"{path} is cut short or damaged: {error}.") from None
    except (KeyError, ValueError, TypeError) as error:
        line = parser.CurrentLineNumber
        raise InputError(
            f"{path}, line {line}, lacks a usable id, time, x or y: {error}."
        ) from None
    selection.check(path, kept.keys() - _NO_VEHICLES.values(), from_sumo=True)


def gpx(path: Path, name: str) -> Iterator[Fix]:
    """Yield the fixes of a GPX file, in which each track is a vehicle."""
    import gpxpy  # needed only here

    try:
        with pa.input_stream(str(path)) as file:
            tracks = gpxpy.parse(file.read().decode("utf-8-sig", "replace")).tracks
    except (gpxpy.gpx.GPXException, ValueError, OSError) as error:
        raise InputError(f"{path} is cut short or damaged: {error}.") from None
    for index, track in enumerate(tracks):
        for point in track.walk(only_points=True):
            if (time := point.time) is None:
                raise InputError(
                    f"{path} has a point without a time, so it is a route and no drive."
                )
            time = time if time.tzinfo else time.replace(tzinfo=datetime.UTC)
            yield f"{name}#{index}", time.timestamp(), point.longitude, point.latitude


def ns2(path: Path) -> Iterator[Fix]:
    """Yield an ns-2 file's fixes. A node exists from its first move to the end of its last."""
    places: dict[str, dict[str, float]] = defaultdict(dict)
    moves: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(map(str.strip, file), 1):
            try:
                if move := _NS2_MOVE.match(line):
                    moves[move[2]].append(tuple(float(move[group]) for group in (1, 3, 4, 5)))
                elif place := _NS2_PLACE.match(line):
                    places[place[1]][place[2]] = float(place[3])
                elif "$node_" in line and not re.match(r"#|.*\sZ_\s", line):
                    raise ValueError("only first positions and setdest are read")
            except ValueError as error:
                raise InputError(f"{path}, line {number}, cannot be used: {error}.") from None
    times_s = [move[0] for orders in moves.values() for move in orders] or [0.0]
    for node in sorted({*places, *moves}):
        if len(places[node]) < 2:
            raise InputError(f"{path} never sets X_ and Y_ of node {node}.")
        here = complex(places[node]["X"], places[node]["Y"])
        stand = [(time_s, here.real, here.imag, 0.0) for time_s in (min(times_s), max(times_s))]
        orders = sorted(moves[node], key=lambda move: move[0]) or stand
        for (time_s, x, y, speed_mps), next_s in zip(
            orders, [*(o[0] for o in orders[1:]), math.inf], strict=True
        ):
            yield node, time_s, here.real, here.imag
            if speed_mps > 0 and (way := complex(x, y) - here):
                driven_s = min(abs(way) / speed_mps, next_s - time_s)
                here += way / abs(way) * speed_mps * driven_s
                yield node, time_s + driven_s, here.real, here.imag
