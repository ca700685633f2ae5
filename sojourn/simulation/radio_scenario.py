"""Build the radio task's world, after the FedHeRM paper, from the traffic and the settings."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints, stream
from sojourn.radio.channel import Cells, Channel
from sojourn.radio.edge import SLOT_S, Coverage, Weights, World
from sojourn.radio.episodes import EPISODE_SLOTS, Scenario
from sojourn.radio.factory import build_channel
from sojourn.simulation import placement
from sojourn.simulation.traffic.frames import Frame
from sojourn.simulation.traffic.sources import open_traffic

RECORDED_S = 150.0
SPLITS = (0.0, 0.6, 0.8, 1.0)  # training, validation and test follow each other in time
SPREADS = {"low": 0.1, "medium": 0.4, "high": 0.8}
MAX_GAINS = 100_000_000
ROADSIDE_M = 10.0


def load_scenario(config: Config) -> Scenario:
    config, edge, radio = _on_the_papers_highway(config), config.edge, config.radio
    with contextlib.ExitStack() as resources:
        traffic = open_traffic(config, resources)
        cells, frames = placement.place(traffic, config.roadside)
        frames = itertools.dropwhile(lambda f: not cells.covers(f.position_m).any(), frames)
        slots = itertools.islice(_slots(frames, traffic.step_s), round(RECORDED_S / SLOT_S))
        channel = replace(build_channel(config, cells), fading=False)  # the world draws its own
        coverage = _seated(list(slots), channel)
    ends = [round(share * len(coverage)) for share in SPLITS]
    if min(np.diff(ends)) <= EPISODE_SLOTS:
        raise InputError(
            f"The radio task needs {5 * (EPISODE_SLOTS + 1) * SLOT_S:g} s of traffic from when a "
            f"vehicle first comes into coverage, but traffic.source has {len(coverage) * SLOT_S:g}."
        )
    spread, random = SPREADS[edge.heterogeneity], stream(config.seed, "cells")
    world = World(
        *World.draw_cells(len(cells.centres_m), spread, random),
        channels=radio.sub_channels,
        width_hz=1e6 * radio.bandwidth_mhz / radio.sub_channels,
        weights=Weights(*(getattr(edge, f"{name}_weight") for name in Weights._fields)),
    )
    return Scenario(world, *itertools.starmap(coverage.between, itertools.pairwise(ends)))


def _on_the_papers_highway(config: Config) -> Config:
    """Make the highway as long as its RSUs reach side by side, with 20 vehicles every 400 m."""
    roadside, traffic = config.roadside, config.traffic
    if traffic.source != "highway" or roadside.positions or roadside.table:
        return config
    length_m = traffic.length_m or 2 * roadside.radius_m * roadside.units
    places_m = (np.arange(roadside.units) + 0.5) * length_m / roadside.units
    changes = {
        "roadside.units": 1,
        "roadside.positions": ";".join(f"{x_m},{ROADSIDE_M}" for x_m in places_m),
        "traffic.length-m": length_m,
        "traffic.density": traffic.density or 12.5,
    }
    return settings.load(config, changes)


def _slots(frames: Iterator[Frame], step_s: float) -> Iterator[tuple[Ints, Floats]]:
    """Yield the trips and their positions in each slot, extrapolated from the last frame."""
    for index, frame in enumerate(frames):
        first, stop = (math.ceil(i * step_s / SLOT_S - 1e-9) for i in (index, index + 1))
        for slot in range(first, stop):
            age_s = slot * SLOT_S - index * step_s
            yield frame.trips, frame.position_m + age_s * frame.velocity_mps


def _seated(slots: list[tuple[Ints, Floats]], channel: Channel) -> Coverage:
    """Give each vehicle a seat at the nearest RSU that covers it, and work out its gains."""
    units = len(channel.cells.centres_m)
    served = [_served(*slot, channel.cells) for slot in slots]
    seats = max([1, *(int(np.bincount(cell).max(initial=0)) for *_, cell in served)])
    if len(slots) * units * seats * units > MAX_GAINS:
        raise InputError(
            f"{units} RSUs with up to {seats} vehicles each are too many for the radio task. "
            "Use fewer RSUs, a smaller roadside.radius-m or a shorter traffic.duration."
        )
    gain = np.zeros((len(slots), units * seats, units), np.float32)
    origin = np.full((len(slots), units * seats), -1)
    before: dict[int, int] = {}  # each trip's place: RSU × seats + seat
    for slot, (trips, position_m, cell) in enumerate(served):
        places = np.array([before.get(trip, -1) for trip in trips.tolist()], np.int64)
        came_from, moved = places.copy(), places // seats != cell
        taken = np.zeros((units, seats), bool)
        taken.ravel()[places[~moved]] = True
        for row in np.flatnonzero(moved).tolist():
            places[row] = cell[row] * seats + taken[cell[row]].argmin()
            taken.ravel()[places[row]] = True
        if len(trips):
            gain[slot, places] = np.maximum(channel.gains(position_m, trips, slot), 1e-30)
        origin[slot, places] = came_from
        before = dict(zip(trips.tolist(), places.tolist(), strict=True))
    return Coverage(gain.reshape(-1, units, seats, units), origin.reshape(-1, units, seats))


def _served(trips: Ints, position_m: Floats, cells: Cells) -> tuple[Ints, Floats, Ints]:
    distance_m = cells.distances_m(position_m)
    covered = distance_m.min(axis=1) <= cells.radius_m
    return trips[covered], position_m[covered], distance_m.argmin(axis=1)[covered]
