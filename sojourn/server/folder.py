"""The run folder. It is never overwritten, and nothing in it is pickled."""

import contextlib
import io
import itertools
import json
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import lock_descriptor

from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.storage.files import write_atomically

FORMAT = 1
CONFIG, SUMMARY, CHECKPOINT = "config.toml", "summary.json", "checkpoint.safetensors"
INPUTS, NOISED_COUNTS = "inputs.json", "noised-counts.csv"
ALIVE = ".alive"  # beside the folders of a deployment's runs; its ServerApp holds the lock


def check_free(out: str) -> None:
    path = Path(out)
    # A half-written file is all that a run leaves if it is killed in its first moment.
    if (
        out
        and path.exists()
        and (path.is_file() or any(p.suffix != ".partial" for p in path.iterdir()))
    ):
        raise InputError(
            f"{path} is in use, and a run never overwrites. Choose another --out, or --resume."
        )


def check_same(config: Config, unused: Collection[str] = ()) -> None:
    """Raise unless the folder holds a run of these very settings."""
    saved, given = settings.dump(settings.load(Path(config.out, CONFIG))), settings.dump(config)
    for key, value in saved.items():
        # A recipe shows in the keys that it sets.
        if (
            key not in (*settings.INCIDENTAL_KEYS, "strategy.recipe", *unused)
            and given[key] != value
        ):
            raise InputError(f"{config.out} was run with {key}={value}, and not {given[key]}.")


def read_noised_counts(folder: Path) -> Floats | None:
    if not (path := folder / NOISED_COUNTS).is_file():
        return None
    try:
        return np.loadtxt(path, delimiter=",", ndmin=2)
    except ValueError:
        raise InputError(f"{path} is damaged. Start the run again in another --out.") from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @contextlib.contextmanager
    def claim(cls, config: Config, resume: bool) -> Iterator["RunFolder"]:
        try:
            path = Path(config.out) if config.out else _new_path()
            path.mkdir(parents=True, exist_ok=True)
            handle = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot write to {error.filename}: {error.strerror}.") from None
        try:
            if not lock_descriptor(handle, blocking=False):
                raise InputError(f"Another run is writing to {path}.")
            if not resume:
                check_free(str(path))
                # Without `out`, so that the file can be run again as it is.
                text = settings.to_toml(config.model_copy(update={"out": ""}))
                write_atomically(path / CONFIG, text.encode())
            yield cls(path)
        finally:
            os.close(handle)

    def write_noised_counts(self, counts: Floats) -> bytes:
        """Write each vehicle's released label counts, and return the file's content."""
        np.savetxt(text := io.BytesIO(), counts, "%.17g", ",")
        write_atomically(self.path / NOISED_COUNTS, text.getvalue())
        return text.getvalue()

    def write_model(self, content: bytes, privacy: str, **metadata: str) -> None:
        """Write a safetensors file with a sentence on its `privacy`, since models travel alone."""
        # The library would write the labels in a random order, and runs must repeat to the byte.
        end = 8 + int.from_bytes(content[:8], "little")
        labels = {"__metadata__": {"sojourn-format": str(FORMAT), "privacy": privacy} | metadata}
        header = json.dumps(labels | json.loads(content[8:end]), separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        content = len(header).to_bytes(8, "little") + header + content[end:]
        write_atomically(self.path / "model.safetensors", content)

    def write_json(self, name: str, content: Mapping[str, Any], indent: int | None = None) -> None:
        text = json.dumps(_finite({"format": FORMAT, **content}), indent=indent)
        write_atomically(self.path / name, f"{text}\n".encode())


def _finite(value: Any) -> Any:
    """Replace NaN, which JSON lacks, and which the loss of a diverged model can be."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _new_path() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    Path("runs").mkdir(exist_ok=True)
    for count in itertools.count(1):
        path = Path("runs", stamp if count == 1 else f"{stamp}_{count}").absolute()
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
