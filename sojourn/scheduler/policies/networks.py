"""The actor and the critic: an encoder over the candidates, and heads on top."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sojourn.scheduler.policies.action import PER_VEHICLE
from sojourn.scheduler.policies.features import FEATURES
from sojourn.scheduler.policies.mamba2 import Mamba2, State, rms_norm

EncoderName = Literal["mamba", "lstm", "transformer"]


@dataclass(frozen=True)
class Shape:
    encoder: EncoderName = "mamba"
    layers: int = 2
    width: int = 64


class MambaEncoder(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(layers))
        self.mixers = nn.ModuleList(Mamba2(width) for _ in range(layers))

    def forward(self, hidden: Tensor, states: list[State] | None) -> tuple[Tensor, list[State]]:
        after = []
        for index, (norm, mixer) in enumerate(zip(self.norms, self.mixers, strict=True)):
            change, state = mixer(rms_norm(norm, hidden), states[index] if states else None)
            hidden = hidden + change
            after.append(state)
        return hidden, after


class TransformerEncoder(nn.Module):
    """Causal, like the others. Its state is all that it has read."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, hidden: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        whole = hidden if earlier is None else torch.cat([earlier, hidden], dim=1)
        mask = nn.Transformer.generate_square_subsequent_mask(whole.shape[1], whole.device)
        return self.layers(whole, mask, is_causal=True)[:, -hidden.shape[1] :], whole


def encoder(shape: Shape) -> nn.Module:
    if shape.encoder == "lstm":
        return nn.LSTM(shape.width, shape.width, shape.layers, batch_first=True)
    kind = MambaEncoder if shape.encoder == "mamba" else TransformerEncoder
    return kind(shape.layers, shape.width)


class Network(nn.Module):
    """For each candidate: its own outputs, and a vote on one number for the whole offer."""

    def __init__(self, shape: Shape, per_vehicle: int = PER_VEHICLE) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.embed = nn.Sequential(nn.Linear(FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.encoder = encoder(shape)
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1 + per_vehicle)
        )

    def forward(self, features: Tensor, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        hidden, state = self.encoder(self.embed(features), state)
        outputs = self.head(hidden)
        return outputs[..., 0], outputs[..., 1:], state


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread, so that a decision does not depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
