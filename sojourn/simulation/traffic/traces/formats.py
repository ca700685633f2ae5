"""Fixes from SUMO's FCD as XML, from GPX, and from ns-2 mobility files."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.parsers import expat

import pyarrow as pa
from sumolib.miscutils import parseTime

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.fixes import Fix

_NS2_PLACE = re.compile(r"\$node_\((\d+)\)\s+set\s+([XY])_\s+([^\s\"]+)")
_NS2_MOVE = re.compile(
    r"\$ns_\s+at\s+(\S+)\s+\"\s*\$node_\((\d+)\)\s+setdest\s+(\S+)\s+(\S+)\s+([^\s\"]+)\s*\""
)


def fcd_xml(path: Path, duration_s: float = math.inf) -> Iterator[Fix]:
    fixes: list[Fix] = []
    time_s, first_s = math.nan, math.inf

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal time_s
        if tag == "vehicle":
            fixes.append((attributes["id"], time_s, float(attributes["x"]), float(attributes["y"])))
        elif tag == "timestep":
            time_s = float(parseTime(attributes["time"]))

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
                    return
    except (expat.ExpatError, OSError) as error:
        raise InputError(f"{path} is cut short or damaged: {error}.") from None
    except (KeyError, ValueError, TypeError) as error:
        line = parser.CurrentLineNumber
        raise InputError(
            f"{path}, line {line}, lacks a usable id, time, x or y: {error}."
        ) from None


def gpx(path: Path, name: str) -> Iterator[Fix]:
    """Each track is a vehicle."""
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
    """A node is on the road from its first order to move until its last move ends."""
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
