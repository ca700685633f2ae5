"""Read a run folder's settings, summary and tables."""

import csv
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.config import settings
from sojourn.config.recipes import RADIO_TASK, recipe
from sojourn.errors import InputError

FORMAT = 1
COLLECTED_MAP = "collected.json"

Table = dict[str, NDArray[Any]]  # an empty cell is NaN


@dataclass
class RunRecords:
    folder: Path
    summary: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "RunRecords":
        return cls(folder, _json(folder / "summary.json"))

    @cached_property
    def config(self) -> dict[str, settings.Scalar]:
        """The settings. A wrapped app stores only those that had an effect on it."""
        path = self.folder / "config.toml"
        values = settings.dump(settings.load(path))
        return {key: values[key] for key in settings.read_file(path)} if self.is_wrapped else values

    @property
    def is_wrapped(self) -> bool:
        """Whether this is the run of someone else's app on a MobileGrid."""
        return "app" in self.summary

    @cached_property
    def rounds(self) -> Table:
        return _table(self.folder / "rounds.csv")

    @cached_property
    def attempts(self) -> Table:
        return _table(self.folder / "attempts.csv")

    @cached_property
    def scene(self) -> dict[str, Any]:
        return _json(self.folder / "scene.json")

    @cached_property
    def collected(self) -> dict[str, Any] | None:
        """Where the data was collected, for a task whose vehicles collect it on the road."""
        return _json(path) if (path := self.folder / COLLECTED_MAP).is_file() else None

    @property
    def score(self) -> str:
        """The name of the column that says how good the model is."""
        return next((n for n in ("accuracy", "reward") if self.summary.get(n) is not None), "loss")

    @property
    def is_radio(self) -> bool:
        return self.config.get("task.name") == RADIO_TASK

    def curve(self, against: str, score: str = "") -> tuple[NDArray[Any], NDArray[Any]]:
        scores = self.rounds[score or self.score]
        return self.rounds[against][np.isfinite(scores)], scores[np.isfinite(scores)]

    def true_sojourn_s(self) -> NDArray[Any]:
        """Return each attempt's time until its vehicle left coverage, or NaN if it never did."""
        departures, attempts = _table(self.folder / "departures.csv"), self.attempts
        span_s = self.summary["virtual_s"] + 1
        left = np.append(np.sort(departures["vehicle"] * span_s + departures["left_s"]), np.inf)
        began = attempts["vehicle"] * span_s + attempts["start_s"]
        following = left[np.searchsorted(left, began, side="right")]
        return np.where(following < (attempts["vehicle"] + 1) * span_s, following - began, np.nan)


def differing_settings(runs: list[RunRecords]) -> dict[Path, dict[str, settings.Scalar]]:
    """Return each run's values of the settings that differ among the runs, except the seed."""
    applied = {run.folder: _as_applied(run) for run in runs}
    keys = [
        key
        for key in ("app", *settings.FIELDS)
        if key not in ("seed", *settings.INCIDENTAL_KEYS)
        and len({values[key] for values in applied.values() if key in values}) > 1
    ]
    return {folder: {key: own.get(key, "") for key in keys} for folder, own in applied.items()}


def _as_applied(run: RunRecords) -> dict[str, settings.Scalar]:
    if run.is_wrapped:  # its code is unknown, so only a name shows that two runs are alike
        return run.config | {"app": run.summary["app"] or str(run.folder)}
    applied: dict[str, settings.Scalar] = {"app": "sojourn"} | run.summary.get("applied", {})
    return run.config | {"strategy.recipe": recipe(settings.load(run.config))} | applied


def _json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{path.parent} is not the folder of a run that has ended: no {path.name}."
        ) from None
    if content.get("format") != FORMAT:
        raise InputError(f"{path} has format {content.get('format')}; this version reads {FORMAT}.")
    return content


def _table(path: Path) -> Table:
    try:
        with path.open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        cells = np.array(rows, str).reshape(len(rows), len(header))
        return {
            name: column
            if name == "outcome"
            else np.where(column == "", "nan", column).astype(float)
            for name, column in zip(header, cells.T, strict=True)
        }
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
