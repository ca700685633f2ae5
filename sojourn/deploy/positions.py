"""Where a real vehicle gets its position from: gpsd, or a feed that plays simulated traffic."""

import contextlib
import json
import math
import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import httpx
import numpy as np
from fastapi import FastAPI, HTTPException

from sojourn.config import Config
from sojourn.deploy.beacons import Fix
from sojourn.errors import InputError

GPSD_PORT = 2947
STALE_S = 3.0
DEGREE_M = 111_200.0  # of latitude

Locate = Callable[[], Fix | None]


def check_source(source: str) -> None:
    with contextlib.suppress(ValueError):
        address = urlsplit(source)
        is_known = address.scheme in ("gpsd", "http", "https") and address.hostname
        if source == "parked" or (is_known and address.port != 0):
            return
    raise InputError(f"position is {source!r}, and not parked, gpsd://HOST:PORT or a feed's URL.")


def is_simulated_source(source: str, server: str) -> bool:
    """Say whether a vehicle stands still for a trial, or follows the demo's feed."""
    return source == "parked" or urlsplit(source).netloc == server


def locator(source: str, client: httpx.Client) -> Locate:
    """Return a function that gives the vehicle's latest position, or None if it is unknown."""
    check_source(source)
    if source == "parked":
        return lambda: Fix(position=(0, 0))
    if (address := urlsplit(source)).scheme == "gpsd":
        return Gpsd(str(address.hostname), address.port or GPSD_PORT).latest
    return lambda: _from_feed(client, source)


def _from_feed(client: httpx.Client, url: str) -> Fix | None:
    with contextlib.suppress(httpx.HTTPError, ValueError):
        return Fix.model_validate_json(client.get(url).raise_for_status().content)
    return None


class Gpsd:
    """A client of gpsd. It follows the daemon's reports, and reconnects when they break off."""

    def __init__(self, host: str, port: int) -> None:
        self._heard: tuple[float, Fix | None] = (-math.inf, None)
        threading.Thread(target=self._follow, args=[(host, port)], daemon=True).start()

    def latest(self) -> Fix | None:
        """Return the last fix, carried on to the present at its velocity."""
        heard_s, fix = self._heard
        if fix is None or (age_s := time.monotonic() - heard_s) >= STALE_S:
            return None
        (lon, lat), (east, north) = fix.position, np.multiply(fix.velocity_mps, age_s / DEGREE_M)
        position = float(lon + east / math.cos(math.radians(lat))), float(lat + north)
        return fix.model_copy(update={"position": position})

    def _follow(self, address: tuple[str, int]) -> None:
        while True:
            with (
                contextlib.suppress(OSError, ValueError),
                socket.create_connection(address, 10) as link,
            ):
                link.sendall(b'?WATCH={"enable":true,"json":true};\n')
                for report in map(json.loads, link.makefile("rb")):
                    if report.get("class") == "TPV":
                        self._heard = time.monotonic(), _fix_of(report)
            time.sleep(1)


def _fix_of(report: dict[str, float]) -> Fix | None:
    if report.get("mode", 0) < 2 or not {"lon", "lat"} <= report.keys():
        return None
    bearing, speed_mps = math.radians(report.get("track", 0)), report.get("speed", 0)
    velocity_mps = speed_mps * math.sin(bearing), speed_mps * math.cos(bearing)
    return Fix(position=(report["lon"], report["lat"]), velocity_mps=velocity_mps, in_degrees=True)


def create_feed(config: Config, resources: contextlib.ExitStack) -> FastAPI:
    """Serve `traffic.source` in real time. Vehicles get their trips as in a simulation."""
    # A vehicle's image has no SUMO, so only the feed imports the simulation.
    from sojourn.simulation import placement
    from sojourn.simulation.road import Road
    from sojourn.simulation.traffic.sources import open_traffic

    traffic = open_traffic(config, resources)
    cells, frames = placement.place(traffic, config.roadside)
    road, began_s = Road(frames, traffic.step_s, cells, config.fleet.size), time.monotonic()
    app = FastAPI(openapi_url=None)

    @app.get("/v1/feed/{vehicle}")
    async def position(vehicle: int) -> Fix:
        now_s = time.monotonic() - began_s
        while road.next_frame_s <= now_s and not road.ended:
            road.advance()
        vehicles, _, position_m, velocity_mps = road.beacons(now_s)
        for row in np.flatnonzero(vehicles == vehicle):
            return Fix(position=position_m[row].tolist(), velocity_mps=velocity_mps[row].tolist())
        raise HTTPException(404, "that vehicle is out of coverage")

    return app
