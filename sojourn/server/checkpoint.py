"""A run's whole state in one file, which is replaced in a single step."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from sojourn.config.plugins import describe
from sojourn.errors import InputError, RunFailedError
from sojourn.server import migrations
from sojourn.storage.files import write_atomically
from sojourn.storage.state import Decoder, Encoder, State

FORMAT = 2


def write(path: Path, state: State) -> None:
    encoder = Encoder()
    tree = json.dumps({"format": FORMAT, "state": encoder.encode(state)}).encode()
    parts: dict[str, bytes | bytearray] = {"state": tree, "blob": encoder.blob}
    parts["sha256"] = _checksum(tree, encoder.blob)
    write_atomically(
        path, save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})
    )


def read(path: Path) -> State:
    """Return the stored state with today's keys, whichever release wrote it."""
    parts = {name: part.tobytes() for name, part in load(path.read_bytes()).items()}
    tree, blob = parts.pop("state"), parts.pop("blob")
    if parts not in ({}, {"sha256": _checksum(tree, blob)}):  # format 1 may have none
        raise ValueError("its checksum is wrong")
    stored = json.loads(tree)
    if stored["format"] == 1:
        return migrations.from_format_1(stored["state"], blob)
    if stored["format"] != FORMAT:
        raise ValueError(f"it has format {stored['format']}, and this version reads {FORMAT}")
    return dict(Decoder(blob).decode(stored["state"]))


def restore(path: Path, load_state_dict: Callable[[State], None]) -> None:
    try:
        load_state_dict(read(path))
    except (InputError, RunFailedError):
        raise
    except Exception as error:  # damage can make any step of the reading fail, in any way
        raise InputError(
            f"Cannot resume from {path}, which is damaged or from a later version "
            f"({describe(error)}). Restore it, or delete it to start again from round 1."
        ) from error


def _checksum(tree: bytes, blob: bytes | bytearray) -> bytes:
    checksum = hashlib.sha256(tree)
    checksum.update(blob)
    return checksum.digest()
