"""A run's whole state in one file, which is replaced in a single step."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from sojourn import snapshot
from sojourn.errors import InputError
from sojourn.files import write_atomically

FORMAT = 1


def write(path: Path, owner: Any) -> None:
    writer = snapshot.Writer()
    state = json.dumps({"format": FORMAT, "state": writer.state(owner)}).encode()
    parts: dict[str, bytes | bytearray] = {"state": state, "blob": writer.blob}
    write_atomically(
        path, save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})
    )


def restore(path: Path, owner: Any) -> None:
    try:
        parts = load(path.read_bytes())
        stored = json.loads(parts["state"].tobytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, and this version reads {FORMAT}")
        snapshot.Reader(parts["blob"].tobytes()).restore(owner, stored["state"])
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot resume from {path}: {error}") from error
