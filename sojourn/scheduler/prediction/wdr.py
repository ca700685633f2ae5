"""The wide-deep-recurrent sojourn predictor (MR-VFL, Eq. 3), which goes on learning in a run.

The deep and recurrent parts know how vehicles drive anywhere. The wide part starts empty, and
learns this unit's own streets from the departures that it sees.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sojourn.numerics import Floats, stream
from sojourn.radio.channel import Cells
from sojourn.scheduler import SHIPPED
from sojourn.scheduler.prediction.predictor import (
    CRAWL_MPS,
    MOVING_MPS,
    Moments,
    Tracks,
    kinematic_sojourn_s,
)
from sojourn.storage import weight_files
from sojourn.storage.state import State

QUANTILE = 0.05
BUCKETS, TILES_M = 4096, (25.0, 60.0, 150.0)
SAMPLES_A_VISIT, MAX_PENDING = 12, 64
MEMORY, CALIBRATION_WINDOW, MIN_TO_CALIBRATE = 20_000, 3000, 200
BATCH, SAMPLES_A_STEP = 128, 96


class Inputs(NamedTuple):
    wide: Tensor
    deep: Tensor
    recurrent: Tensor
    log_kinematic: Tensor

    def take(self, rows: Tensor | slice) -> "Inputs":
        return Inputs(*(part[rows] for part in self))

    @staticmethod
    def join(parts: list["Inputs"]) -> "Inputs":
        return Inputs(*map(torch.cat, zip(*parts, strict=True)))


def inputs_of(moments: Moments, cells: Cells) -> Inputs:
    position_m, heading = moments.position_m, moments.heading
    speeds_mps = np.hypot(*np.moveaxis(moments.velocities_mps, 2, 0))
    speed_mps = speeds_mps[:, -1]
    reckoned_mps = heading * np.maximum(speed_mps, CRAWL_MPS)[:, None]
    kinematic_s = np.maximum(kinematic_sojourn_s(position_m, reckoned_mps, cells), 0.2)
    distance_m = cells.distances_m(position_m)
    outward_m = position_m - cells.centres_m[distance_m.argmin(axis=1)]
    deep = [
        np.log(kinematic_s) / 3,
        np.log1p(kinematic_s * np.maximum(speed_mps, CRAWL_MPS)) / 5,
        np.log1p(np.maximum(cells.radius_m - distance_m.min(axis=1), 0)) / 5,
        (outward_m * heading).sum(axis=1) / cells.radius_m,
        speed_mps / 20,
        moments.crowd_mps / 20,
        np.log1p(moments.time_s - moments.entered_s) / 4,
        np.log1p(moments.stopped_s) / 3,
    ]
    along, across = heading[:, None], heading[:, None, ::-1] * [1, -1]
    turned = [(moments.velocities_mps * axis).sum(axis=2) for axis in (along, across)]
    recurrent = [speeds_mps / 20, (turned[0] - speed_mps[:, None]) / 5, np.abs(turned[1]) / 5]

    octant = np.rint(np.arctan2(heading[:, 1], heading[:, 0]) * 4 / np.pi).astype(np.int64) % 8
    manner = 2 * octant + (speed_mps > 2 * MOVING_MPS)
    tiles = [
        np.floor(position_m / tile_m).astype(np.int64) @ [73856093, 19349663] for tile_m in TILES_M
    ]
    wide = [
        (tile + 83492791 * (manner + 16 * i)) % (BUCKETS - 1) + 1 for i, tile in enumerate(tiles)
    ]
    return Inputs(
        torch.from_numpy(np.stack([*wide, 0 * octant], axis=1)),  # bucket 0 is the town's own bias
        torch.tensor(np.stack(deep, axis=-1), dtype=torch.float32),
        torch.tensor(np.stack(recurrent, axis=-1), dtype=torch.float32),
        torch.tensor(np.log(kinematic_s), dtype=torch.float32),
    )


class WideDeepRecurrent(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.recurrent = nn.GRU(3, 16, batch_first=True)
        self.deep = nn.Sequential(
            nn.Linear(8 + 16, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 2),
        )

    def forward(self, inputs: Inputs, wide: nn.Embedding | None = None) -> Tensor:
        """Return the logarithms of the safe and of the typical sojourn."""
        drive = self.recurrent(inputs.recurrent)[1][0]
        correction: Tensor = self.deep(torch.cat([inputs.deep, drive], dim=1))
        if wide is not None:
            correction = correction + wide(inputs.wide).sum(dim=1)
        return inputs.log_kinematic[:, None] + correction


def loss_of(predicted: Tensor, log_true: Tensor) -> Tensor:
    """Return the pinball loss of the safe sojourn plus the typical one's percentage error."""
    short = log_true - predicted[:, 0]
    pinball = torch.maximum(QUANTILE * short, (QUANTILE - 1) * short)
    return 4 * pinball.mean() + (predicted[:, 1] - log_true).clamp(max=3).expm1().abs().mean()


class Visits:
    """Pairs moments with the sojourns that followed them, once those are known."""

    def __init__(self, seed: int) -> None:
        self._random = stream(seed, "visits")
        self._pending: dict[int, list[tuple[Moments, int]]] = {}
        self._last_s = 0.0

    def ended(self, tracks: Tracks) -> tuple[list[tuple[Moments, int]], list[float]]:
        rows, sojourns_s = [], []
        left_s = (self._last_s + tracks.now_s) / 2  # a vehicle leaves between two beacons
        self._last_s = tracks.now_s
        for visit in tracks.ended:
            seen = self._pending.pop(visit, [])
            for index in self._random.permutation(len(seen))[:SAMPLES_A_VISIT]:
                rows.append(seen[index])
                sojourns_s.append(left_s - seen[index][0].time_s[0])
        for row, visit in enumerate(tracks.visit.tolist()):
            seen = self._pending.setdefault(visit, [])
            if len(seen) == MAX_PENDING:  # a vehicle may stay for hours
                del seen[self._random.integers(len(seen))]
            seen.append((tracks.latest, row))  # type: ignore[arg-type]
        return rows, sojourns_s

    def state_dict(self) -> State:
        pending = {visit: _rows_state(rows) for visit, rows in self._pending.items()}
        return {"random": self._random, "pending": pending, "last_s": self._last_s}

    def load_state_dict(self, state: State) -> None:
        self._random, self._last_s = state["random"], state["last_s"]
        self._pending = {visit: _rows_from_state(rows) for visit, rows in state["pending"].items()}


def _rows_state(rows: list[tuple[Moments, int]]) -> list[tuple[State, int]]:
    return [(vars(moments), row) for moments, row in rows]


def _rows_from_state(rows: list[tuple[State, int]]) -> list[tuple[Moments, int]]:
    return [(Moments(**moments), row) for moments, row in rows]


def gathered(rows: list[tuple[Moments, int]]) -> Moments:
    return Moments(
        *(np.array([getattr(m, name)[row] for m, row in rows]) for name in vars(rows[0][0]))
    )


class LearnedPredictor:
    def __init__(self, seed: int = 0, path: Path | None = None) -> None:
        tensors, _ = weight_files.load(path or SHIPPED / "predictor.safetensors", "predictor")
        with torch.random.fork_rng(devices=[]):
            self._network = WideDeepRecurrent()
        self._network.load_state_dict(tensors)
        self._wide = nn.Embedding.from_pretrained(torch.zeros(BUCKETS, 2), freeze=False)
        self._optimizer = torch.optim.Adam(self._network.parameters(), lr=1e-3, fused=True)
        self._optimizer.add_param_group({"params": [self._wide.weight], "lr": 0.01})
        self._visits, self._random = Visits(seed), stream(seed, "predictor")
        self._fresh: tuple[list[tuple[Moments, int]], list[float]] = [], []
        self._memory: tuple[Inputs, Tensor] | None = None
        self._slack = np.empty(0)  # log(true / safe), of visits not yet learned from
        self._shift = 0.0
        # Sums over samples that were predicted before they were learned from.
        self.samples, self.overestimates, self.learned_error, self.kinematic_error = 0, 0, 0.0, 0.0

    def predict(self, moments: Moments, cells: Cells) -> tuple[Floats, Floats]:
        if cells.radius_m == math.inf:
            return np.full(len(moments.time_s), math.inf), np.full(len(moments.time_s), math.inf)
        safe, typical = self._logarithms(inputs_of(moments, cells))
        return np.exp(safe + self._shift), np.exp(np.maximum(typical, safe + self._shift))

    def learn(self, tracks: Tracks, cells: Cells) -> None:
        for fresh, found in zip(self._fresh, self._visits.ended(tracks), strict=True):
            fresh += found  # type: ignore[operator]
        if len(self._fresh[0]) < SAMPLES_A_STEP:
            return
        moments, true_s = gathered(self._fresh[0]), np.array(self._fresh[1])
        self._fresh, inputs = ([], []), inputs_of(moments, cells)
        self._score(
            inputs,
            true_s,
            kinematic_sojourn_s(moments.position_m, moments.velocities_mps[:, -1], cells),
        )

        log_true = torch.tensor(np.log(true_s), dtype=torch.float32)
        if self._memory:
            inputs = Inputs.join([self._memory[0], inputs]).take(slice(-MEMORY, None))
            log_true = torch.cat([self._memory[1], log_true])[-MEMORY:]
        self._memory = inputs, log_true
        for _ in range(len(true_s) // SAMPLES_A_STEP):
            rows = torch.from_numpy(self._random.integers(len(log_true), size=BATCH))
            self._optimizer.zero_grad()
            loss_of(self._network(inputs.take(rows), self._wide), log_true[rows]).backward()
            self._optimizer.step()

    def state_dict(self) -> State:
        return {
            "network": self._network.state_dict(),
            "wide": self._wide.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "visits": self._visits.state_dict(),
            "random": self._random,
            "fresh": (_rows_state(self._fresh[0]), self._fresh[1]),
            "memory": self._memory and (self._memory[0]._asdict(), self._memory[1]),
            "slack": self._slack,
            "shift": self._shift,
        }

    def load_state_dict(self, state: State) -> None:
        self._network.load_state_dict(state["network"])
        self._wide.load_state_dict(state["wide"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._visits.load_state_dict(state["visits"])
        fresh, memory = state["fresh"], state["memory"]
        self._fresh = _rows_from_state(fresh[0]), fresh[1]
        self._memory = memory and (Inputs(**memory[0]), memory[1])
        self._random, self._slack, self._shift = state["random"], state["slack"], state["shift"]

    def _logarithms(self, inputs: Inputs) -> Floats:
        with torch.no_grad():
            return np.asarray(self._network(inputs, self._wide).T, np.float64)

    def _score(self, inputs: Inputs, true_s: Floats, kinematic_s: Floats) -> None:
        """Calibrate conformally, by shifting the safe figure until it is rarely enough too long."""
        safe, typical = self._logarithms(inputs)
        slack = np.log(true_s) - safe
        self.samples += len(true_s)
        self.overestimates += int((slack < self._shift).sum())
        self.learned_error += float(np.abs(np.exp(typical) / true_s - 1).sum())
        self.kinematic_error += float(np.abs(kinematic_s / true_s - 1).sum())
        self._slack = np.append(self._slack, slack)[-CALIBRATION_WINDOW:]
        if len(self._slack) >= MIN_TO_CALIBRATE:
            self._shift = float(np.quantile(self._slack, QUANTILE))
