"""A configuration's task, loaded once a process, and what it asks of each vehicle."""

from functools import cached_property, lru_cache

import numpy as np
import torch
from flwr.app import UserConfig
from torch import nn

from sojourn import settings
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.radio.cells import Floats, Ints
from sojourn.seeds import stream
from sojourn.tasks import catalogue, cost
from sojourn.tasks.examples import as_examples
from sojourn.tasks.labels import evenness, label_counts


class Workload:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = _device(config.device)
        self.task = catalogue.load(config)
        self.data = [as_examples(data) for data in self.task.vehicles]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(stream(config.seed, "model").integers(2**32)))
            self.model: nn.Module = self.task.model()
        self.relative_cost = cost.relative_to_lenet(self.model, self.data[0])
        self.model.to(self.device)

    @cached_property
    def examples(self) -> Ints:
        return np.array([len(data) for data in self.data])

    @cached_property
    def epoch_steps(self) -> Ints:
        return -(-self.examples // self.config.train.batch_size)

    @cached_property
    def full_steps(self) -> Ints:
        return self.config.train.epochs * self.epoch_steps

    @cached_property
    def step_samples(self) -> Floats:
        return self.examples / self.epoch_steps

    @cached_property
    def quality(self) -> Floats:
        if not self.task.classes:
            return np.ones(len(self.data))
        return evenness(np.array([label_counts(data, self.task.classes) for data in self.data]))


def workload_of(run_config: UserConfig) -> Workload:
    return _load(tuple(run_config.items()))


@lru_cache(maxsize=1)
def _load(run_config: tuple[tuple[str, settings.Scalar], ...]) -> Workload:
    return Workload(settings.load(dict(run_config)))


forget_workload = _load.cache_clear


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
