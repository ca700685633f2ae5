"""A configuration's task, loaded once a process, and what it asks of each vehicle."""

import copy
import math
from functools import cached_property

import numpy as np
import torch
from flwr.app import UserConfig

from sojourn import settings
from sojourn.client import shipment
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.plugins import describe
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import noisy_histogram
from sojourn.privacy.noise import SeededNoise
from sojourn.radio.cells import Floats, Ints
from sojourn.seeds import stream
from sojourn.tasks import catalogue, cost
from sojourn.tasks.labels import evenness
from sojourn.tasks.prepared import PreparedTask
from sojourn.tasks.tuning import tune

TURN_SLACK = 1.1  # over a fair share of turns, for lost updates and vehicles that are seldom near


class Workload:
    def __init__(self, config: Config) -> None:
        self.device = device_of(config.device)
        model_seed = int(stream(config.seed, "model").integers(2**32))
        self.task = PreparedTask(catalogue.load(config), model_seed)
        self.data, self.model = self.task.vehicles, self.task.model
        if "size" in config.fleet.model_fields_set and config.fleet.size != len(self.data):
            raise InputError(
                f"fleet.size is {config.fleet.size}, but the task has {len(self.data)} vehicles."
            )
        self.config = settings.load(config, {"fleet.size": len(self.data)})
        self.converted = self._make_private() if config.privacy.enabled else []
        self.relative_cost = cost.relative_to_lenet(self.model, self.data[0])
        inputs, targets = self.task.test.batch(np.arange(4) % len(self.task.test))
        fuse = self.device.type == "cpu" and not config.privacy.enabled
        tune(self.model, lambda model: self.task.loss(model(inputs), targets), fuse)
        self.model.to(self.device)

    @cached_property
    def examples(self) -> Ints:
        return np.array([len(data) for data in self.data])

    @cached_property
    def epoch_steps(self) -> Ints:
        sizes = self.examples
        if self.config.privacy.enabled:  # one sample rate for all, and so one calibration
            sizes = np.full(len(sizes), round(sizes.mean()))
        return -(-sizes // self.config.train.batch_size)

    @cached_property
    def budget(self) -> Budget | None:
        config, privacy = self.config, self.config.privacy
        if not privacy.enabled:
            return None
        fair_share = config.rounds * config.round.vehicles / config.fleet.size
        turns = privacy.turns or min(config.rounds, math.ceil(TURN_SLACK * fair_share))
        steps, rate = turns * int(self.full_steps[0]), 1 / int(self.epoch_steps[0])
        return Budget.calibrate(
            privacy.epsilon, privacy.delta, rate, steps, bool(self.task.classes)
        )

    @cached_property
    def full_steps(self) -> Ints:
        return self.config.train.epochs * self.epoch_steps

    @cached_property
    def step_cost(self) -> Floats:
        """In samples of LeNet's training."""
        slowdown = self.config.fleet.private_slowdown if self.config.privacy.enabled else 1.0
        return self.examples / self.epoch_steps * self.relative_cost * slowdown

    @cached_property
    def quality(self) -> Floats:
        counts = self.task.label_counts
        if counts is None:
            return np.ones(len(self.data))
        if not self.budget:
            return evenness(counts)
        noises = map(SeededNoise, map(self.histogram_stream, range(len(counts))))
        pairs = zip(counts, noises, strict=True)
        return evenness(
            np.array([noisy_histogram(row, self.budget, noise) for row, noise in pairs])
        )

    def histogram_stream(self, vehicle: int) -> np.random.Generator:
        """Beacon and ledger both draw from this, so that a histogram is released only once."""
        return stream(self.config.seed, "histogram", vehicle)

    def _make_private(self) -> list[str]:
        from sojourn.privacy import clipping, conversion  # Opacus takes a second to import

        inputs, targets = self.task.test.batch(np.arange(3) % len(self.task.test))
        try:
            with torch.random.fork_rng(devices=[]):
                converted = conversion.convert(self.model)
                conversion.check(self.model)
                trial = copy.deepcopy(self.model)
                if conversion.mixes_samples(trial, inputs):
                    raise ValueError("one sample's output depends on the others in its batch")
                clipping.clipped_sum(trial, self.task.loss, inputs, targets, 1.0)
        except Exception as error:
            raise InputError(
                f"DP-SGD cannot train this task ({describe(error)}). "
                "Change its model, or set privacy.enabled=false."
            ) from error
        return converted


_loaded: list[tuple[UserConfig, Workload]] = []  # the latest only; forked workers inherit it


def load_workload(config: Config) -> Workload:
    workload = Workload(config)
    _loaded[:] = [(settings.dump(workload.config), workload)]
    return workload


def workload_of(run_config: UserConfig) -> Workload:
    if not _loaded or _loaded[0][0] != run_config:
        workload = shipment.fetch(run_config) or Workload(settings.load(run_config))
        _loaded[:] = [(run_config, workload)]
    return _loaded[0][1]


forget_workload = _loaded.clear


def device_of(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
