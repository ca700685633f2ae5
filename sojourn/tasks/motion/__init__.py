"""`task.name=motion`: each vehicle learns from its own drives where it will be in the next 3 s."""

import json
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.tasks.drives import History
from sojourn.tasks.motion import windows
from sojourn.tasks.motion.model import predictor
from sojourn.tasks.task import BuiltInTask

SMOOTHING_M = 0.1  # the loss is a distance, whose gradient would otherwise jump at zero


def build(config: Config, history: History) -> BuiltInTask:
    if config.task.model:
        raise InputError("task.model does not apply to motion, which has a model of its own.")
    if not any(abs(drive.velocity_mps).max() > windows.MOVING_MPS for drive in history.public):
        raise InputError("The task motion needs traffic that moves. Set traffic.source.")
    public = np.vstack([windows.records(drive)[0] for drive in history.public])
    trips = [len({drive.trip for drive in part}) for part in (history.test, history.validation)]
    return BuiltInTask(
        model=partial(predictor, torch.from_numpy(public)),
        collect=windows.records,
        loss=smooth_distance_m,
        metrics={
            "ade_m": ade_m,
            "fde_m": fde_m,
            "constant_velocity_fde_m": constant_velocity_fde_m,
        },
        notices=[
            f"Of the traffic's trips, {trips[0]} are public test data and {trips[1]} are public "
            "validation data. No vehicle trains on them."
        ],
        metadata={"inputs": json.dumps(windows.COLUMN_NAMES)},
    )


def smooth_distance_m(outputs: Tensor, targets: Tensor) -> Tensor:
    return ((outputs - targets).square().sum(dim=-1) + SMOOTHING_M**2).sqrt().mean()


def ade_m(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the average displacement error, over 1, 2 and 3 s."""
    return (outputs - targets).norm(dim=-1).mean()  # type: ignore[no-any-return]


def fde_m(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the final displacement error, at 3 s."""
    return ade_m(outputs[:, -1], targets[:, -1])


def constant_velocity_fde_m(outputs: Tensor, targets: Tensor) -> Tensor:
    return fde_m(torch.zeros_like(targets), targets)
