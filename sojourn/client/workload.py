"""A configuration's task, loaded once a process, and what it asks of each vehicle."""

from functools import cached_property

import numpy as np
import torch
from flwr.app import UserConfig

from sojourn import settings
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.radio.cells import Floats, Ints
from sojourn.seeds import stream
from sojourn.tasks import catalogue, cost
from sojourn.tasks.labels import evenness
from sojourn.tasks.prepared import PreparedTask


class Workload:
    def __init__(self, config: Config) -> None:
        self.device = _device(config.device)
        model_seed = int(stream(config.seed, "model").integers(2**32))
        self.task = PreparedTask(catalogue.load(config), model_seed)
        self.data, self.model = self.task.vehicles, self.task.model
        if "size" in config.fleet.model_fields_set and config.fleet.size != len(self.data):
            raise InputError(
                f"fleet.size is {config.fleet.size}, but the task has {len(self.data)} vehicles."
            )
        self.config = settings.load(config, {"fleet.size": len(self.data)})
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
        counts = self.task.label_counts
        return np.ones(len(self.data)) if counts is None else evenness(counts)


_loaded: list[tuple[UserConfig, Workload]] = []  # the latest only; forked workers inherit it


def load_workload(config: Config) -> Workload:
    workload = Workload(config)
    _loaded[:] = [(settings.dump(workload.config), workload)]
    return workload


def workload_of(run_config: UserConfig) -> Workload:
    if not _loaded or _loaded[0][0] != run_config:
        _loaded[:] = [(run_config, Workload(settings.load(run_config)))]
    return _loaded[0][1]


forget_workload = _loaded.clear


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
