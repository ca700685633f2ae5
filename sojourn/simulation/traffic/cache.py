"""Frames on disk, in chunks, under a hash of what made them. Runs may share it at once.

Each file has a checksum beside it, and one that does not match its checksum is made again.
"""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from sojourn.errors import InputError
from sojourn.simulation.traffic import contents
from sojourn.simulation.traffic.frames import Frame, Frames

FORMAT = 2
CHUNK_FRAMES = 60  # a shorter chunk is the last


def folder() -> Path:
    return user_cache_path("sojourn") / f"traffic-{FORMAT}"


def store(partial: Path, path: Path) -> None:
    """Move a file that has been written to its place in the cache."""
    _checksum_file(path).write_text(_checksum(partial, path))
    partial.replace(path)


def is_intact(path: Path) -> bool:
    try:
        return _checksum_file(path).read_bytes() == _checksum(path, path).encode()
    except (OSError, InputError):
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _checksum(file: Path, place: Path) -> str:
    """It covers the file's place too, so that no other file of the cache can stand in for it."""
    return contents.text_hash([place.parent.name, place.name, contents.file_hash(file)])


def cached(fingerprint: str, compute: Callable[[], Frames]) -> Frames:
    chunks = folder() / fingerprint
    stored = 0
    while (chunk := _read(chunks / f"{stored}.npz")) is not None:
        yield from chunk
        if len(chunk) < CHUNK_FRAMES:
            return
        stored += 1
    # SUMO starts again from the beginning: resumed from a saved state, it drives differently.
    with contextlib.closing(compute()) as frames:
        fresh = itertools.islice(frames, stored * CHUNK_FRAMES, None)
        for index in itertools.count(stored):
            chunk = list(itertools.islice(fresh, CHUNK_FRAMES))
            with contextlib.suppress(OSError, InputError):  # without a cache the run is only slower
                _write(chunks / f"{index}.npz", chunk)
            yield from chunk
            if len(chunk) < CHUNK_FRAMES:
                return


def _read(path: Path) -> list[Frame] | None:
    if not is_intact(path):
        return None
    try:
        with np.load(path) as stored:
            edges, trips, motion = stored["edges"], stored["trips"], stored["motion"]
    except OSError:  # the cache may be deleted at any time
        return None
    spans = itertools.starmap(slice, itertools.pairwise(edges))
    return [Frame(trips[span], motion[span, :2], motion[span, 2:]) for span in spans]


def _write(path: Path, chunk: list[Frame]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    motions = [np.hstack([frame.position_m, frame.velocity_mps]) for frame in chunk]
    partial = path.with_suffix(f".{os.getpid()}.partial.npz")
    np.savez(
        partial,
        edges=np.cumsum([0, *(len(frame.trips) for frame in chunk)]),
        trips=np.concatenate([np.empty(0, np.int64), *(frame.trips for frame in chunk)]),
        motion=np.vstack([np.empty((0, 4)), *motions]),
    )
    store(partial, path)
