"""A run's whole state in one file, which is replaced in a single step."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from sojourn import snapshot
from sojourn.errors import InputError
from sojourn.files import write_atomically
from sojourn.plugins import describe

FORMAT = 1


def write(path: Path, owner: Any) -> None:
    writer = snapshot.Writer()
    state = json.dumps({"format": FORMAT, "state": writer.state(owner)}).encode()
    parts: dict[str, bytes | bytearray] = {"state": state, "blob": writer.blob}
    parts["sha256"] = _checksum(state, writer.blob)
    write_atomically(
        path, save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})
    )


def restore(path: Path, owner: Any) -> None:
    try:
        parts = {name: part.tobytes() for name, part in load(path.read_bytes()).items()}
        state, blob = parts.pop("state"), parts.pop("blob")
        if parts not in ({}, {"sha256": _checksum(state, blob)}):  # release 0.2 wrote none
            raise ValueError("its checksum is wrong")
        stored = json.loads(state)
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, and this version reads {FORMAT}")
        snapshot.Reader(blob).restore(owner, stored["state"])
    except Exception as error:  # damage can make any step of the reading fail, in any way
        raise InputError(
            f"Cannot resume from {path}, which is damaged or from a later version "
            f"({describe(error)}). Restore it, or delete it to start again from round 1."
        ) from error


def _checksum(state: bytes, blob: bytes | bytearray) -> bytes:
    checksum = hashlib.sha256(state)
    checksum.update(blob)
    return checksum.digest()
