"""Standardise data in raw units inside the model, which then takes and gives the user's units."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sojourn.tasks.models import MIN_IMAGE_SIDE, is_image
from sojourn.tasks.task import Rows

MAX_DEVIATIONS = 10.0  # the public rows may lack an outlier or a rare value that a vehicle has
MAX_VALUES = 2**24  # that the statistics are taken on
MIN_PIXEL_RANGE = 0.25  # that the median pixel covers, as a share of the image's whole range

Statistics = tuple[NDArray[Any], NDArray[Any]]  # means and deviations


class _Scale(nn.Module):
    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        mean, deviation = statistics
        # What never varies in public may do so in private, and then its size is the best guess.
        is_steady = deviation <= np.finfo(np.float32).eps * np.abs(mean)
        deviation = np.where(is_steady, np.maximum(np.abs(mean), 1), deviation)
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32))
        self.deviation = nn.Buffer(torch.tensor(deviation, dtype=torch.float32))


class Standardise(_Scale):
    """The model's first layer, which takes raw inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean) / self.deviation).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)


class ToUnits(_Scale):
    """The model's last layer, which gives numbers in the targets' units."""

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.deviation + self.mean


class StandardisedError(_Scale):
    """The mean squared error in deviations, so that no rate or clip depends on the units."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((outputs - targets.reshape(outputs.shape)) / self.deviation).square().mean()


def on_raw_inputs(make: Callable[[], nn.Module], statistics: Statistics) -> nn.Module:
    return nn.Sequential(Standardise(statistics), *make().children())


def in_units(make: Callable[[], nn.Module], statistics: Statistics) -> nn.Module:
    return nn.Sequential(*make().children(), ToUnits(statistics))


def input_statistics(public: Sequence[Rows]) -> Statistics:
    """Return each feature's mean and deviation. Pixels share theirs, or corners would glare."""
    inputs = _sample(public)
    if not are_pixels(inputs):
        return inputs.mean(axis=0), inputs.std(axis=0)
    if inputs.ndim == 2:
        return inputs.mean(axis=0), np.full(inputs.shape[1], np.sqrt(inputs.var(axis=0).mean()))
    return inputs.mean(axis=(0, 2, 3))[:, None, None], inputs.std(axis=(0, 2, 3))[:, None, None]


def target_statistics(public: Sequence[Rows]) -> Statistics:
    targets = torch.cat([rows.all_targets() for rows in public]).double().numpy()
    return np.atleast_1d(targets.mean(axis=0)), np.atleast_1d(targets.std(axis=0))


def pixel_scale(public: Sequence[Rows]) -> tuple[float, float] | None:
    """Return what turns images into shares of white, or None if they are normalised already."""
    inputs = _sample(public)
    return None if inputs.min() < 0 else (0.0, 1 / 255 if inputs.max() > 1 else 1.0)


def are_pixels(inputs: NDArray[Any]) -> bool:
    """Tell images, even flattened ones, from tables and from windows of several sensors."""
    if inputs.ndim == 2:
        areas = [
            inputs.shape[1] // channels for channels in (1, 3) if not inputs.shape[1] % channels
        ]
        if not any(math.isqrt(area) ** 2 == area >= MIN_IMAGE_SIDE**2 for area in areas):
            return False
    elif not is_image(inputs.shape[1:]):
        return False
    channels = inputs.shape[1] if inputs.ndim == 4 else 1
    low, high = (
        each.reshape(channels, -1).astype(np.float64) for each in (inputs.min(0), inputs.max(0))
    )
    whole = high.max(axis=1) - low.min(axis=1)
    return bool((np.median(high - low, axis=1) >= MIN_PIXEL_RANGE * whole).all())


def _sample(public: Sequence[Rows]) -> NDArray[Any]:
    step = math.ceil(sum(map(len, public)) * public[0].inputs[0].numel() / MAX_VALUES)
    return torch.cat([part.inputs[part.rows[::step]] for part in public]).double().numpy()
