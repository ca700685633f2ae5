"""Positions for boxes that do not move: any traffic source, SUMO or a trace, in real time."""

import contextlib
import time

import numpy as np
from fastapi import FastAPI, HTTPException

from sojourn.config import Config
from sojourn.deploy.beacons import Fix
from sojourn.simulation import placement
from sojourn.simulation.road import Road
from sojourn.simulation.traffic.sources import open_traffic


def create_app(config: Config, resources: contextlib.ExitStack) -> FastAPI:
    """Trips are given to vehicles just as in a simulation of these settings."""
    traffic = open_traffic(config, resources)
    cells, frames = placement.place(traffic, config.roadside)
    road, began_s = Road(frames, traffic.step_s, cells, config.fleet.size), time.monotonic()
    app = FastAPI(openapi_url=None)

    @app.get("/v1/feed/{vehicle}")
    async def position(vehicle: int) -> Fix:
        now_s = time.monotonic() - began_s
        while road.next_frame_s <= now_s and not road.ended:
            road.advance()
        owners, _, position_m, velocity_mps = road.beacons(now_s)
        for row in np.flatnonzero(owners == vehicle):
            return Fix(position=position_m[row].tolist(), velocity_mps=velocity_mps[row].tolist())
        raise HTTPException(404, "that vehicle is out of coverage")

    return app
