"""Two tasks as a user would write them, with no rate, no optimizer and no validation data."""

import numpy as np
import torch
from torch import nn

from sojourn import Config, Task
from sojourn.tasks import datasets, partition


def tabular(config: Config) -> Task:
    """Predict a car's traction power from six made-up signals. Cars differ in mass and route."""
    random = np.random.default_rng(config.seed)

    def drive(rows: int, mass_t: float, pace_mps: float) -> tuple[np.ndarray, np.ndarray]:
        speed = abs(random.normal(pace_mps, 6, rows))
        acceleration, slope, wind, cold = random.normal(0, [0.6, 0.03, 4, 1], (rows, 4)).T
        force_kn = mass_t * (acceleration + 9.81 * (slope + 0.01)) + 4e-4 * (speed + wind) ** 2
        power_kw = np.maximum(force_kn * speed, 0.3 * force_kn * speed) + 2 * abs(cold)
        signals = speed / 8 - 2, acceleration / 0.6, slope / 0.03, wind / 4, cold
        inputs = np.column_stack([*signals, np.full(rows, 3 * mass_t - 5)])
        return inputs, (power_kw + random.normal(0, 3, rows))[:, None] / 10

    cars = [(random.uniform(1.1, 2.3), random.uniform(8, 25)) for _ in range(200)]
    test = tuple(map(np.vstack, zip(*(drive(20, *car) for car in cars[100:]), strict=True)))
    return Task(
        model=lambda: nn.Sequential(
            nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        ),
        vehicles=[drive(random.integers(50, 350), *car) for car in cars[:100]],
        test=test,
    )


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(56, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(images.reshape(-1, 14, 56))[0][:, -1])


def lstm(config: Config) -> Task:
    """Read the built-in sample of Fashion-MNIST as a sequence, two rows at a time."""
    splits = datasets.fashion_mnist_sample(config.task)
    random, labels = np.random.default_rng(config.seed), splits.train.all_targets().numpy()
    shares = partition.dirichlet(labels, 100, 0.5, random)
    return Task(
        RowReader, [splits.train.subset(rows).tensors() for rows in shares], splits.test.tensors()
    )
