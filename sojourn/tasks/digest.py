"""A digest of what a task holds, by which a run knows that its data has changed."""

import hashlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sojourn.tasks.examples import Examples, Rows

PROBED_RECORDS = 16


def of_tensors(tensors: Iterable[Tensor]) -> bytes:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        state.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return state.digest()


def of_data(parts: Iterable[Examples]) -> bytes:
    state, shared = hashlib.sha256(), dict[tuple[int, int], bytes]()
    for part in parts:
        state.update(len(part).to_bytes(8))
        if isinstance(part, Rows):
            if (key := (id(part.inputs), id(part.targets))) not in shared:
                shared[key] = of_tensors([part.inputs, part.targets])
            state.update(shared[key] + part.rows.tobytes())
        else:
            state.update(_of_dataset(part))
    return state.digest()


def _of_dataset(data: Examples) -> bytes:
    """Augmentation is seeded for the reading. What stays random even so is left out."""
    probe = range(min(len(data), PROBED_RECORDS))
    steady = [side for side in (0, 1) if _read(data, probe, [side]) == _read(data, probe, [side])]
    return _read(data, range(len(data)), steady)


def _read(data: Examples, rows: range, sides: list[int]) -> bytes:
    def tensors() -> Iterator[Tensor]:
        for row in rows:
            try:
                record = data.batch(np.array([row]))
            except Exception:  # training leaves such a record out too
                continue
            yield from (record[side] for side in sides)

    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            torch.default_generator.manual_seed(0)
            return of_tensors(tensors())
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
