"""The run folder. It is never overwritten, and nothing in it is pickled."""

import contextlib
import csv
import fcntl
import itertools
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord
from safetensors.numpy import save

from sojourn import settings
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.files import as_text, write_atomically

FORMAT = 1
CONFIG, SUMMARY, CHECKPOINT = "config.toml", "summary.json", "checkpoint.safetensors"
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


def check_same(config: Config) -> None:
    """Raises unless the folder holds a run of these very settings."""
    saved, given = settings.dump(settings.load(Path(config.out, CONFIG))), settings.dump(config)
    if "size" not in config.fleet.model_fields_set:
        given["fleet.size"] = saved["fleet.size"]  # it came from the task
    for key, value in saved.items():
        # A recipe shows in the keys that it sets.
        if key not in (*settings.INCIDENTAL_KEYS, "strategy.recipe") and given[key] != value:
            raise InputError(f"{config.out} was run with {key}={value}, and not {given[key]}.")


class RunFolder:
    SAVED = ("_lengths",)

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lengths: dict[
            str, int
        ] = {}  # of the tables; what lies past them is from a lost round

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
            (path / SUMMARY).unlink(missing_ok=True)
            yield cls(path)
        finally:
            os.close(handle)

    def append(self, name: str, columns: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> None:
        columns = list(columns)
        with (self.path / name).open("a", newline="", encoding="utf-8") as file:
            file.truncate(self._lengths.get(name, 0))
            writer = csv.writer(file, lineterminator="\n")
            if name not in self._lengths:
                writer.writerow(map(as_text, columns))
            writer.writerows([_rounded(row.get(column)) for column in columns] for row in rows)
        self._lengths[name] = (self.path / name).stat().st_size

    def flush(self) -> None:
        """So that no checkpoint counts on rows that a power cut could take away."""
        for name in self._lengths:
            with (self.path / name).open("ab") as file:
                os.fsync(file.fileno())

    def write_model(self, arrays: ArrayRecord) -> None:
        tensors = {name: array.numpy() for name, array in arrays.items()}
        write_atomically(
            self.path / "model.safetensors", save(tensors, {"sojourn-format": str(FORMAT)})
        )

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
