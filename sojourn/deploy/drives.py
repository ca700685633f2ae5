"""A real vehicle's drives: the history that it was given, and the log of its own positions."""

import itertools
import logging
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sojourn.deploy.beacons import Fix
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats
from sojourn.simulation.traffic.frames import Projection
from sojourn.tasks.drives import ARRAYS, NOBODY, Drive, History
from sojourn.tasks.tracker import LEG_S, Tracker

HISTORY, LOG = "history.npz", "drives.log"
FORMAT = 1
_PARTS = ("fleet", "test", "validation")
_ROW = np.dtype((np.dtype("<f8"), 5))  # Unix time, x and y, and the velocity along each
MOVING_MPS, PARKED_AFTER_S = 0.5, 120

log = logging.getLogger("flwr.sojourn")


def write_history(path: Path, history: History, projection: Projection | None) -> None:
    drives = [(part, d) for part, name in enumerate(_PARTS) for d in getattr(history, name)]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(d, n) for _, d in drives]) for n in ARRAYS}
    arrays["index"] = [(part, d.trip, d.seed, len(d.time_s)) for part, d in drives]
    if projection:
        arrays |= {"proj": projection.proj, "offset_m": projection.offset_m}
    np.savez_compressed(path, format=FORMAT, **arrays)


def read_history(path: Path) -> tuple[History, Projection | None]:
    """Return the history and its map's projection. Without a file, the history is empty."""
    if not path.exists():
        return History([], [], []), None
    try:
        with np.load(path) as file:
            stored = dict(file)
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, and this version reads {FORMAT}")
        parts: list[list[Drive]] = [[] for _ in _PARTS]
        spans = itertools.pairwise([0, *stored["index"][:, -1].cumsum()])
        for (part, trip, seed, _), span in zip(stored["index"].tolist(), spans, strict=True):
            arrays = {name: stored[name][slice(*span)] for name in ARRAYS}
            parts[part].append(Drive(NOBODY, trip, seed=seed, **arrays))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy it from the server again.") from None
    if "proj" not in stored:
        return History(*parts), None
    return History(*parts), Projection(str(stored["proj"]), tuple(stored["offset_m"]))


class DriveLog:
    """Writes down a fix each second, and hands them on as drives, also after a restart."""

    def __init__(
        self,
        path: Path,
        vehicle: int,
        take: Callable[[Drive], None],
        projection: Projection | None,
        kept_s: float,
    ) -> None:
        self._path, self._vehicle, self._take, self._projection = path, vehicle, take, projection
        self._tracker, self._last_s, self._moved_s, self._uncut = Tracker(1.0, 0), 0, 0, 0
        content = path.read_bytes() if path.exists() else b""
        whole = len(content) // _ROW.itemsize  # a power cut may have left a part of a row
        rows = np.frombuffer(content, _ROW, whole)[-round(kept_s) :]
        path.with_suffix(".partial").write_bytes(rows.tobytes())
        path.with_suffix(".partial").replace(path)
        for row in rows[np.isfinite(rows).all(axis=1)]:
            self._see(row)

    def follow(self, locate: Callable[[], Fix | None]) -> None:
        def run() -> None:
            while True:
                time.sleep(1 - time.time() % 1)
                try:
                    self.note(round(time.time()), locate())
                except (OSError, RunFailedError) as error:
                    log.error("A drive was not recorded: %s", error)

        threading.Thread(target=run, daemon=True).start()

    def note(self, time_s: int, fix: Fix | None) -> None:
        """Log a fix, unless the car is parked or the clock has been set back."""
        if fix and np.hypot(*fix.velocity_mps) > MOVING_MPS:
            self._moved_s = max(self._moved_s, time_s)
        if fix and self._last_s < time_s <= self._moved_s + PARKED_AFTER_S:
            row = np.array([time_s, *self._metres(fix), *fix.velocity_mps], "<f8")
            with self._path.open("ab") as file:
                file.write(row.tobytes())
            self._see(row)

    def _see(self, row: Floats) -> None:
        self._last_s, self._uncut = int(row[0]), (self._uncut + 1) % round(LEG_S)
        trip, vehicle = np.zeros(1, np.int64), np.array([self._vehicle])
        self._tracker.see(self._last_s, trip, row[None, 1:3], row[None, 3:], vehicle)
        if not self._uncut:
            for drive in self._tracker.cut():
                self._take(drive)

    def _metres(self, fix: Fix) -> Floats:
        if not fix.in_degrees:
            return np.array(fix.position)
        # Where the history has no place on Earth, vehicles of one region still share a map.
        self._projection = self._projection or Projection.around(*np.round(fix.position))
        return np.asarray(self._projection.to_metres(np.array([fix.position]))[0])
