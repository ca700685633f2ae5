"""Randomness for differential privacy: secret, or seeded in a simulation on public data."""

import math
import os
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from sojourn.errors import RefusedError
from sojourn.privacy.vault import Vault


class Noise(Protocol):
    def uniform(self, count: int) -> NDArray[np.float64]: ...

    def normal(self, count: int) -> NDArray[np.float32]: ...


def noise_for(vault: Vault, seeded: np.random.Generator | None = None) -> Noise:
    if seeded is None:
        return SecureNoise()
    if vault.durable:
        raise RefusedError("a real node takes no seed: whoever knew it could remove the noise")
    return SeededNoise(seeded)


def keystream(key: bytes) -> CipherContext:
    """Encrypting zeros with this gives AES-256-CTR's stream. Use each key once."""
    return Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()


class SecureNoise:
    def __init__(self) -> None:
        self._stream = keystream(os.urandom(32))

    def uniform(self, count: int) -> NDArray[np.float64]:
        words = np.frombuffer(self._stream.update(bytes(8 * count)), np.uint64)
        return (words >> np.uint64(11)) * 2.0**-53

    def normal(self, count: int) -> NDArray[np.float32]:
        # Box-Muller in double precision, so that the result can be any single-precision number.
        half = math.ceil(count / 2)
        radius = np.sqrt(-2 * np.log1p(-self.uniform(half)))
        angle = 2 * np.pi * self.uniform(half)
        pairs = [radius * np.cos(angle), radius * np.sin(angle)]
        return np.concatenate(pairs, dtype=np.float32)[:count]


class SeededNoise:
    def __init__(self, random: np.random.Generator) -> None:
        self._random = random

    def uniform(self, count: int) -> NDArray[np.float64]:
        return self._random.random(count)

    def normal(self, count: int) -> NDArray[np.float32]:
        return self._random.standard_normal(count, np.float32)
