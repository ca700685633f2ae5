"""Frames from a SUMO that we step over TraCI: one that we start, or one that is running."""

import contextlib
import math
import subprocess
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import numpy as np
import traci
from sumolib.miscutils import getFreeSocketPort
from traci import constants

from sojourn.errors import InputError
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.frames import Frame, Frames, trip_numbers
from sojourn.simulation.traffic.scenario import Scenario, frame_period_s

ATTACH_PATIENCE_S = 5.0
_MOTION = (constants.VAR_POSITION, constants.VAR_ANGLE, constants.VAR_SPEED)


@contextlib.contextmanager
def started(scenario: Scenario, gui: bool) -> Iterator[traci.connection.Connection]:
    scenario.check()
    port = getFreeSocketPort()
    command = [programs.program("sumo-gui" if gui else "sumo"), *scenario.arguments()]
    command += ["--remote-port", str(port), *(["--start", "--quit-on-end"] if gui else [])]
    log = scenario.scratch / "errors.log"
    with log.open("wb") as errors:
        process = subprocess.Popen(command, cwd=scenario.scratch, stdout=errors, stderr=errors)
    try:
        connection = _connect("127.0.0.1", port, lambda: process.poll() is None)
        if connection is None:
            raise programs.failure(scenario.name, log.read_text(errors="replace"))
        with _closing(connection):
            if scenario.warm_up_s:
                connection.simulationStep(scenario.first_frame_s)
            yield connection
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def attached(address: str) -> Iterator[traci.connection.Connection]:
    try:
        host, port = urlsplit(address).hostname, urlsplit(address).port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(
            f"traffic.source is {address!r}, but should be like traci://localhost:8813"
        )
    give_up_s = time.monotonic() + ATTACH_PATIENCE_S
    connection = _connect(host, port, lambda: time.monotonic() < give_up_s)
    if connection is None:
        raise InputError(f"No SUMO answers at {address}. Start it with --remote-port {port}.")
    with _closing(connection):
        yield connection


def period_s(connection: traci.connection.Connection) -> float:
    return frame_period_s(connection.simulation.getDeltaT())


def step(connection: traci.connection.Connection) -> Frames:
    """The same frames that `recorded` gives."""
    simulation, vehicles = connection.simulation, connection.vehicle
    step_s, frame_s, begin_s = simulation.getDeltaT(), period_s(connection), simulation.getTime()
    # TraCI steps past the scenario's end, so we keep to it ourselves.
    end_s = simulation.getEndTime() if simulation.getEndTime() >= 0 else math.inf
    frames = 0
    with contextlib.suppress(traci.FatalTraCIError):  # a closed window ends the traffic
        while (time_s := begin_s + frames * frame_s) < end_s:
            if end_s == math.inf and not simulation.getMinExpectedNumber():
                return
            connection.simulationStep(time_s + step_s)  # TraCI then shows FCD's row for time_s
            names, motions = vehicles.getIDList(), vehicles.getAllSubscriptionResults()
            for name in names:
                if name not in motions:
                    vehicles.subscribe(name, _MOTION)
            motions = vehicles.getAllSubscriptionResults()
            rows = [np.hstack([motions[name][value] for value in _MOTION]) for name in names]
            as_in_fcd = np.array(rows, np.float64).reshape(-1, 4).round(2)
            yield Frame.from_sumo(trip_numbers(names), as_in_fcd)
            frames += 1


def _connect(
    host: str, port: int, worth_waiting: Callable[[], bool]
) -> traci.connection.Connection | None:
    while worth_waiting():
        with contextlib.suppress(traci.FatalTraCIError):
            return traci.connect(port, numRetries=0, host=host)
        time.sleep(0.05)
    return None


@contextlib.contextmanager
def _closing(connection: traci.connection.Connection) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(traci.FatalTraCIError, OSError):
            connection.close(wait=False)
