"""Which column of a table holds what."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sojourn.errors import InputError

_NAMES = {
    "time": "timesteptime timestamp datetime time t timestep ts utc epoch unixtime gpstime "
    "recordedat seconds simtime frametime",
    "date": "date day",
    "lon": "lon lng long longitude",
    "lat": "lat latitude",
    "x": "x posx xpos xcoord positionx xposition easting localx",
    "y": "y posy ypos ycoord positiony yposition northing localy",
    "lane": "lane",
    "edge": "edge",
}
_ID_NAMES = {"vehicle", "veh", "car", "taxi", "track", "trip", "plate", "name", "node", "bus"}
_OTHER_ID = re.compile("lane|edge|frame|road|link|type|class|route|valid|grid")


def plain(name: str) -> str:
    """Without case, separators, a unit, or the prefix that SUMO gives its columns."""
    name = re.sub(r"[(\[].*|[_ ](s|sec|ms|m|deg|utc)$", "", name.strip().lower())
    return re.sub(r"^(vehicle|person|gps)_(?=[xy]$|lane$|edge$|lat|lon)|[\W_]", "", name)


@dataclass(frozen=True)
class Columns:
    """Positions in a row."""

    roles: dict[str, int]  # of `x`, `y` and whichever of `time`, `date`, `lane`, `edge` there are
    ids: dict[str, int]  # that might name the vehicle
    degrees: bool | None  # None where the names do not say
    simulated: bool  # by SUMO

    @classmethod
    def named(cls, names: list[str], path: Path) -> Self | None:
        """None unless the names include a position."""
        keys = [plain(name) for name in names]
        roles = {}
        for role, known in _NAMES.items():
            if key := next((key for key in known.split() if key in keys), None):
                roles[role] = keys.index(key)
                if keys.count(key) > 1:
                    raise InputError(f"{path} has two columns called {names[roles[role]]!r}.")
        if degrees := {"lon", "lat"} <= roles.keys():
            roles["x"], roles["y"] = roles["lon"], roles["lat"]
        if not {"x", "y"} <= roles.keys():
            return None
        if "time" not in roles and "date" in roles:
            roles["time"] = roles.pop("date")
        ids = {
            name.strip(): index
            for index, (name, key) in enumerate(zip(names, keys, strict=True))
            if key in _ID_NAMES or (key.endswith("id") and not _OTHER_ID.search(key))
        }
        return cls(roles, ids, degrees or None, "timesteptime" in keys)

    @classmethod
    def given(cls, text: str, path: Path) -> Self:
        names = [name.strip().lower() for name in text.split(",")]
        columns = cls.named(["" if name == "-" else name for name in names], path)
        if columns is None or not {"-", "id", *_NAMES} >= set(names):
            raise InputError(
                f"traffic.columns is {text!r}. It takes id, time, date, and lon and lat or x and "
                "y, in the file's order; - skips a column."
            )
        return columns
