"""What both learners share. One network serves every vehicle, so it fits a cell of any size."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sojourn.radio import noma
from sojourn.radio.edge import SLOT_S, USUAL_BITS, Observation, Seen
from sojourn.radio.episodes import Policy, Scenario
from sojourn.radio.noma import Allocation

FEATURES = 17
CHOICES = 3
POWER_RANGE_DB = 30.0
LEAN = 2.5  # of the ratio's logit
HARMLESS_LEAK = 30.0  # about the interference that an RSU hears in any case, over its noise
TARGET_UPDATE_RATE = 0.05


@dataclass(frozen=True)
class Size:
    width: int = 64  # of the two dense layers
    memory: int = 32  # of DRQN's LSTM
    memory_layers: int = 1
    discount: float = 0.85


SIZES = {"small": Size(), "paper": Size(128, 64, 2, 0.99)}


class Experience(NamedTuple):
    """Episodes of single cells, as (episodes, slots, seats, ...). `seen` has one more slot."""

    seen: Tensor
    choice: Tensor
    credit: Tensor

    def after(self, earlier: "Experience | None", max_episodes: int) -> Self:
        """Append these episodes to a replay buffer, which keeps only the latest."""
        pairs = zip(earlier, self, strict=True) if earlier else zip(self)
        return type(self)(*(torch.cat(pair)[-max_episodes:] for pair in pairs))


class Forecast(NamedTuple):
    """An allocation, and what its RSU can expect of it, differentiable in the choices."""

    channel: Tensor
    power: Tensor
    offload: Tensor
    sinr: Tensor
    local_s: Tensor
    remote_s: Tensor

    def allocation(self) -> noma.Allocation:
        return noma.Allocation(*(part.detach().numpy() for part in self[:3]))


def decode(seen: Tensor, choice: Tensor) -> Forecast:
    """Turn three choices in [-1, 1] for each vehicle into NOMA groups, powers and offloading.

    They are whether it sends (if positive), its power, and how far its offloading ratio leans from
    the one at which vehicle and RSU would finish together. Senders are dealt to the sub-channels by
    received power, so the first two also choose the groups.
    """
    column, (sending, level, lean) = seen.clamp(min=1e-3).unbind(-1), choice.unbind(-1)
    sends = (seen[..., Seen.TASKS] > 0) & (sending > 0)
    power = 10 ** ((level - 1) * POWER_RANGE_DB / 20)
    received = column[Seen.SNR] / column[Seen.NOISE_RISE] * power * sends
    channels = seen[..., Seen.CHANNELS].numpy().astype(np.int64)
    channel = torch.from_numpy(noma.deal(received.detach().numpy(), sends.numpy(), channels))

    mates = channel[..., None] == channel[..., None, :]
    mates.diagonal(dim1=-2, dim2=-1).fill_(False)
    left = torch.where(received[..., None, :] < received[..., None], 1.0, noma.Receiver.residual)
    sinr = received / (1 + ((mates * left) @ received[..., None])[..., 0])
    upload_s = column[Seen.BITS] / (column[Seen.WIDTH_HZ] * torch.log2(1 + sinr) + 1e3)
    whole_s = column[Seen.CYCLES] / column[Seen.CPU_HZ]
    offload = sends * torch.sigmoid(torch.log(whole_s / upload_s) + LEAN * lean)
    edge_s = (offload * column[Seen.CYCLES]).sum(dim=-1, keepdim=True) / column[Seen.UNIT_HZ]
    remote_s = offload * upload_s + edge_s * sends
    return Forecast(channel, power, offload, sinr, (1 - offload) * whole_s, remote_s)


def nuisance(seen: Tensor, channel: Tensor, power: Tensor) -> Tensor:
    """Return the harm that each sender does to other cells, which its own reward leaves out."""
    return torch.log1p(seen[..., Seen.LEAK] * power * (channel >= 0) / HARMLESS_LEAK)


def features(seen: Tensor) -> Tensor:
    """Describe each vehicle, and its rank in its cell, in numbers of about unit size."""
    column, safe = seen.unbind(-1), seen.clamp(min=1e-3).unbind(-1)
    busy, snr = column[Seen.TASKS] > 0, safe[Seen.SNR]
    local_s = column[Seen.CYCLES] / safe[Seen.CPU_HZ]
    cell_cycles = column[Seen.CYCLES].sum(dim=-1, keepdim=True)
    efficiency = torch.log2(1 + snr / safe[Seen.NOISE_RISE])
    parts = [
        busy,
        column[Seen.NEW],
        column[Seen.TASKS] / 2,
        column[Seen.AGE_S] / SLOT_S,
        column[Seen.BITS] / USUAL_BITS,
        local_s / SLOT_S,
        2 * column[Seen.CPU_HZ] / 1e9 - 2,
        column[Seen.BATTERY],
        snr.log10() / 1.5 - 2,
        safe[Seen.NOISE_RISE].log10(),
        safe[Seen.LEAK].log10() - 1,
        torch.log1p(column[Seen.BITS] / (safe[Seen.WIDTH_HZ] * efficiency + 1) / SLOT_S),
        cell_cycles / safe[Seen.UNIT_HZ] / SLOT_S,
        busy.sum(dim=-1, keepdim=True) / safe[Seen.CHANNELS] - 2,
        *(
            _rank(values, busy) / safe[Seen.CHANNELS] - 1
            for values in (snr, snr / safe[Seen.LEAK], local_s)
        ),
    ]
    return torch.stack(parts, dim=-1).clamp(-8, 8) * column[Seen.PRESENT][..., None]


def _rank(values: Tensor, busy: Tensor) -> Tensor:
    """Count, for each vehicle, the busy vehicles of its cell that have a larger value."""
    return ((values[..., None, :] > values[..., None]) & busy[..., None, :]).sum(dim=-1)


def dense(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, outputs),
    )


class Agent(nn.Module, ABC):
    SENDER_PRICE = 0.0  # for what a sender costs its own cell, where the learner cannot see that

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        # These shift all of the agent's choices, and are few enough to be learned under noise.
        self.offsets = nn.ParameterDict({"choice": torch.zeros(CHOICES)})

    @abstractmethod
    def chooser(self, explore: bool) -> Callable[[Tensor], Tensor]:
        """Return a function from features to choices, to be called in each slot of an episode."""

    @abstractmethod
    def loss(self, replay: Experience, inputs: Tensor, target: Self) -> Tensor:
        """Return the loss on a random batch. `inputs` are the features of `replay.seen`."""

    def policy(self, explore: bool = False, made: list[Tensor] | None = None) -> Policy:
        choose = self.chooser(explore)

        @torch.no_grad()
        def act(observation: Observation) -> Allocation:
            seen = torch.from_numpy(observation)
            choice = choose(features(seen))
            if made is not None:
                made.append(choice)
            return decode(seen, choice).allocation()

        return act

    def explore(
        self,
        scenario: Scenario,
        units: slice,
        episodes: int,
        price: float,
        random: np.random.Generator,
    ) -> tuple[Experience, float]:
        """Return these RSUs' experience and mean reward, with all RSUs on the same policy."""
        made: list[Tensor] = []
        played = scenario.play(self.policy(True, made), scenario.train, episodes, random)
        choices = torch.stack(made, 2).numpy()
        parts = played.seen, choices, played.service.credit, *played.allocation[:2]
        seen, choice, credit, channel, power = (
            torch.tensor(part[:, units], dtype=torch.float32).flatten(0, 1) for part in parts
        )
        harm = nuisance(seen[:, :-1], channel, power)
        credit -= price * harm + self.SENDER_PRICE * (channel >= 0)
        return Experience(seen, choice, credit), float(played.service.reward[:, units].mean())

    def learn(
        self, replay: Experience, updates: int, learning_rate: float, only_offsets: bool
    ) -> None:
        """Train on the replay buffer, with a new target network since the model has changed."""
        target, inputs = copy.deepcopy(self).requires_grad_(False), features(replay.seen)
        trained = (self.offsets if only_offsets else self).parameters()
        optimizer = torch.optim.Adam(trained, learning_rate, fused=True)
        behind, ahead = ([p.detach() for p in each.parameters()] for each in (target, self))
        for _ in range(updates):
            optimizer.zero_grad()
            self.loss(replay, inputs, target).backward()
            optimizer.step()
            torch._foreach_lerp_(behind, ahead, TARGET_UPDATE_RATE)
