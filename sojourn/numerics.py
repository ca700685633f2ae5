"""Array types, and the random streams that make a run repeat."""

import zlib

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return a random stream of its own, so that no draw depends on the order of any other."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])
