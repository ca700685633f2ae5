"""The network of Flower's niid_bench baseline: a LeNet without padding, on pixels in [0, 1]."""

from dataclasses import replace

from torch import nn

from sojourn import Config, Task
from sojourn.tasks import datasets, factory


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(),
        nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    )  # fmt: skip


def build(config: Config) -> Task:
    data = datasets.fashion_mnist(config.task)
    train, test = (replace(part, pixels=(0.0, 1.0)) for part in (data.train, data.test))
    return replace(factory.federate(replace(data, train=train, test=test), config), model=network)
