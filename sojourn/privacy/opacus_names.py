"""The names of weights in Opacus's recurrent and attention layers, which release 0.3 trained."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

RENAMED = (nn.LSTM, nn.GRU, nn.MultiheadAttention)


def to_torchs(state: Mapping[str, Tensor], layers: Iterable[str]) -> dict[str, Tensor]:
    """Return the state with torch's own names in these layers, wherever they have Opacus's."""
    found = dict(state)
    for prefix in (f"{layer}." for layer in layers):
        # A recurrent layer has each weight twice, and once under torch's name.
        copy = re.compile(re.escape(prefix) + r"l\d+(_reverse)?\.[ih]h\.(weight|bias)")
        found = {name: tensor for name, tensor in found.items() if not copy.fullmatch(name)}
        if f"{prefix}qlinear.weight" in found:
            _join_projections(found, prefix)
    return found


def _join_projections(state: dict[str, Tensor], prefix: str) -> None:
    weights = {f"{prefix}{x}_proj_weight": state.pop(f"{prefix}{x}linear.weight") for x in "qkv"}
    are_alike = len({weight.shape for weight in weights.values()}) == 1
    state |= {f"{prefix}in_proj_weight": torch.cat([*weights.values()])} if are_alike else weights
    if f"{prefix}qlinear.bias" in state:
        biases = [state.pop(f"{prefix}{x}linear.bias") for x in "qkv"]
        state[f"{prefix}in_proj_bias"] = torch.cat(biases)
    for x in "kv":
        if (bias := state.pop(f"{prefix}seq_bias_{x}.bias", None)) is not None:
            state[f"{prefix}bias_{x}"] = bias.reshape(1, 1, -1)
