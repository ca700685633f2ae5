"""Read GeoJSON as a table: points with a time, or lines with a time for each of their points."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.columns import may_be_id, plain
from sojourn.simulation.traffic.traces.tables import Table, Text, batch_of, damage_named, damaged

_TIMES = ("coordtimes", "times", "timestamps", "datetimes", "time", "timestamp")
_PLACES = {"lon", "lng", "long", "longitude", "lat", "latitude", "x", "y"}
_VEHICLE = re.compile("veh|car|taxi|bus|device")
_START = re.compile(rb'[\s\x1e\xbb\xbf\xef\xfe\xff]*(\[\s*)?\{\s*"')
_BETWEEN = re.compile(r"[\s\x1e]*")


def is_json(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".geojson" or bool(_START.match(head.replace(b"\0", b"")))


def open_table(text: Text) -> Table:
    try:
        with damage_named(text.path):
            documents = list(_documents("".join(text.lines())))
        features = [one for document in documents for one in document.get("features", [document])]
        rows = [row for number, one in enumerate(features) for row in _rows(one, number)]
        crs = (documents[0].get("crs") or {}).get("properties", {}).get("name")
    except json.JSONDecodeError as error:
        raise damaged(text.path, error) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{text.path} is no GeoJSON of positions with times: {error}.") from None
    if not rows:
        raise InputError(f"{text.path} holds no GeoJSON points or lines.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = {name: [row.get(name) for row in rows] for name in names}
    if crs:
        columns["lon"], columns["lat"] = _in_degrees(text, crs, columns["lon"], columns["lat"])
    cells = ([None if cell is None else str(cell) for cell in each] for each in columns.values())
    return Table(names, iter([batch_of(*cells)]))


def _documents(text: str) -> Iterator[dict[str, Any]]:
    """Yield the one document, or each of a sequence or a list."""
    decoder, at = json.JSONDecoder(), 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        document, at = decoder.raw_decode(text, at)
        yield from document if isinstance(document, list) else [document]


def _rows(feature: dict[str, Any], number: int) -> Iterator[dict[str, Any]]:
    geometry, properties = feature["geometry"] or {}, feature.get("properties") or {}
    row = {
        name: value
        for name, value in properties.items()
        if not isinstance(value, list | dict) and plain(name) not in _PLACES
    }
    kind, points = geometry.get("type", "Point"), geometry.get("coordinates") or []
    # No setting chooses among the properties, so the vehicle's own id goes before any other.
    ids = [name for name in row if may_be_id(name) and (kind == "Point" or plain(name) != "name")]
    ids = [name for name in ids if _VEHICLE.match(plain(name))][:1] or ids
    row = {name: value for name, value in row.items() if name in ids or not may_be_id(name)}
    if not ids:
        row["id"] = feature.get("id", number)
    if kind == "Point":
        yield row | dict(zip(("lon", "lat"), points or (None, None), strict=False))
    elif kind in ("LineString", "MultiPoint", "MultiLineString"):
        lists = (properties.get("coordinateProperties") or {}) | properties
        found = {plain(name): value for name, value in lists.items() if isinstance(value, list)}
        times = next((found[key] for key in _TIMES if key in found), [])
        if kind == "MultiLineString":
            points = list(itertools.chain(*points))
            times = list(itertools.chain(*times)) if times and isinstance(times[0], list) else times
        times = times or [point[3] for point in points if len(point) > 3]  # as in kepler.gl
        if len(times) != len(points):
            raise ValueError(f"feature {number} has {len(points)} points and {len(times)} times")
        row = {name: value for name, value in row.items() if "time" not in plain(name)}
        for point, time in zip(points, times, strict=True):
            yield row | {"lon": point[0], "lat": point[1], "timestamp": time}


def _in_degrees(text: Text, crs: str, x: list[Any], y: list[Any]) -> tuple[list[Any], list[Any]]:
    """Convert from the reference system that files from before RFC 7946 may name."""
    import pyproj  # slow to import

    try:
        transformer = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
        points = [p if None in p else transformer.transform(*p) for p in zip(x, y, strict=True)]
    except (pyproj.exceptions.ProjError, TypeError) as error:
        raise InputError(f"{text.path} has a crs that cannot be used: {error}.") from None
    return [point[0] for point in points], [point[1] for point in points]
