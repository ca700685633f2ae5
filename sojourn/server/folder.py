"""The run folder. It is never overwritten, and nothing in it is pickled."""

import csv
import itertools
import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord
from safetensors.numpy import save_file

from sojourn import settings
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.fleet import UNLIMITED_STEPS
from sojourn.strategies.dispatcher import Attempt

FORMAT = 1
ROUND_COLUMNS = ("round", "virtual_s", "wall_s", "scheduled", "delivered", "accuracy", "loss")
ATTEMPT_COLUMNS = (
    *("round", "vehicle", "start_s", "end_s", "steps", "alpha", "bandwidth_hz"),
    *("predicted_sojourn_s", "outcome"),
)


def check_free(out: str) -> None:
    path = Path(out)
    if out and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} is in use, and a run never overwrites. Choose another --out.")


class RunFolder:
    def __init__(self, config: Config, metrics: Iterable[str]) -> None:
        self._round_columns = list(dict.fromkeys([*ROUND_COLUMNS, *metrics]))
        check_free(config.out)
        try:
            self.path = Path(config.out) if config.out else _new_path()
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "config.toml").open("x", encoding="utf-8") as file:
                # Without `out`, so that the file can be run again as it is.
                file.write(settings.to_toml(config.model_copy(update={"out": ""})))
        except OSError as error:
            raise InputError(f"Cannot write to {error.filename}: {error.strerror}.") from None
        self._append("rounds.csv", [map(as_text, self._round_columns)])
        self._append("attempts.csv", [ATTEMPT_COLUMNS])

    def add_round(self, row: Mapping[str, Any]) -> None:
        self._append("rounds.csv", [[row.get(column) for column in self._round_columns]])

    def add_attempts(self, attempts: Iterable[Attempt]) -> None:
        rows = [
            (
                *(attempt.round, attempt.vehicle, attempt.start_s, attempt.end_s),
                attempt.steps if attempt.steps < UNLIMITED_STEPS else None,
                *(attempt.alpha, attempt.assignment.bandwidth_hz),
                *(attempt.predicted_sojourn_s, attempt.outcome),
            )
            for attempt in attempts
        ]
        self._append("attempts.csv", rows)

    def finish(self, arrays: ArrayRecord, summary: Mapping[str, Any]) -> None:
        tensors = {name: array.numpy() for name, array in arrays.items()}
        save_file(tensors, self.path / "model.safetensors", {"sojourn-format": str(FORMAT)})
        text = json.dumps(_finite({"format": FORMAT, **summary}), indent=2)
        (self.path / "summary.json").write_text(text + "\n", encoding="utf-8")

    def _append(self, name: str, rows: Iterable[Iterable[Any]]) -> None:
        with (self.path / name).open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [round(cell, 6) if isinstance(cell, float) else cell for cell in row]
                for row in rows
            )


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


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
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
