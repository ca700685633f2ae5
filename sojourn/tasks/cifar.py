"""CIFAR-10's batch files, in the binary or the Python version."""

import codecs
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core.multiarray import _reconstruct
from numpy.typing import NDArray

from sojourn.errors import InputError

TRAIN_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
_SHAPE = (-1, 3, 32, 32)


class _ArraysOnly(pickle.Unpickler):
    """A pickle may run any code. This one can only build NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": _reconstruct, "ndarray": np.ndarray, "dtype": np.dtype}
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read(folder: Path, names: list[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = zip(*(_batch(folder, name) for name in names), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _batch(folder: Path, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    places = (
        f"{name}.bin",
        name,
        f"cifar-10-batches-bin/{name}.bin",
        f"cifar-10-batches-py/{name}",
    )
    path = next((folder / place for place in places if (folder / place).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {name}. Set task.path to the unpacked CIFAR-10 archive.")
    try:
        if path.suffix == ".bin":
            rows = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            return rows[:, 1:].reshape(_SHAPE), rows[:, 0]
        with path.open("rb") as file:
            batch = _ArraysOnly(file, encoding="bytes").load()
        return batch[b"data"].reshape(_SHAPE), np.array(batch[b"labels"])
    except (OSError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not a CIFAR-10 batch: {error}.") from None
