"""Traffic as legs: stretches of frames in which one vehicle moves evenly along a line.

A trace has at most one leg for each fix, however long its vehicles drive between fixes.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.simulation.traffic.frames import NOBODY, Frame, Frames, Legs

# A leg is in `count` frames from `frame` on. It is at x, y at the frame number `tick`, which need
# not be whole, and moves by dx, dy in each frame. In its first frame its velocity is vx, vy.
FIELDS = ("frame", "count", "trip", "tick", "x", "y", "dx", "dy", "vx", "vy")
LEG = np.dtype({"names": FIELDS, "formats": [np.int64] * 3 + [np.float64] * 7})
BATCH_LEGS = 8192
MAX_ROWS = 1 << 19  # of frames, that are made at once


def positions_m(legs: Legs, frames: Ints) -> Floats:
    """Return where each leg is in its one of these frames."""
    return np.column_stack(
        [legs[f"d{axis}"] * (frames - legs["tick"]) + legs[axis] for axis in "xy"]
    )


def stops(legs: Legs) -> Ints:
    """Return the first frame after each leg."""
    return np.asarray(legs["frame"] + legs["count"])


def unrolled(legs: Legs, start: int = 0, stop: int = 1 << 62) -> tuple[Legs, Ints]:
    """Return a row for each frame of each leg in this range: the leg, and the frame's number."""
    first = np.maximum(legs["frame"], start)
    counts = np.maximum(np.minimum(stops(legs), stop) - first, 0)
    frames = np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return np.repeat(legs, counts), frames


def until(batches: Iterable[Legs], stop: int) -> Iterator[Legs]:
    """Yield what lies before this frame, of legs that are in the order of their first frames."""
    for batch in batches:
        legs = batch[batch["frame"] < stop]
        legs["count"] = np.minimum(legs["count"], stop - legs["frame"])
        if not len(legs):
            return
        yield legs


def to_frames(batches: Iterable[Legs], start: int, step_s: float) -> Frames:
    """Yield the frames of legs that are in the order of their first frames."""
    held, now = np.empty(0, LEG), start
    for batch in itertools.chain(batches, [None]):
        if batch is None:
            known = int(stops(held).max(initial=now))
        else:  # the next batch may add to this one's last frame
            held, known = np.concatenate([held, batch]), int(batch["frame"][-1])
        while now < known:
            stop = min(known, now + max(1, min(1024, MAX_ROWS // len(held))))
            yield from _frames(held, now, stop, step_s)
            held, now = held[stops(held) > stop], stop


def _frames(legs: Legs, start: int, stop: int, step_s: float) -> Iterator[Frame]:
    legs = legs[legs["frame"] < stop]
    rows, frames = unrolled(legs[np.argsort(legs["trip"])], start, stop)
    here_m = positions_m(rows, frames)
    velocity_mps = np.where(
        (frames == rows["frame"])[:, None],
        np.column_stack([rows["vx"], rows["vy"]]),
        (here_m - positions_m(rows, frames - 1)) / step_s,
    )
    order = np.argsort(frames, kind="stable")
    trips, here_m, velocity_mps = rows["trip"][order], here_m[order], velocity_mps[order]
    edges = np.searchsorted(frames[order], np.arange(start, stop + 1)).tolist()
    for a, b in itertools.pairwise(edges):
        yield Frame(trips[a:b], here_m[a:b], velocity_mps[a:b]) if a < b else NOBODY


def of_frames(frames: Sequence[Frame], start: int) -> Legs:
    """Return a leg for each vehicle in each of these frames, which lasts for that frame."""
    sizes = [len(frame.trips) for frame in frames]
    legs = np.zeros(sum(sizes), LEG)
    legs["frame"], legs["count"] = np.repeat(start + np.arange(len(frames)), sizes), 1
    legs["trip"] = np.concatenate([frame.trips for frame in frames])
    legs["x"], legs["y"] = np.vstack([frame.position_m for frame in frames]).T
    legs["vx"], legs["vy"] = np.vstack([frame.velocity_mps for frame in frames]).T
    return legs
