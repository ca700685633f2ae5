"""Each vehicle learns where it will be in the next seconds, from its own earlier drives."""

import contextlib
import itertools
from collections import defaultdict

import numpy as np
import torch
from sojourn import Config, Task
from sojourn.simulation.traffic.sources import open_traffic
from torch import Tensor, nn

PAST, FUTURE = 5, 3  # frames, a second apart
RECORDED_FRAMES = 600
SCALE_M = 10.0


def drives(config: Config) -> list[np.ndarray]:
    """The positions of each trip, on the same road on another day."""
    tracks = defaultdict(list)
    with contextlib.ExitStack() as resources:
        traffic = open_traffic(config.model_copy(update={"seed": config.seed + 1}), resources)
        for frame in itertools.islice(traffic.frames, RECORDED_FRAMES):
            for trip, position_m in zip(frame.trips, frame.position_m, strict=True):
                tracks[trip].append(position_m)
    return [np.array(track) for track in tracks.values() if len(track) > PAST + FUTURE]


def windows(tracks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Past and future moves, turned so that the past ones point along x."""
    moves = [np.diff(track @ [1, 1j]) / SCALE_M for track in tracks]
    spans = np.vstack([np.lib.stride_tricks.sliding_window_view(m, PAST + FUTURE) for m in moves])
    spans = spans * np.exp(-1j * np.angle(spans[:, :PAST].sum(axis=1, keepdims=True)))
    past, future = spans[:, :PAST], spans[:, PAST:].cumsum(axis=1)
    return np.stack([past.real, past.imag], -1), np.stack([future.real, future.imag], -1)


def model() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(2 * PAST, 64),
        nn.ReLU(),
        nn.Linear(64, 2 * FUTURE),
        nn.Unflatten(1, (FUTURE, 2)),
    )


def miss_m(outputs: Tensor, targets: Tensor) -> Tensor:
    """How far from the predicted place the vehicle really is, three seconds on."""
    return SCALE_M * (outputs[:, -1] - targets[:, -1]).norm(dim=1).mean()


def build(config: Config) -> Task:
    tracks, shares = drives(config), config.fleet.size + 10
    return Task(
        model=model,
        vehicles=[windows(tracks[owner::shares]) for owner in range(config.fleet.size)],
        test=windows([t for index, t in enumerate(tracks) if index % shares >= config.fleet.size]),
        loss=nn.functional.smooth_l1_loss,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
        metrics={"miss_m": miss_m},
    )
