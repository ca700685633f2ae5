"""Save and load trained networks, as safetensors files with a label that says what they are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors import torch as torch_files
from torch import Tensor, nn

from sojourn.errors import InputError
from sojourn.storage.files import write_atomically

FORMAT = 1


def save(path: Path, kind: str, network: nn.Module, shape: Mapping[str, Any]) -> None:
    label = json.dumps({"format": FORMAT, "kind": kind, "shape": shape})
    write_atomically(path, encode(network.state_dict(), {"sojourn": label}))


def encode(state: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return a safetensors file. That format has no tied, sparse or complex128 tensors."""
    copies = {
        name: tensor.to_dense().to(
            "cpu",
            torch.complex64 if tensor.is_complex() else tensor.dtype,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        for name, tensor in state.items()
    }
    return torch_files.save(copies, metadata)


def load(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the network's tensors, and the shape that it was made with."""
    try:
        with safe_open(path, "pt") as file:
            label = json.loads((file.metadata() or {}).get("sojourn", "{}"))
            # Copied, since the last bit of a product depends on how its memory is aligned.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"Cannot read the {kind} in {path}: {error}") from None
    if (label.get("kind"), label.get("format")) != (kind, FORMAT):
        raise InputError(
            f"{path} is not a {kind} of format {FORMAT}, but: {label or 'unlabelled'}."
        )
    return tensors, label["shape"]
