"""A scenario's frames from SUMO's floating car data, computed only as fast as they are read."""

import io
import itertools
import os
import subprocess
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.frames import Frame, Frames, trip_numbers
from sojourn.simulation.traffic.scenario import Scenario

_BLOCK_BYTES = 1 << 18
_NUMBERS = ["timestep_time", "vehicle_x", "vehicle_y", "vehicle_angle", "vehicle_speed"]
_TYPES = {"vehicle_id": pa.string()} | dict.fromkeys(_NUMBERS, pa.float64())


def record(scenario: Scenario) -> Frames:
    """SUMO writes into a pipe. So it rests while nobody reads, and dies with its reader."""
    scenario.check()
    reading, writing = os.pipe()
    (scenario.scratch / "frames.csv").symlink_to(f"/dev/fd/{writing}")
    command = [
        *(programs.program("sumo"), *scenario.arguments()),
        *("--fcd-output", "frames.csv", "--fcd-output.attributes", "x,y,angle,speed"),
        *("--device.fcd.begin", str(scenario.first_frame_s)),
        *("--device.fcd.period", str(scenario.frame_s), "--person-device.fcd.probability", "0"),
    ]
    log = scenario.scratch / "errors.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=scenario.scratch,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            start_new_session=True,  # Ctrl-C is for us, and we still need SUMO to end the round
        )
    os.close(writing)
    try:
        last: list[Frame] = []  # it is whole only if another follows, or if SUMO ends well
        with os.fdopen(reading, "rb") as pipe:
            for frame in _parse(pipe):
                yield from last
                last = [frame]
        code = process.wait()
        if error := programs.failure(scenario.name, code, log.read_text(errors="replace")):
            raise error
        yield from last
    finally:
        process.kill()
        process.wait()


def _parse(pipe: BinaryIO) -> Frames:
    header = pipe.readline()
    trips, numbers = np.empty(0, np.int64), np.empty((0, len(_NUMBERS)))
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
            names = table["vehicle_id"].fill_null("").combine_chunks().dictionary_encode()
            new_trips = trip_numbers(names.dictionary.to_pylist())[names.indices.to_numpy()]
            trips = np.concatenate([trips, new_trips])
            numbers = np.vstack([numbers, np.column_stack([table[n] for n in _NUMBERS])])
        starts = [0, *(np.flatnonzero(np.diff(numbers[:, 0])) + 1)]
        if not block and len(trips):
            starts.append(len(trips))
        for start, stop in itertools.pairwise(starts):
            driving = ~np.isnan(numbers[start:stop, 1])  # an empty step is a row of blanks
            yield Frame.from_sumo(trips[start:stop][driving], numbers[start:stop, 1:][driving])
        if not block:
            return
        trips, numbers = trips[starts[-1] :], numbers[starts[-1] :]  # the step may go on
