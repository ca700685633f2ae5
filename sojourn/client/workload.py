"""A configuration's task, loaded: what the server, the road and a node each need of it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from torch import nn

from sojourn.client.multiplex import is_simulated
from sojourn.config import Config
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import Vault


class Workload(ABC):
    config: Config
    device: torch.device
    model: nn.Module  # what is federated
    metrics: Sequence[str]
    has_validation: bool
    budget: Budget | None
    ledger_name: str
    privacy_unit: str  # what one ε protects
    converted: Sequence[str] = ()  # layers that DP-SGD could not train
    notices: Sequence[str] = ()  # what the user should know about their data
    settings_read: Collection[str] = ()  # by the code that made the task
    # With secret noise, each vehicle's label counts as they were released. They cannot be redrawn.
    noised_counts: Floats | None = None
    loads_from_settings = True  # or else a worker must be handed it
    # These have a row for each node.
    examples: Ints
    full_steps: Ints
    step_cost: Floats  # in samples of LeNet's training
    quality: Floats

    @property
    def fleet_config(self) -> Config:
        """The world in which its nodes move and send."""
        return self.config

    def enrol(self, node: int, vault: Vault) -> None:
        """Open a simulated node's ledger, if the run is private."""
        if self.budget:
            counts = self.noised_counts
            histogram = None if counts is None else np.maximum(counts[node], 0).tolist()
            Ledger(vault, self.ledger_name).enrol(self.budget, int(self.examples[node]), histogram)

    @abstractmethod
    def digest(self) -> bytes:
        """Of its data, and of its model as it is now."""

    @abstractmethod
    def train(
        self, message: Message, context: Context, random: np.random.Generator
    ) -> dict[str, Any]:
        """A node's turn, on `model` in place. Returns the reply's metrics."""

    @abstractmethod
    def protect(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """The mod around a private turn."""

    @abstractmethod
    def noise_deviation(self, budget: Budget, by_examples: bool) -> float:
        """The most that a private turn's noise gives a weight."""

    @abstractmethod
    def evaluate(self, on_validation: bool) -> dict[str, float]:
        """Scores `model`. Early stopping reads `loss`."""

    def export(self, folder: Path) -> None:  # noqa: B027
        """Write what a finished run should hold beside `model`."""


def needs_secret_noise(config: Config, context: Context) -> bool:
    """Whether a node must draw nothing from the run's seed. A real node never does."""
    return not is_simulated(context) or noise_is_secret(config)


def device_of(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
