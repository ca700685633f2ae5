"""A loaded task, with all that the server, the road and a node need of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from torch import Tensor, nn

from sojourn.client.plugins import Plugins
from sojourn.config import Config
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.privacy.budget import Budget
from sojourn.tasks.collection import Collection
from sojourn.tasks.frozen import Frozen

COLLECTED = "sojourn.collected"  # the record that brings a simulated vehicle its new data


class Workload(ABC):
    config: Config
    device: torch.device
    model: nn.Module  # its `state_dict` holds what travels
    frozen: Frozen | None = None  # the rest of the model
    metrics: Sequence[str]
    has_validation: bool
    budget: Budget | None
    ledger_name: str
    privacy_unit: str  # what one ε protects
    converted: Sequence[str] = ()  # layers that DP-SGD could not train
    notices: Sequence[str] = ()  # what the user should know about their data
    metadata: Mapping[str, str] = {}  # for the model's file
    settings_read: Sequence[str] | set[str] = ()  # the keys that the task's own code has read
    # With secret noise, these are the label counts as they were released. They cannot be redrawn.
    noised_counts: Floats | None = None
    plugins: Plugins | None = None  # the user's mods, trainer and codec
    loads_from_settings = True  # if not, a worker must be sent the loaded workload
    collection: Collection | None = None  # if the vehicles collect data as they drive
    # These have a row for each node, and hold for round 1.
    examples: Ints
    full_steps: Ints
    step_cost: Floats  # in samples of LeNet's training
    quality: Floats

    @property
    def fleet_config(self) -> Config:
        """The settings of the world in which the nodes move and send."""
        return self.config

    @cached_property
    def has_secret_noise(self) -> bool:
        """Whether simulated nodes must draw nothing from the run's seed. Real nodes never do."""
        return noise_is_secret(self.config)

    def work_for(self, examples: Ints) -> tuple[Ints, Floats]:
        """Return `full_steps` and `step_cost` for nodes that hold this many examples."""
        return self.full_steps, self.step_cost

    def full_steps_of(self, context: Context) -> int:
        return int(self.full_steps[int(context.node_config["partition-id"])])

    @abstractmethod
    def digest(self) -> bytes:
        """Return a digest of the data, and of the model as it is now."""

    @abstractmethod
    def train(self, message: Message, context: Context, random: np.random.Generator) -> RecordDict:
        """Make a node's local update on `model` in place, and return its reply's other records."""

    @abstractmethod
    def protect(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Run a local update under differential privacy. This is a Flower mod."""

    @abstractmethod
    def noise_deviation(self, budget: Budget, by_examples: bool) -> float:
        """Return the largest standard deviation that one update's noise gives a weight."""

    @abstractmethod
    def evaluate(self, on_validation: bool) -> dict[str, float]:
        """Return the scores of `model`, of which early stopping reads `loss`."""

    def saved_state(self) -> dict[str, Tensor]:
        """Return what the run's model file holds."""
        return self.model.state_dict()

    def export(self, folder: Path) -> None:  # noqa: B027
        """Write what a finished run should hold beside `model`."""


def device_of(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
