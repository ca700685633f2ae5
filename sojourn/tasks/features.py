"""Each record's features, computed when they are first needed and then kept.

Kernels round differently for different batches. So the records that a run begins with go through
the front in fixed blocks, and those that are collected later go alone. Features then come out the
same whichever process computes them, and whenever.
"""

import contextlib
import math
import mmap
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sojourn.numerics import Ints
from sojourn.privacy.torch_models import seeded
from sojourn.tasks.batches import Batch, Nest, tensors_in
from sojourn.tasks.front import Featured, Front
from sojourn.tasks.task import CPU, PROBED_RECORDS, Examples, Rows, digest_tensors, is_random

MAX_BYTES = 2**30  # for all data sets together
BLOCK_RECORDS = 32


class FeatureStore:
    """Keeps features in memory that forked workers share.

    sizes: the records of each data set, by any key. They get slots in this order, while any last.
    growing: the keys of those that collect records. They share the slots that are left.
    block: how many records may go through the front together.
    """

    def __init__(
        self, front: Front, sizes: Mapping[Hashable, int], growing: range, block: int
    ) -> None:
        self.front, self.block = front, block
        record_bytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in front.kept)
        left, self._sizes = MAX_BYTES // (record_bytes + np.int64().nbytes), dict[Hashable, int]()
        for key, size in sizes.items():
            if size <= left:
                self._sizes[key], left = size, left - size
        spare = left // max(len(growing), 1)
        counts = [size + spare * (key in growing) for key, size in self._sizes.items()]
        ends = np.cumsum([0, *counts]).tolist()
        self._spans = dict(zip(self._sizes, map(slice, ends, ends[1:]), strict=True))
        self._slots = ends[-1]
        self._allocate()

    def _allocate(self) -> None:
        self._stamps = _shared((self._slots,), torch.int64).numpy()
        self._tables = [_shared((self._slots, *each.shape), each.dtype) for each in self.front.kept]

    def __getstate__(self) -> dict[str, Any]:
        return {key: it for key, it in vars(self).items() if key not in ("_stamps", "_tables")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._allocate()

    def of(self, key: Hashable, data: Examples, repeatable: bool = True) -> Examples:
        """Return the data with Featured inputs, to be drawn while the front is skipped.

        data: begins with the records that this key began with. Without room, it is returned.
        repeatable: if not, just the drawn rows are computed, so that no step takes longer.
        """
        span, first = self._spans.get(key, slice(0, 0)), self._sizes.get(key, 0)
        if len(data) > first == span.stop - span.start:
            return data
        tables = [table[span] for table in self._tables]
        return _WithFeatures(self, data, first, tables, self._stamps[span], repeatable)


@dataclass(frozen=True)
class _WithFeatures(Examples):
    """The `first` records each have a slot. Collected ones come and go, so a hash picks theirs.

    stamps: for each slot, 1 or the hash once it is filled. Negative if there are no features.
    """

    store: FeatureStore
    data: Examples
    first: int
    tables: list[Tensor]
    stamps: Ints
    repeatable: bool

    def __len__(self) -> int:
        return len(self.data)

    def batch(self, rows: Ints, device: torch.device = CPU) -> Batch:
        inputs, targets = self.data.batch(rows, device)
        slots, wanted = rows.copy(), np.ones(len(rows), np.int64)
        for at in np.flatnonzero(rows >= self.first):
            wanted[at] = self._hash(rows[at], inputs, int(at))
            slots[at] = self.first + wanted[at] % (len(self.stamps) - self.first)
        stamps, index = self.stamps[slots], torch.from_numpy(slots)
        features = [table.index_select(0, index) for table in self.tables]
        for group, places in self._groups(rows, np.flatnonzero(np.abs(stamps) != wanted)):
            if group[0] < self.first and self.repeatable:
                self._fill(group, group, np.ones(len(group), np.int64), device)
                found = [table[index[places]] for table in self.tables]
                stamps[places] = self.stamps[slots[places]]
            else:
                found = self._fill(group, slots[places], wanted[places], device)
                stamps[places] = 1 if found else -1
            for whole, part in zip(features, found, strict=False):
                whole[places] = part
        if (stamps < 0).any():
            return inputs, targets
        return Featured(inputs, tuple(each.to(device) for each in features)), targets

    def _hash(self, row: int, inputs: Nest, at: int) -> int:
        if self.store.front.collates:  # in the batch, it is padded to suit the others
            record = tensors_in(self.data.batch(np.array([row]))[0])
        else:
            record = [tensor[at] for tensor in tensors_in(inputs)]
        return int.from_bytes(digest_tensors(record)[:7]) + 1

    def _groups(self, rows: Ints, missing: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Yield rows that are computed together, and the places in the batch that want them."""
        if not len(missing):
            return
        block = self.store.block
        if not self.repeatable:
            parts = np.split(missing, range(block, len(missing), block))
            yield from ((rows[places], places) for places in parts)
            return
        late, early = missing[rows[missing] >= self.first], missing[rows[missing] < self.first]
        yield from ((rows[places], places) for places in late[:, None])
        starts = rows[early] // block * block
        for start in np.unique(starts):
            yield np.arange(start, min(start + block, self.first)), early[starts == start]

    def _fill(self, rows: Ints, slots: Ints, stamps: Ints, device: torch.device) -> list[Tensor]:
        """Records that are random or that fail get no features, and so run through the model."""
        found: list[Tensor] = []
        with contextlib.suppress(Exception), seeded(device):
            if not is_random(self.data, rows):
                found = self.store.front.features(self.data.batch(rows, device)[0])
        found = [each.cpu() for each in found] if {*map(len, found)} == {len(rows)} else []
        slots, once = np.unique(slots, return_index=True)
        for table, features in zip(self.tables, found, strict=False):
            table[slots] = features[once]
        self.stamps[slots] = stamps[once] * (1 if found else -1)
        return found


def is_augmented(data: Examples) -> bool:
    """Tell whether a data set's first records are random. One that cannot be read is not."""
    for row in range(0 if isinstance(data, Rows) else min(len(data), PROBED_RECORDS)):
        with contextlib.suppress(Exception):
            if is_random(data, np.array([row])):
                return True
    return False


def _shared(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return zeros whose pages take up memory only once they are written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count, 1) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)
