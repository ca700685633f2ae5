"""A replay buffer of the scheduler's decisions, which are drawn as padded batches."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sojourn.numerics import Floats
from sojourn.scheduler.policies.learned import Action
from sojourn.scheduler.policies.networks import Network


@dataclass(eq=False)
class Decision:
    tokens: Tensor  # the round's opening offer, if this is a later one, and then its own
    action: Action
    # Summed over the rounds that closed before the next decision: worth, lost share, unfairness.
    outcome: Floats = field(default_factory=lambda: np.zeros(3))
    rounds: int = 0
    following: "Decision | None" = None


class Replay:
    def __init__(self, random: np.random.Generator, capacity: int = 30_000) -> None:
        self.decisions: deque[Decision] = deque(maxlen=capacity)
        self._random = random

    def draw(self, count: int) -> list[Decision]:
        return [self.decisions[i] for i in self._random.integers(len(self.decisions), size=count)]


def outputs(network: Network, decisions: list[Decision]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each offer's vote, all offers' per-vehicle outputs, and the offer of each output."""
    device = next(network.parameters()).device
    tokens = pad_sequence([decision.tokens for decision in decisions], batch_first=True)
    ends = torch.tensor([len(decision.tokens) for decision in decisions])
    counts = torch.tensor([len(decision.action.vehicles) for decision in decisions])
    place = torch.arange(tokens.shape[1])
    own = ((place < ends[:, None]) & (place >= (ends - counts)[:, None])).to(device)
    votes, per_vehicle, _ = network(tokens.to(device))
    return (votes * own).sum(dim=1) / own.sum(dim=1), per_vehicle[own], own.nonzero()[:, 0]
