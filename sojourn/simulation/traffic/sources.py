"""From `traffic.source` to frames."""

import contextlib
import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from sojourn.config import Config, TrafficSettings
from sojourn.errors import InputError
from sojourn.seeds import stream
from sojourn.settings import TRACI_SCHEME
from sojourn.simulation.traffic import cache, generated, live, recorded
from sojourn.simulation.traffic.frames import Frame, Traffic
from sojourn.simulation.traffic.scenario import Scenario

GENERATORS = {"grid": generated.grid, "highway": generated.highway}
CAR_PARK_M = 12.0  # from the unit to each side: near enough for a clear line of sight


def open_traffic(config: Config, resources: contextlib.ExitStack) -> Traffic:
    """The traffic, with whatever must end after it left on `resources`."""
    settings = config.traffic
    if (settings.density or settings.speed_mps) and settings.source not in GENERATORS:
        raise InputError("traffic.density and traffic.speed-mps apply only to grid and highway.")
    traffic = _open(config, resources)
    resources.callback(traffic.frames.close)
    count = math.ceil(settings.duration / traffic.step_s) if settings.duration else None
    frames = (
        frame
        if settings.tempo == 1
        else replace(frame, velocity_mps=frame.velocity_mps * settings.tempo)
        for frame in itertools.islice(traffic.frames, count)
    )
    return Traffic(frames, traffic.step_s / settings.tempo, traffic.endless and not count)


def _open(config: Config, resources: contextlib.ExitStack) -> Traffic:
    settings = config.traffic
    if settings.source == "parked":
        return _parked(config.fleet.size, config.seed)
    endless = settings.source in GENERATORS
    if settings.source.startswith(TRACI_SCHEME):
        connection = resources.enter_context(live.attached(settings.source))
    else:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-")))
        scenario = _scenario(settings, config.seed, scratch)
        if not (settings.live or settings.gui):
            frames = cache.cached(scenario.fingerprint(), lambda: recorded.record(scenario))
            return Traffic(frames, scenario.frame_s, endless)
        connection = resources.enter_context(live.started(scenario, settings.gui))
    return Traffic(live.step(connection), live.period_s(connection), endless)


def _scenario(settings: TrafficSettings, seed: int, scratch: Path) -> Scenario:
    if settings.source in GENERATORS:
        given = settings.model_dump(include={"density", "speed_mps"}, exclude_none=True)
        return GENERATORS[settings.source](scratch, seed, **given)
    path = Path(settings.source)
    if not path.is_file():
        raise InputError(
            f"traffic.source is not grid, highway or parked, and there is no file {path}."
        )
    if path.suffix.lower() not in (".sumocfg", ".cfg"):
        raise InputError(f"traffic.source must be a .sumocfg file, but is {path}.")
    return Scenario.read(path, scratch)


def _parked(count: int, seed: int) -> Traffic:
    position_m = stream(seed, "car park").uniform(-CAR_PARK_M, CAR_PARK_M, (count, 2))
    frame = Frame(np.arange(count), position_m, np.zeros((count, 2)))
    return Traffic((frame for _ in itertools.count()), step_s=1.0, endless=True)
