"""The records that vehicles collect as they drive, before a run and during it."""

import io
import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord

from sojourn.config import Config
from sojourn.config.plugins import describe, place_in_users_code
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats, Ints
from sojourn.tasks.drives import Drive, History
from sojourn.tasks.prepared import blamed
from sojourn.tasks.streets import Streets
from sojourn.tasks.task import BuiltInTask, Examples, Task, as_examples, join, record_digests

MAP_CELL_M = 20.0
MAX_CHANCE_REPEATS = 0.02  # leaving out this few does no harm, even if they are distinct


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
                "Give it `test` data, more traffic or a longer task.history-s."
            )
        validation = task.validation or self._public(history.validation)
        with blamed("The task's data cannot be used"):
            parts = [[as_examples(data)] for data in task.vehicles]
            parts = parts or [[] for _ in range(config.fleet.size)]
            nothing = as_examples(test).subset(np.empty(0, np.int64))
        if self._drops_repeats(task, config, history, as_examples(test)):
            self._digests = {d for held in parts for part in held for d in record_digests(part)}
        holders, offered = dict[int, int](), [part for held in parts for part in held]
        for drive in history.fleet:
            vehicle = holders.setdefault(drive.trip, len(holders) % len(parts))
            offered += (found := self._records(replace(drive, vehicle=vehicle)))
            parts[vehicle] += self._take(found, drive)
        self._sources = _shared_sources(offered)
        vehicles = [join(held) if held else nothing for held in parts]
        self.task = replace(task, vehicles=vehicles, test=test, validation=validation)
        # Each drive's records, with how long their vehicle had driven by its end.
        self._added: list[list[tuple[float, Examples]]] = [[] for _ in parts]
        self.retention_s = config.task.retention_s
        self.driven_s: Floats = np.zeros(len(parts))  # since round 1 began
        self.counts: Ints = np.zeros(len(parts), np.int64)  # of the added records that are kept

    def _drops_repeats(self, task: Task, config: Config, history: History, test: Examples) -> bool:
        """Under DP a record is charged to one ledger. Our own tasks never give one out twice."""
        if task.equal_records not in (None, "same", "distinct"):
            raise InputError(f"equal_records is 'same' or 'distinct', not {task.equal_records!r}.")
        if task.equal_records or isinstance(task, BuiltInTask) or not config.privacy.enabled:
            return task.equal_records == "same"
        public = (task.test and self._public(history.test)) or test
        repeated = 1 - len(set(record_digests(public))) / len(public)
        if repeated > MAX_CHANCE_REPEATS:
            raise InputError(
                f"{repeated:.0%} of the task's public records equal an earlier one, and under DP "
                "a record may have only one holder. If vehicles look up the same records, give "
                "the Task equal_records='same'. If each is an observation of its own, give it "
                "equal_records='distinct'."
            )
        return True

    def add(self, drive: Drive) -> None:
        if drive.trip in self._held_out:
            return
        vehicle, added = drive.vehicle, self._added[drive.vehicle]
        self.driven_s[vehicle] += drive.time_s[-1] - drive.time_s[max(drive.first_new - 1, 0)]
        driven_s = float(self.driven_s[vehicle])
        added += [(driven_s, part) for part in self._take(self._records(drive), drive)]
        # Twice as long, for the messages that are still under way.
        added[:] = [each for each in added if each[0] > driven_s - 2 * self.retention_s]
        self.counts[vehicle] = sum(map(len, self._kept(vehicle, driven_s)))

    def added(self, vehicle: int, driven_s: float) -> Examples | None:
        """Return what this vehicle held beside its first records, when it had driven this long."""
        return join(parts) if (parts := self._kept(vehicle, driven_s)) else None

    def _kept(self, vehicle: int, driven_s: float) -> list[Examples]:
        """Records go by their age, and never to make room, so that none can displace another."""
        oldest_s = driven_s - self.retention_s
        return [part for at_s, part in self._added[vehicle] if oldest_s < at_s <= driven_s]

    def pack(self, vehicle: int, driven_s: float) -> ConfigRecord | None:
        """Pickle what `added` gives, without the data sets that a worker has already."""
        if (examples := self.added(vehicle, driven_s)) is None:
            return None
        numbers = {id(source): number for number, source in enumerate(self._sources)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

        Pickler(file := io.BytesIO()).dump(examples)
        return ConfigRecord({"records": file.getvalue()})

    def unpack(self, packed: bytes) -> Examples:
        sources = self._sources

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return sources[number]

        return Unpickler(io.BytesIO(packed)).load()  # type: ignore[no-any-return]

    def on_map(self) -> dict[str, Any]:
        """Return the places where data was collected, as rows of x, y, an amount and a district.

        Where the records are private, the amounts are fixes, and so show only where vehicles drove.
        """
        cells = [(x + 0.5, y + 0.5, count, 0) for (x, y), count in sorted(self._on_map.items())]
        places = np.reshape(cells, (-1, 4)) * [MAP_CELL_M, MAP_CELL_M, 1, 1]
        if isinstance(self._collect, Streets) and not self._is_secret:
            places = self._collect.on_map()
        unit = "fixes" if self._is_secret else "records"
        return {"unit": unit, "places": places.round(2).tolist()}

    def _records(self, drive: Drive) -> list[Examples]:
        try:
            data = self._collect(drive)
            return [found] if data is not None and len(found := as_examples(data)) else []
        except Exception as error:
            end_s = drive.time_s[-1]
            raise (InputError if end_s < 0 else RunFailedError)(
                f"The task's `collect` failed on the drive that ends at {end_s:g} s: "
                f"{describe(error)}{place_in_users_code(error)}"
            ) from error

    def _public(self, drives: Iterable[Drive]) -> Examples | None:
        parts = [part for drive in drives for part in self._records(drive)]
        return join(parts) if parts else None

    def _take(self, found: list[Examples], drive: Drive) -> list[Examples]:
        parts = [new for part in found if len(new := self._without_repeats(part))]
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
