"""Frames from a running SUMO, computed only as fast as they are read.

They come through a pipe as floating car data (FCD), or step by step over TraCI. Both ways give
the same frames.
"""

import contextlib
import io
import itertools
import math
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import traci
from pyarrow import csv
from sumolib.miscutils import getFreeSocketPort
from traci import constants

from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Ints
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.classes import CLASSES, class_of
from sojourn.simulation.traffic.frames import SumoFrame, SumoFrames, trip_numbers
from sojourn.simulation.traffic.programs import Scenario, frame_period_s

_LOG = "errors.log"
_BLOCK_BYTES = 1 << 18
_NUMBERS = ["timestep_time", "vehicle_x", "vehicle_y", "vehicle_angle", "vehicle_speed"]
_TYPES = dict.fromkeys(("vehicle_id", "vehicle_type"), pa.string())
_TYPES |= dict.fromkeys(_NUMBERS, pa.float64())

ATTACH_TIMEOUT_S = 5.0
EXIT_TIMEOUT_S = 10.0  # for a SUMO that has dropped its connection to end, and so tell us why
SILENCE_TIMEOUT_S = 60  # for an attached SUMO's host, which answers even while SUMO is paused
_DISCONNECTED = (traci.FatalTraCIError, OSError)
_MOTION = (constants.VAR_POSITION, constants.VAR_ANGLE, constants.VAR_SPEED)
_LAST_CLIENT = 1 << 29  # in the order of SUMO's TraCI clients, so that we see what the others did


def record(scenario: Scenario) -> SumoFrames:
    """Yield frames from FCD in a pipe, so that SUMO rests while nobody reads and dies with us."""
    scenario.check()
    classes = scenario.vehicle_classes()
    reading, writing = os.pipe()
    (scenario.scratch / "frames.csv").symlink_to(f"/dev/fd/{writing}")
    options = [
        *("--fcd-output", "frames.csv", "--fcd-output.attributes", "x,y,angle,type,speed"),
        *("--device.fcd.begin", str(scenario.first_frame_s)),
        *("--device.fcd.period", str(scenario.frame_s), "--person-device.fcd.probability", "0"),
    ]
    with _running(scenario, "sumo", options, writing) as process:
        os.close(writing)
        last: list[SumoFrame] = []  # it is whole only if another follows, or if SUMO ends well
        with os.fdopen(reading, "rb") as pipe:
            for frame in _parse(pipe, classes):
                yield from last
                last = [frame]
        if error := _failure(scenario, process.wait()):
            raise error
        yield from last


@contextlib.contextmanager
def _running(
    scenario: Scenario, program: str, options: list[str], *pipes: int
) -> Iterator[subprocess.Popen[bytes]]:
    with (scenario.scratch / _LOG).open("wb") as log:
        process = subprocess.Popen(
            [programs.program(program), *scenario.arguments(), *options],
            cwd=scenario.scratch,
            stdout=log,
            stderr=log,
            pass_fds=pipes,
            start_new_session=True,  # Ctrl-C is for us, and we still need SUMO to end the round
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _failure(scenario: Scenario, exit_code: int) -> Exception | None:
    log = (scenario.scratch / _LOG).read_text(errors="replace")
    return programs.failure(scenario.name, exit_code, log)


def _parse(pipe: BinaryIO, classes: dict[str, str]) -> SumoFrames:
    def class_numbers(types: list[str]) -> Ints:
        # A vehicle that has changed its own type has one called `type@vehicle`.
        names = (
            classes.get(name) or classes.get(name.partition("@")[0], "other") for name in types
        )
        return np.array([CLASSES.index(name) for name in names], np.int64)

    header = pipe.readline()
    trips, kinds = np.empty(0, np.int64), np.empty(0, np.int64)
    numbers = np.empty((0, len(_NUMBERS)))
    while True:
        block = pipe.read(_BLOCK_BYTES) + pipe.readline()
        # A last line without its end is what a SUMO that died leaves behind.
        if block := block[: block.rfind(b"\n") + 1]:
            table = csv.read_csv(
                io.BytesIO(header + block),
                csv.ReadOptions(use_threads=False),
                csv.ParseOptions(delimiter=";"),
                csv.ConvertOptions(
                    column_types=_TYPES, include_columns=list(_TYPES), include_missing_columns=True
                ),
            )
            trips = np.concatenate([trips, _mapped(table["vehicle_id"], trip_numbers)])
            kinds = np.concatenate([kinds, _mapped(table["vehicle_type"], class_numbers)])
            numbers = np.vstack([numbers, np.column_stack([table[n] for n in _NUMBERS])])
        starts = [0, *(np.flatnonzero(np.diff(numbers[:, 0])) + 1)]
        if not block and len(trips):
            starts.append(len(trips))
        for start, stop in itertools.pairwise(starts):
            # An empty step is a row of blanks.
            driving = start + np.flatnonzero(~np.isnan(numbers[start:stop, 1]))
            yield SumoFrame.of(trips[driving], kinds[driving], numbers[driving, 1:])
        if not block:
            return
        rest = slice(starts[-1], None)  # the step may go on
        trips, kinds, numbers = trips[rest], kinds[rest], numbers[rest]


def _mapped(column: pa.ChunkedArray, to_numbers: Callable[[list[str]], Ints]) -> Ints:
    names = column.fill_null("").combine_chunks().dictionary_encode()
    return np.asarray(to_numbers(names.dictionary.to_pylist())[names.indices.to_numpy()])


@contextlib.contextmanager
def started(scenario: Scenario, gui: bool) -> Iterator[SumoFrames]:
    """Start SUMO under TraCI. Closing its window ends the frames, and any other loss raises."""
    scenario.check()
    port = getFreeSocketPort()
    options = ["--remote-port", str(port), *(["--start", "--quit-on-end"] if gui else [])]

    def failure() -> Exception | None:
        try:
            return _failure(scenario, process.wait(EXIT_TIMEOUT_S))
        except subprocess.TimeoutExpired:
            return programs.lost(scenario.name, "the connection to it broke")

    def frames(connection: traci.connection.Connection) -> SumoFrames:
        try:
            if scenario.warm_up_s:
                connection.simulationStep(scenario.first_frame_s)
            yield from _step(connection)
        except _DISCONNECTED:
            if (error := failure()) or not gui:
                raise error or programs.lost(scenario.name) from None

    with _running(scenario, "sumo-gui" if gui else "sumo", options) as process:
        connection = _connect("127.0.0.1", port, lambda: process.poll() is None)
        if connection is None:
            raise failure() or programs.lost(scenario.name)
        with _closing(connection):
            yield frames(connection)


@contextlib.contextmanager
def attached(address: str) -> Iterator[tuple[SumoFrames, float]]:
    """Attach over TraCI to a SUMO that someone else has started. Give its frames and their step."""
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

    def frames() -> SumoFrames:
        with _loss_reported(address):
            yield from _step(connection)

    with _closing(connection):
        with _loss_reported(address):
            _keep_alive(connection._socket)
            connection.setOrder(_LAST_CLIENT + os.getpid())  # each client needs its own
            step_s = frame_period_s(connection.simulation.getDeltaT())
        yield frames(), step_s


@contextlib.contextmanager
def _loss_reported(address: str) -> Iterator[None]:
    """Fail the run on any disconnection: TraCI cannot tell a closed window from a crash."""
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


def _step(connection: traci.connection.Connection) -> SumoFrames:
    """Step SUMO over TraCI, and yield the same frames as `record`."""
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
                vehicles.subscribe(name, (*_MOTION, constants.VAR_VEHICLECLASS))
        motions = vehicles.getAllSubscriptionResults()
        rows = [np.hstack([motions[name][value] for value in _MOTION]) for name in names]
        as_in_fcd = np.array(rows, np.float64).reshape(-1, 4).round(2)
        kinds = [CLASSES.index(class_of(motions[n][constants.VAR_VEHICLECLASS])) for n in names]
        yield SumoFrame.of(trip_numbers(names), np.array(kinds, np.int64), as_in_fcd)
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
