"""The networks of the actor and the critic: an encoder over the candidates, and heads on top."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sojourn.config.plugins import describe

FEATURES, PER_VEHICLE = 32, 4  # the numbers that an actor reads and writes for each candidate
CHUNK = 32
_MIN_LOG_DECAY = -30.0  # smaller factors change nothing, and their products are slow denormals


class State(NamedTuple):
    recent: Tensor  # (batch, d_conv − 1, channels): the inputs that the convolution still needs
    memory: Tensor  # (batch, heads, d_state, headdim)


class Mamba2(nn.Module):
    """The Mamba-2 block (Dao and Gu, 2024), with the parameters of `mamba_ssm.Mamba2`."""

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2, headdim: int = 64
    ) -> None:
        super().__init__()
        self.inner, self.d_state = expand * d_model, d_state
        self.heads, channels = self.inner // headdim, self.inner + 2 * d_state
        self.in_proj = nn.Linear(d_model, self.inner + channels + self.heads, bias=False)
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels)
        step = torch.empty(self.heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())
        self.A_log = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(self.heads))
        self.norm = nn.RMSNorm(self.inner, eps=1e-5)
        self.out_proj = nn.Linear(self.inner, d_model, bias=False)

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Inputs are (batch, length, d_model). Given a state, they continue its sequence."""
        batch, length, _ = inputs.shape
        channels, taps = self.conv1d.in_channels, self.conv1d.weight[:, 0].T.contiguous()
        gate, mixed, step = self.in_proj(inputs).split([self.inner, channels, self.heads], dim=-1)
        recent, memory = state or (
            inputs.new_zeros(batch, len(taps) - 1, channels),
            inputs.new_zeros(batch, self.heads, self.d_state, self.inner // self.heads),
        )
        history = torch.cat([recent, mixed], dim=1)
        mixed = torch.addcmul(self.conv1d.bias, history[:, :length], taps[0])  # type: ignore[arg-type]
        for shift in range(1, len(taps)):
            mixed.addcmul_(history[:, shift : shift + length], taps[shift])
        x, b, c = functional.silu(mixed).split([self.inner, self.d_state, self.d_state], dim=-1)
        x, step = x.unflatten(-1, (self.heads, -1)), functional.softplus(step + self.dt_bias)

        scan = _step if length == 1 else _fused_scan if x.is_cuda and _has_kernels() else _scan
        y, memory = scan(x, step, -self.A_log.exp(), b, c, memory)
        y = torch.addcmul(y, x, self.D[:, None]).flatten(2) * functional.silu(gate)
        return self.out_proj(rms_norm(self.norm, y)), State(history[:, length:], memory)


def rms_norm(norm: Any, values: Tensor) -> Tensor:
    """Apply an RMSNorm layer, in fewer passes over the values than its own call makes on a CPU."""
    length = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    scale = torch.rsqrt(length.square() / values.shape[-1] + norm.eps)
    return torch.mul(values * scale, norm.weight)


def _step(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the recurrence for one input, in a time that does not depend on what came before."""
    step = step[:, 0, :, None, None]
    memory = memory * (step * rate[:, None, None]).exp() + step * b[..., None] * x[:, 0, :, None]
    return (c[:, None] @ memory).transpose(1, 2), memory


def _scan(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Scan by matrix products within each chunk, and by the recurrence only between chunks."""
    length = x.shape[1]

    def chunked(values: Tensor) -> Tensor:
        if short := -length % CHUNK:  # a step of zero leaves the memory as it is
            values = torch.cat([values, values.new_zeros(len(values), short, *values.shape[2:])], 1)
        return values.reshape(len(values), -1, CHUNK, *values.shape[2:])

    # (batch, chunks, heads, CHUNK, ...) from here on
    x, step = chunked(x).transpose(2, 3).contiguous(), chunked(step).transpose(2, 3).contiguous()
    b, c = chunked(b)[:, :, None], chunked(c)[:, :, None]
    elapsed = (step * rate[:, None]).cumsum(dim=-1)
    carried = _decay(elapsed[..., :, None] - elapsed[..., None, :]) * step[..., None, :]
    y = ((c @ b.mT).tril() * carried) @ x

    added, kept = (b * carried[..., -1, :, None]).mT @ x, _decay(elapsed[..., None])
    entering = []
    for chunk_added, chunk_kept in zip(added.unbind(1), kept[..., -1:, :].unbind(1), strict=True):
        entering.append(memory)
        memory = torch.addcmul(chunk_added, memory, chunk_kept)
    y += (c * kept) @ torch.stack(entering, dim=1)
    return y.transpose(2, 3).flatten(1, 2)[:, :length], memory


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(_MIN_LOG_DECAY, 0).exp()


@cache
def _has_kernels() -> bool:
    """Say whether mamba-ssm imports. A build for another torch or CUDA fails in many ways."""
    try:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined  # noqa: F401
    except (Exception, SystemExit) as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "mamba_ssm"):
            logging.getLogger("flwr.sojourn").warning(
                "mamba-ssm does not import (%s), so the scan runs in PyTorch.", describe(error)
            )
        return False
    return True


def _fused_scan(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined  # needs CUDA

    y, memory = mamba_chunk_scan_combined(
        *(x, step, rate, b[:, :, None], c[:, :, None], 2 * CHUNK),
        initial_states=memory.mT.contiguous(),
        return_final_states=True,
    )
    return y, memory.mT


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
    """This encoder is causal like the others, and its state is all that it has read."""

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
    """Gives each candidate its own outputs, and a vote on one number for the whole offer."""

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
