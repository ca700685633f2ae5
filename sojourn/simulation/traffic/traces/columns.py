"""Find out from a table's header which column holds what, and in which unit."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.units import METRES, SECONDS, UNITS

# The names of each role's column, the surest first.
_NAMES = {
    "time": "timesteptime timestamp datetime time t timestep ts utc epoch unixtime gpstime "
    "recordedat seconds simtime frametime datatimestep globaltime",
    "date": "date day",
    "frame": "frame frameid frameno framenum framenumber frameindex frameidx frames",
    "lon": "lon lng long longitude",
    "lat": "lat latitude",
    "x": "x posx xpos xcoord positionx xposition easting localx xcenter centerx globalx",
    "y": "y posy ypos ycoord positiony yposition northing localy ycenter centery globaly",
    "class": "class vclass vehicleclass agenttype objecttype vehicletype vtype type "
    "transportmode transportationmode travelmode mode category label",
}
_OTHER_TIME = re.compile(
    r"(tracked|captured|measured|observed|logged|created)at|\w*(timestamp|datetime)"
    r"|(local|utc|epoch|elapsed|fix|sample)time|elapsed|unix|ms|millis|milliseconds|minutes|hours"
)
_ID_NAMES = {"vehicle", "veh", "car", "taxi", "track", "trip", "plate", "name", "node", "bus"}
_OTHER_ID = re.compile("lane|edge|frame|road|link|type|class|route|valid|grid|leader")
_TIME_UNITS, _LENGTH_UNITS = {*SECONDS, "frames"}, {*METRES, "deg", "rad", "px"}

# Of SUMO's attributes, those that it leaves blank for a person or a container.
_VEHICLES_ONLY = ("lane", "signals", "acceleration", "distance", "odometer", "poslat", "eclass")
_SUMO_PREFIX = re.compile(r"^(vehicle|person|container)_")


@dataclass(frozen=True)
class Layout:
    """What the header of a well-known data set leaves unsaid."""

    marks: str  # the columns that it is known by
    roles: dict[str, str]
    units: dict[str, str] = field(default_factory=dict)
    frame_rate: float | None = None
    own_clock: bool = False  # then each recording starts its clock and its ids anew


_NGSIM = (
    {"id": "vehicleid", "serial": "totalframes", "recording": "location"},
    {"globaltime": "ms"} | dict.fromkeys(("localx", "localy", "globalx", "globaly"), "ft"),
    10,
)
LAYOUTS = (
    Layout("vehicleid globaltime localx localy", *_NGSIM),
    Layout("vehicleid frameid vvel", *_NGSIM),
    Layout("frame id x y width height xvelocity", {"id": "id"}, {}, 25, True),  # highD
    Layout("frame trackid tracklifetime xcenter", {"id": "trackid"}, {}, 25, True),  # inD, rounD
    Layout(  # INTERACTION
        "trackid frameid timestamp agenttype",
        {"id": "trackid", "recording": "caseid"},
        {},
        10,
        True,
    ),
    Layout(
        "trackid type traveledd avgspeed", {"id": "trackid"}, {"time": "s"}, None, True
    ),  # pNEUMA
    Layout(  # VED, whose timestamps count from the start of each trip
        "daynum vehid trip timestamp",
        {"id": "vehid", "trip": "trip", "offset": "daynum"},
        {"daynum": "d", "timestamp": "ms"},
    ),
    Layout("taxiid timestamp sincestart", {"id": "taxiid", "offset": "sincestart"}),  # Porto
)
_UNKNOWN = Layout("", {})


@lru_cache(maxsize=4096)
def parsed(name: str) -> tuple[str, str | None]:
    """Return a column's name without case, separators, SUMO's prefix and unit, and that unit."""
    stem, *bracket = re.split(r"[(\[]", name.strip(), maxsplit=1)
    words = re.findall(r"[^\W_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower())
    key = _joined(words)
    if bracket:
        inside = re.findall(r"[^\W_]+|°", bracket[0].lower())
        found = [UNITS[word] for word in inside if word in UNITS]
        return key, found[0] if len(found) == 1 and ":" not in bracket[0] else None
    *others, last = words or [""]
    shorter, unit = _joined(others[:-1] if others[-1:] == ["in"] else others), UNITS.get(last)
    # Only what suits the column is its unit: `time_min` has one, and `x_min` has none.
    is_time = shorter in (*_NAMES["time"].split(), "date") or _OTHER_TIME.fullmatch(shorter)
    is_place = any(shorter in _NAMES[role].split() for role in ("x", "y", "lon", "lat"))
    if (is_time and (unit in _TIME_UNITS or last == "utc")) or (is_place and unit in _LENGTH_UNITS):
        return shorter, unit
    return key, None if others else unit


def _joined(words: list[str]) -> str:
    return re.sub(r"^(vehicle|person|container|gps)(?=[xy]$|lat|lon)", "", "".join(words))


def plain(name: str) -> str:
    return parsed(name)[0]


def may_be_id(name: str) -> bool:
    key = plain(name)
    return key in _ID_NAMES or (key.endswith("id") and not _OTHER_ID.search(key))


def has_position(names: list[str]) -> bool:
    keys = set(map(plain, names))
    pairs = (("x", "y"), ("lon", "lat"))
    return any(all(keys & set(_NAMES[role].split()) for role in pair) for pair in pairs)


def given_roles(text: str) -> dict[str, int]:
    """Return the place of each column that `traffic.columns` names."""
    names = [name.strip().lower() for name in text.split(",")]
    roles = {name: index for index, name in enumerate(names) if name != "-"}
    is_known = {"id", "lane", "edge", *_NAMES} >= roles.keys()
    if not (is_known and has_position(names)) or len(roles) + names.count("-") < len(names):
        raise InputError(
            f"traffic.columns is {text!r}. It takes id, time, date, frame, class, and lon and lat "
            "or x and y, each once and in the file's order; - skips a column."
        )
    return roles | ({"x": roles["lon"], "y": roles["lat"]} if {"lon", "lat"} <= {*roles} else {})


@dataclass(frozen=True)
class Columns:
    """Which column of a table, by index, holds what."""

    roles: dict[str, int]  # of `x`, `y` and whichever others there are
    ids: dict[str, int]  # that might name the vehicle
    units: dict[str, str]  # of the roles whose column says so
    simulated: bool  # by SUMO
    layout: Layout

    @property
    def degrees(self) -> bool | None:
        """Whether the positions are in degrees, or None where the names do not say."""
        return self.units["x"] == "deg" if "x" in self.units else None

    @classmethod
    def of(cls, names: list[str], given: str, path: Path) -> Self:
        """Recognise the columns by their names, unless they are given. The units still count."""
        if "vehicle_x" in names:  # SUMO's xml2csv gives persons columns of their own
            names = [re.sub("^(person|container)_.*", "", name) for name in names]
        keys, units = map(list, zip(*map(parsed, names), strict=True))
        layout = next((one for one in LAYOUTS if set(one.marks.split()) <= set(keys)), _UNKNOWN)
        roles = {role: keys.index(key) for role, key in layout.roles.items() if key in keys}
        if given:
            roles |= _named(names, ["class"], path) | given_roles(given)
        else:
            roles |= _named(names, list(_NAMES), path)
        if degrees := {"lon", "lat"} <= roles.keys():
            roles["x"], roles["y"] = roles["lon"], roles["lat"]
        if not {"x", "y"} <= roles.keys() or max(roles.values()) >= len(names):
            raise InputError(f"{path} has the columns {names}. Name them with traffic.columns.")
        if "time" not in roles and "date" in roles:
            roles["time"] = roles.pop("date")
        others = [index for index, key in enumerate(keys) if _OTHER_TIME.fullmatch(key)]
        if "time" not in roles and len(others) == 1 and not given:
            roles["time"] = others[0]

        found = {role: units[at] or layout.units.get(keys[at]) for role, at in roles.items()}
        found |= {"x": "deg", "y": "deg"} if given and degrees else {}
        stated = _stated(found, degrees, path)
        ids = {name.strip(): index for index, name in enumerate(names) if may_be_id(name)}
        if given or "id" in roles:
            ids = {"id": roles.pop("id")} if "id" in roles else {}
        attributes = [plain(_SUMO_PREFIX.sub("", name)) for name in names]
        is_tagged = names[0] in ("timestep_time", "data_timestep") or "timesteptime" in keys
        if is_tagged or names[:2] == ["time", "id"]:
            marks = (*_VEHICLES_ONLY, "tag", "type")
            roles |= {f"sumo_{key}": attributes.index(key) for key in marks if key in attributes}
        is_plain = names[:2] == ["time", "id"] and {"angle", "pos"} <= set(keys)
        return cls(roles, ids, stated, (is_tagged or is_plain) and not given, layout)


def _named(names: list[str], roles: list[str], path: Path) -> dict[str, int]:
    found, keys = {}, [plain(name) for name in names]
    for role in roles:
        if key := next((key for key in _NAMES[role].split() if key in keys), None):
            places = [index for index, other in enumerate(keys) if other == key]
            units = {parsed(names[index])[1] for index in places}
            if len(units) < len(places) and role not in ("class", "frame"):
                raise InputError(f"{path} has two columns called {names[places[0]]!r}.")
            found[role] = min(places, key=lambda at: parsed(names[at])[1] not in (None, "s", "m"))
    return found


def _stated(units: dict[str, str | None], degrees: bool, path: Path) -> dict[str, str]:
    """Return the units of the times and positions, of those that the header has."""
    stated = {role: units[role] for role in ("time", "offset") if units.get(role) in _TIME_UNITS}
    x, y = (units[axis] if units[axis] in _LENGTH_UNITS else None for axis in "xy")
    usual = "deg" if degrees else None
    stated |= {"x": x or y or usual, "y": y or x or usual}
    if (stated.get("x") == "deg") != (stated.get("y") == "deg"):
        raise InputError(f"{path} has one coordinate in degrees, and the other not.")
    return {role: unit for role, unit in stated.items() if unit}


def vehicle_marks(columns: Columns) -> list[str]:
    """Return the roles whose cells SUMO fills for vehicles alone, the surest first."""
    return [f"sumo_{key}" for key in _VEHICLES_ONLY if f"sumo_{key}" in columns.roles]
