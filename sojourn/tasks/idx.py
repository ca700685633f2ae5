"""The IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import InputError

_BYTES_MAGIC = b"\0\0\x08"


def read(folder: Path, name: str) -> NDArray[np.uint8]:
    """The file `name` or `name.gz`."""
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        raw = path.read_bytes()
        return parse(gzip.decompress(raw) if path.suffix == ".gz" else raw)
    except FileNotFoundError:
        raise InputError(f"{folder} has neither {name} nor {name}.gz. Check task.path.") from None
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def parse(raw: bytes) -> NDArray[np.uint8]:
    if len(raw) < 4 or not raw.startswith(_BYTES_MAGIC):
        raise ValueError("it is not an IDX file of bytes")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
    values = np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3])
    if len(values) != math.prod(shape):
        raise ValueError(f"it promises {math.prod(shape)} values and holds {len(values)}")
    return values.reshape(shape)


def write(path: Path, values: NDArray[np.uint8]) -> None:
    header = _BYTES_MAGIC + bytes([values.ndim]) + np.array(values.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))
