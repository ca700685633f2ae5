"""The run folder. It is never overwritten, and nothing in it is pickled."""

import contextlib
import csv
import fcntl
import io
import itertools
import json
import math
import os
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from safetensors.numpy import save

from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.storage.files import as_text, write_atomically
from sojourn.storage.state import State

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
    """Raises unless the folder holds a run of these very settings."""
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
        # Of each file that a checkpoint counts on. What lies past its length is from a lost round.
        self._lengths: dict[str, int] = {}
        self._checksums: dict[str, int] = {}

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
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is writing to {path}.") from None
            if not resume:
                check_free(str(path))
                # Without `out`, so that the file can be run again as it is.
                text = settings.to_toml(config.model_copy(update={"out": ""}))
                write_atomically(path / CONFIG, text.encode())
            yield cls(path)
        finally:
            os.close(handle)

    def state_dict(self) -> State:
        return {"lengths": self._lengths, "checksums": self._checksums}

    def load_state_dict(self, state: State) -> None:
        self._lengths, self._checksums = state["lengths"], state["checksums"]
        self._check_tables()

    def _check_tables(self) -> None:
        """Raise unless the tables hold what they did when the restored checkpoint was written."""
        for name, length in self._lengths.items():
            path = self.path / name
            content = path.read_bytes()[:length] if path.is_file() else b""
            checksum = zlib.crc32(content)
            if len(content) < length or self._checksums.setdefault(name, checksum) != checksum:
                raise InputError(
                    f"Cannot resume, since {path} is missing or was changed. Restore it, or "
                    f"delete {CHECKPOINT} to start again from round 1."
                )

    def append(self, name: str, columns: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> None:
        columns, text = list(columns), io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if name not in self._lengths:
            writer.writerow(map(as_text, columns))
        writer.writerows([_rounded(row.get(column)) for column in columns] for row in rows)
        self._extend(name, text.getvalue().encode())

    def write_noised_counts(self, counts: Floats) -> None:
        np.savetxt(text := io.BytesIO(), counts, "%.17g", ",")
        write_atomically(self.path / NOISED_COUNTS, content := text.getvalue())
        self._lengths[NOISED_COUNTS] = len(content)
        self._checksums[NOISED_COUNTS] = zlib.crc32(content)

    def _extend(self, name: str, content: bytes) -> None:
        length = self._lengths.get(name, 0)
        with (self.path / name).open("ab") as file:
            file.truncate(length)
            file.write(content)
        self._lengths[name] = length + len(content)
        self._checksums[name] = zlib.crc32(content, self._checksums.get(name, 0))

    def flush(self) -> None:
        """So that no checkpoint counts on rows that a power cut could take away."""
        for name in self._lengths:
            with (self.path / name).open("ab") as file:
                os.fsync(file.fileno())

    def write_model(self, arrays: ArrayRecord, privacy: str) -> None:
        """`privacy` says in the file itself what protects it, since models travel alone."""
        content = save({name: array.numpy() for name, array in arrays.items()})
        # The library would write the labels in a random order, and runs must repeat to the byte.
        end = 8 + int.from_bytes(content[:8], "little")
        labels = {"__metadata__": {"sojourn-format": str(FORMAT), "privacy": privacy}}
        header = json.dumps(labels | json.loads(content[8:end]), separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        content = len(header).to_bytes(8, "little") + header + content[end:]
        write_atomically(self.path / "model.safetensors", content)

    def write_json(self, name: str, content: Mapping[str, Any], indent: int | None = None) -> None:
        text = json.dumps(_finite({"format": FORMAT, **content}), indent=indent)
        write_atomically(self.path / name, f"{text}\n".encode())


def _rounded(cell: Any) -> Any:
    return round(cell, 6) if isinstance(cell, float) else cell


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is what the loss of a diverged model is."""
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
