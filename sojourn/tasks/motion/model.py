"""The motion model: fixed features of a record, and a small network on them."""

import numpy as np
import torch
from torch import Tensor, nn

from sojourn.tasks.drives import NEIGHBOUR_RANGE_M
from sojourn.tasks.motion import windows

WIDTH = 64
WAVES, WAVE_LENGTHS_M = 64, (20.0, 60.0)
DEVIATION, MIN_VARIANCE, MAX_FEATURE = 0.8, 0.003, 10.0  # of the whitened motion
WAVE_HEIGHT = 0.3  # small, so that the place is learned only after what holds everywhere
TYPICAL_MISS_M = (0.75, 1.8, 3.0)  # of constant velocity, after each second


def predictor(public_inputs: Tensor) -> nn.Module:
    """Return a model that starts out as constant velocity. Its buffers come from these records."""
    features = _Features(public_inputs)
    count = features(public_inputs[:1]).shape[1]
    first, middle = nn.Linear(count, WIDTH), nn.Linear(WIDTH, WIDTH)
    last, motion = nn.Linear(WIDTH, 2 * windows.FUTURE_S), count - 2 * WAVES
    nn.init.normal_(first.weight, std=motion**-0.5)
    nn.init.normal_(middle.weight, std=WIDTH**-0.5)
    for parameter in (first.weight[:, motion:], *last.parameters()):
        nn.init.zeros_(parameter)
    return nn.Sequential(features, first, nn.ReLU(), middle, nn.ReLU(), last, _Metres())


class _Features(nn.Module):
    """Whitens a record's motion, since SGD is slow to tell its correlated columns apart.

    The place and the heading become random Fourier features (Rahimi and Recht, 2007), which need
    neither a map nor its extent.
    """

    def __init__(self, public_inputs: Tensor) -> None:
        super().__init__()
        waves = np.random.RandomState(0).standard_normal((4, WAVES))  # its numbers never change
        waves[:2] /= np.resize(WAVE_LENGTHS_M, WAVES)
        self.waves = nn.Buffer(torch.tensor(waves, dtype=torch.float32), persistent=False)
        motion = _motion(public_inputs.double())
        variances, axes = torch.linalg.eigh(motion.T.cov(correction=0))
        whitening = DEVIATION * axes / (variances + MIN_VARIANCE).sqrt() @ axes.T
        self.mean, self.whitening = nn.Buffer(motion.mean(0).float()), nn.Buffer(whitening.float())

    def forward(self, inputs: Tensor) -> Tensor:
        motion = ((_motion(inputs) - self.mean) @ self.whitening).clamp(-MAX_FEATURE, MAX_FEATURE)
        phase = (inputs[:, windows.PLACE, None] * self.waves).sum(dim=1)
        return torch.cat([motion, WAVE_HEIGHT * phase.cos(), WAVE_HEIGHT * phase.sin()], dim=1)


def _motion(inputs: Tensor) -> Tensor:
    """Return the columns of the car's and its neighbours' motion, each at a scale near 1."""
    speed, waited = inputs[:, windows.SPEED], inputs[:, windows.WAITED]
    gap, forward, sideways = inputs[:, windows.AHEAD].chunk(3, dim=1)
    counts, speeds = inputs[:, windows.AROUND].chunk(2, dim=1)
    own = speed / 5 - 1, (speed < windows.MOVING_MPS).to(speed), (speed / 2).tanh()
    past = waited / 20, (waited / 3).tanh(), (inputs[:, windows.PAST] / 2).asinh()
    ahead = (
        2 * (-gap / 15).exp(),
        ((forward - speed) / 3).asinh(),
        (forward / 2).tanh() * (gap < NEIGHBOUR_RANGE_M),
        (sideways / 2).asinh(),
        (10 * (forward - speed) / (gap + 5)).asinh(),
    )
    return torch.cat([*own, *past, *ahead, counts.log1p(), speeds / 5], dim=1)


class _Metres(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale_m = nn.Buffer(torch.tensor(TYPICAL_MISS_M)[:, None], persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (windows.FUTURE_S, 2)) * self.scale_m  # type: ignore[no-any-return]
