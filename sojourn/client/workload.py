"""A configuration's task, loaded: what the server, the road and a node each need of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from torch import nn

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.privacy.budget import Budget
from sojourn.radio.cells import Floats, Ints


class Workload(ABC):
    config: Config
    device: torch.device
    model: nn.Module  # what is federated
    metrics: Sequence[str]
    has_validation: bool
    budget: Budget | None
    ledger_name: str
    converted: Sequence[str] = ()  # layers that DP-SGD could not train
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


def device_of(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs.")
    return device
