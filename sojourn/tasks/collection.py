"""The records that vehicles collect as they drive, before a run and during it."""

import io
import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from sojourn.config import Config
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.tasks.drives import Drive, History
from sojourn.tasks.prepared import blamed
from sojourn.tasks.streets import Streets
from sojourn.tasks.task import BuiltInTask, Examples, Task, as_examples, join, record_digests

MAP_CELL_M = 20.0


class Collection:
    """Calls a task's `collect` on each drive, and keeps what every vehicle has got.

    `task` is the task as round 1 finds it. What comes later reaches a worker with each message.
    """

    def __init__(self, task: Task, config: Config, history: History) -> None:
        assert task.collect
        self._collect, self._is_secret = task.collect, noise_is_secret(config)
        self._held_out = {drive.trip for drive in history.public}
        self._on_map: Counter[tuple[int, int]] = Counter()
        self._digests: set[bytes] | None = None
        self.repeats = 0  # records that were left out, since a vehicle held them already
        test = task.test or self._public(history.test)
        if not test:
            raise InputError(
                "The task collects no record on the trips that are held out for testing. "
                "Give it more traffic or a longer task.history-s."
            )
        validation = task.validation or self._public(history.validation)
        with blamed("The task's data cannot be used"):
            parts = [[as_examples(data)] for data in task.vehicles]
            parts = parts or [[] for _ in range(config.fleet.size)]
            nothing = as_examples(test).subset(np.empty(0, np.int64))
        # Under DP a record is charged to one ledger. Our own tasks never give one out twice.
        if config.privacy.enabled and not isinstance(task, BuiltInTask):
            self._digests = {d for held in parts for part in held for d in record_digests(part)}
        holders: dict[int, int] = {}
        for drive in history.fleet:
            vehicle = holders.setdefault(drive.trip, len(holders) % len(parts))
            parts[vehicle] += self._own(replace(drive, vehicle=vehicle))
        self._sources = _shared_sources(part for held in parts for part in held)
        vehicles = [join(held) if held else nothing for held in parts]
        self.task = replace(task, vehicles=vehicles, test=test, validation=validation)
        self._added: list[list[Examples]] = [[] for _ in parts]
        self.counts: Ints = np.zeros(len(parts), np.int64)  # of the records added since round 1

    def add(self, drive: Drive) -> None:
        if drive.trip not in self._held_out:
            for part in self._own(drive):
                self._added[drive.vehicle].append(part)
                self.counts[drive.vehicle] += len(part)

    def added(self, vehicle: int, count: int) -> Examples:
        """Return the first `count` records that this vehicle has added."""
        self._added[vehicle] = [join(self._added[vehicle])]
        return self._added[vehicle][0].subset(np.arange(count))

    def pack(self, examples: Examples) -> bytes:
        """Pickle records, without the data sets that a worker has already."""
        numbers = {id(source): number for number, source in enumerate(self._sources)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

        Pickler(file := io.BytesIO()).dump(examples)
        return file.getvalue()

    def unpack(self, packed: bytes) -> Examples:
        sources = self._sources

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return sources[number]

        return Unpickler(io.BytesIO(packed)).load()  # type: ignore[no-any-return]

    def on_map(self) -> Floats:
        """Return rows of x, y, records and district, for the places where data was collected.

        Where the records are private, the rows count fixes, and so show only where vehicles drove.
        """
        if isinstance(self._collect, Streets) and not self._is_secret:
            return self._collect.on_map()
        cells = [(x + 0.5, y + 0.5, count, 0) for (x, y), count in sorted(self._on_map.items())]
        return np.asarray(np.reshape(cells, (-1, 4)) * [MAP_CELL_M, MAP_CELL_M, 1, 1])

    def _records(self, drive: Drive) -> list[Examples]:
        with blamed(
            f"The task's `collect` failed on the drive that ends at {drive.time_s[-1]:g} s"
        ):
            data = self._collect(drive)
            return [found] if data is not None and len(found := as_examples(data)) else []

    def _public(self, drives: Iterable[Drive]) -> Examples | None:
        parts = [part for drive in drives for part in self._records(drive)]
        return join(parts) if parts else None

    def _own(self, drive: Drive) -> list[Examples]:
        parts = [new for part in self._records(drive) if len(new := self._without_repeats(part))]
        cells = np.floor(drive.position_m[drive.first_new :] / MAP_CELL_M).astype(int).tolist()
        if share := 1 if self._is_secret else sum(map(len, parts)) / len(cells):
            for x, y in cells:
                self._on_map[x, y] += share  # type: ignore[assignment]
        return parts

    def _without_repeats(self, part: Examples) -> Examples:
        if self._digests is None:
            return part
        rows = []
        for row, digest in enumerate(record_digests(part)):
            if digest not in self._digests:
                self._digests.add(digest)
                rows.append(row)
        self.repeats += len(part) - len(rows)
        return part if len(rows) == len(part) else part.subset(np.array(rows, np.int64))


def _shared_sources(parts: Iterable[Examples]) -> list[Any]:
    """Return the tensors and data sets from which more than one of these parts is drawn."""
    sources = [source for part in parts for source in part.sources()]
    uses = Counter(map(id, sources))
    return list({id(source): source for source in sources if uses[id(source)] > 1}.values())
