"""Frames from a SUMO that we step over TraCI: one that we start, or one that is running."""

import contextlib
import math
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import numpy as np
import traci
from sumolib.miscutils import getFreeSocketPort
from traci import constants

from sojourn.errors import InputError, RunFailedError
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.frames import Frame, Frames, Traffic, trip_numbers
from sojourn.simulation.traffic.scenario import Scenario, frame_period_s

ATTACH_TIMEOUT_S = 5.0
EXIT_TIMEOUT_S = 10.0  # for a SUMO that has dropped its connection to end, and so tell us why
SILENCE_TIMEOUT_S = 60  # for an attached SUMO's host, which answers even while SUMO is paused
_DISCONNECTED = (traci.FatalTraCIError, OSError)
_MOTION = (constants.VAR_POSITION, constants.VAR_ANGLE, constants.VAR_SPEED)


@contextlib.contextmanager
def started(scenario: Scenario, gui: bool) -> Iterator[Frames]:
    """The scenario's frames. Closing SUMO's window ends them, and any other loss of it raises."""
    scenario.check()
    port = getFreeSocketPort()
    command = [programs.program("sumo-gui" if gui else "sumo"), *scenario.arguments()]
    command += ["--remote-port", str(port), *(["--start", "--quit-on-end"] if gui else [])]
    log = scenario.scratch / "errors.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=scenario.scratch,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for us, and we still need SUMO to end the round
        )

    def failure() -> Exception | None:
        try:
            code = process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return programs.lost(scenario.name, "the connection to it broke")
        return programs.failure(scenario.name, code, log.read_text(errors="replace"))

    def frames(connection: traci.connection.Connection) -> Frames:
        try:
            if scenario.warm_up_s:
                connection.simulationStep(scenario.first_frame_s)
            yield from _step(connection)
        except _DISCONNECTED:
            if (error := failure()) or not gui:
                raise error or programs.lost(scenario.name) from None

    try:
        connection = _connect("127.0.0.1", port, lambda: process.poll() is None)
        if connection is None:
            raise failure() or programs.lost(scenario.name)
        with _closing(connection):
            yield frames(connection)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def attached(address: str) -> Iterator[Traffic]:
    try:
        host, port = urlsplit(address).hostname, urlsplit(address).port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(
            f"traffic.source is {address!r}, but should be like traci://localhost:8813"
        )
    give_up_s = time.monotonic() + ATTACH_TIMEOUT_S
    connection = _connect(host, port, lambda: time.monotonic() < give_up_s)
    if connection is None:
        raise InputError(f"No SUMO answers at {address}. Start it with --remote-port {port}.")

    def frames() -> Frames:
        with _loss_reported(address):
            yield from _step(connection)

    with _closing(connection):
        with _loss_reported(address):
            _keep_alive(connection._socket)
            step_s = frame_period_s(connection.simulation.getDeltaT())
        yield Traffic(frames(), step_s)


@contextlib.contextmanager
def _loss_reported(address: str) -> Iterator[None]:
    """TraCI has no farewell, so a closed window cannot be told from a crash or a cut link."""
    try:
        yield
    except _DISCONNECTED:
        raise RunFailedError(
            f"The SUMO at {address} was lost before its scenario ended: it was closed, it crashed, "
            "or the connection broke. A run in an attached SUMO cannot be resumed, so start both "
            "again. To end early on purpose, give SUMO an --end or set traffic.duration."
        ) from None


def _keep_alive(link: socket.socket) -> None:
    """Have the system notice a host that has gone silent, or we would wait for it for ever."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause_s = max(1, SILENCE_TIMEOUT_S // 4)
    options = dict.fromkeys(("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"), pause_s)
    options |= {"TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 1000 * SILENCE_TIMEOUT_S}
    for name, value in options.items():
        if hasattr(socket, name):  # Linux and macOS each have some of them
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _step(connection: traci.connection.Connection) -> Frames:
    """The same frames that `recorded` gives."""
    simulation, vehicles = connection.simulation, connection.vehicle
    step_s, begin_s = simulation.getDeltaT(), simulation.getTime()
    frame_s = frame_period_s(step_s)
    # TraCI steps past the scenario's end, so we keep to it ourselves.
    end_s = simulation.getEndTime() if simulation.getEndTime() >= 0 else math.inf
    frames = 0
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
        with contextlib.suppress(*_DISCONNECTED):
            connection.close(wait=False)
