"""What a run writes down as it goes: its tables, and the scene for the report's map."""

import csv
import io
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.protocol.fleet import UNLIMITED_STEPS, Beacons
from sojourn.radio.channel import Cells
from sojourn.rounds.dispatch import Attempt
from sojourn.server.folder import CHECKPOINT, RunFolder
from sojourn.storage.files import as_text
from sojourn.storage.state import State

ROUND_COLUMNS = (
    "round",
    "virtual_s",
    "wall_s",
    "scheduled",
    "delivered",
    "accuracy",
    "loss",
    "private_steps",
)
ATTEMPT_COLUMNS = (
    *("round", "vehicle", "start_s", "end_s", "steps", "alpha", "bandwidth_hz"),
    *(
        "predicted_sojourn_s",
        "outcome",
        "downloaded_s",
        "trained_s",
        "upload_s",
        "bytes",
        "energy_j",
    ),
)
MAX_SIGHTINGS, MAX_STREET_POINTS = 120_000, 40_000  # so that the report stays a few MB
MAP_REACH = 2.5  # radii


class Journal:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._present: set[int] = set()
        self._departures: list[dict[str, float]] = []
        self._scenes: list[tuple[float, Ints]] = []  # rows of vehicle, x and y
        self._stride, self._heard, self._sightings = 1, 0, 0
        # A checkpoint counts on these files. What lies past a length is from a lost round.
        self._lengths: dict[str, int] = {}
        self._checksums: dict[str, int] = {}
        self._board: Any = None

    def open(self, folder: RunFolder, metrics: Iterable[str]) -> None:
        """Say where rounds are to be written. Beacons can be heard before that."""
        self._folder, self._round_columns = folder, list(dict.fromkeys([*ROUND_COLUMNS, *metrics]))

    def add_round(self, row: Mapping[str, Any], attempts: list[Attempt]) -> None:
        self._append("attempts.csv", ATTEMPT_COLUMNS, map(self._row, attempts))
        self._append("departures.csv", ("vehicle", "left_s"), self._departures)
        self._append("rounds.csv", self._round_columns, [row])
        self._departures = []
        if self._config.tensorboard:
            self._log_to_tensorboard(row)

    def count_on(self, name: str, added: bytes) -> None:
        """Note bytes that were added to a file, so that a resumed run can tell if it is whole."""
        self._lengths[name] = self._lengths.get(name, 0) + len(added)
        self._checksums[name] = zlib.crc32(added, self._checksums.get(name, 0))

    def flush(self) -> None:
        """Make the rows durable, so that no checkpoint counts on rows that a power cut can take."""
        for name in self._lengths:
            with (self._folder.path / name).open("ab") as file:
                os.fsync(file.fileno())

    def finish(self, cells: Cells, streets_m: Iterable[Floats]) -> None:
        reach_m, streets, points = MAP_REACH * cells.radius_m, [], 0
        for street_m in streets_m:
            if points < MAX_STREET_POINTS and cells.distances_m(street_m).min() < 2 * reach_m:
                streets.append(street_m.round().astype(int).ravel().tolist())
                points += len(street_m)
        scene = {
            "units_m": cells.centres_m.round(1).tolist(),
            "radius_m": cells.radius_m,
            "streets_m": streets,
            "times_s": [round(time_s, 2) for time_s, _ in self._scenes],
            "vehicles": [rows.ravel().tolist() for _, rows in self._scenes],
        }
        self._folder.write_json("scene.json", scene)
        if self._board:
            self._board.close()

    def state_dict(self) -> State:
        return {
            "present": self._present,
            "departures": self._departures,
            "scenes": self._scenes,
            "stride": self._stride,
            "heard": self._heard,
            "sightings": self._sightings,
            "lengths": self._lengths,
            "checksums": self._checksums,
        }

    def load_state_dict(self, state: State) -> None:
        self._present, self._departures = state["present"], state["departures"]
        self._scenes, self._stride = state["scenes"], state["stride"]
        self._heard, self._sightings = state["heard"], state["sightings"]
        self._lengths, self._checksums = state["lengths"], state["checksums"]
        for name, length in self._lengths.items():
            path = self._folder.path / name
            content = path.read_bytes()[:length] if path.is_file() else b""
            checksum = zlib.crc32(content)
            if len(content) < length or self._checksums.setdefault(name, checksum) != checksum:
                raise InputError(
                    f"Cannot resume, since {path} is missing or was changed. Restore it, or "
                    f"delete {CHECKPOINT} to start again from round 1."
                )

    def _append(self, name: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        if name not in self._lengths:
            writer.writerow(map(as_text, columns))
        cells = ([row.get(column) for column in columns] for row in rows)
        writer.writerows([round(c, 6) if isinstance(c, float) else c for c in row] for row in cells)
        with (self._folder.path / name).open("ab") as file:
            file.truncate(self._lengths.get(name, 0))
            file.write(content := text.getvalue().encode())
        self.count_on(name, content)

    def hear(self, beacons: Beacons) -> None:
        present = set(beacons.node_id.tolist())
        self._departures += [
            {"vehicle": v, "left_s": beacons.time_s} for v in sorted(self._present - present)
        ]
        if self._heard % self._stride == 0:
            rows = np.column_stack([beacons.node_id, beacons.position_m.round()]).astype(np.int64)
            self._scenes.append((beacons.time_s, rows))
            self._sightings += 1 + len(rows)
        if self._sightings > MAX_SIGHTINGS and len(self._scenes) > 1:
            self._scenes, self._stride = self._scenes[::2], 2 * self._stride
            self._sightings = sum(1 + len(rows) for _, rows in self._scenes)
        self._present, self._heard = present, self._heard + 1

    def _row(self, attempt: Attempt) -> dict[str, Any]:
        row = vars(attempt) | {"bandwidth_hz": attempt.assignment.bandwidth_hz}
        row["steps"] = attempt.steps if attempt.steps < UNLIMITED_STEPS else None
        if timing := attempt.timing:
            row |= vars(timing) | {
                "bytes": round(timing.bits / 8),
                "energy_j": timing.energy_j(self._config.fleet.compute_w),
            }
        return row

    def _log_to_tensorboard(self, row: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional extra

        folder = self._folder.path / "tensorboard"
        self._board = self._board or SummaryWriter(str(folder), purge_step=row["round"])
        for name, value in row.items():
            if name != "round" and value is not None:
                self._board.add_scalar(name, value, row["round"])
