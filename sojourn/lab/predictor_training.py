"""Trains the sojourn predictor on how vehicles drive in general, before any run begins."""

from pathlib import Path

import numpy as np
import torch

from sojourn.config import Config
from sojourn.lab import worlds
from sojourn.lab.dry_run import DryBackend
from sojourn.numerics import stream
from sojourn.protocol.fleet import Beacons
from sojourn.scheduler.prediction import wdr
from sojourn.scheduler.prediction.predictor import Tracks
from sojourn.simulation import MobileGrid
from sojourn.storage import weight_files

WATCH_S, BATCH = 500.0, 512


def train_predictor(base: Config, path: Path, roads: int, steps: int) -> None:
    random = stream(base.seed, "predictor training")
    samples = [found for _ in range(roads) if (found := _watch(base, random))]
    inputs = wdr.Inputs.join([part for part, _ in samples])
    log_true = torch.cat([part for _, part in samples])
    torch.manual_seed(base.seed)
    network = wdr.WideDeepRecurrent()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(log_true), (BATCH,))
        optimizer.zero_grad()
        loss = wdr.loss_of(network(inputs.take(rows)), log_true[rows])
        loss.backward()
        optimizer.step()
        schedule.step()
    weight_files.save(path, "predictor", network, {})


def _watch(base: Config, random: np.random.Generator) -> tuple[wdr.Inputs, torch.Tensor] | None:
    config, cost = worlds.draw(base, random)
    tracks, visits, rows, sojourns_s = Tracks(), wdr.Visits(config.seed), [], []

    def hear(beacons: Beacons) -> None:
        tracks.hear(beacons)
        new_rows, new_sojourns_s = visits.ended(tracks)
        rows.extend(new_rows)
        sojourns_s.extend(new_sojourns_s)

    with MobileGrid(None, config, min_vehicles=0, backend=DryBackend(cost)) as grid:
        grid.listen(hear)
        grid.sleep(WATCH_S)
    if not rows:
        return None
    return wdr.inputs_of(wdr.gathered(rows), grid.cells), torch.tensor(sojourns_s).log().float()
