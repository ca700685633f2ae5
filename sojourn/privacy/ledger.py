"""A vehicle's lifetime account of its privacy budget, and the noise that the budget assumes."""

import bisect
import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from sojourn.errors import RefusedError
from sojourn.privacy.budget import Budget
from sojourn.privacy.vault import Entries, Vault


def keystream(key: bytes) -> CipherContext:
    """Return a cipher that turns zeros into AES-256-CTR's stream. Use each key only once."""
    return Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()


class SecureNoise:
    """Noise that nobody can predict or repeat."""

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


@dataclass(frozen=True)
class SeededNoise:
    """Repeatable noise, which protects nothing and is only for simulations on public data."""

    random: np.random.Generator

    def uniform(self, count: int) -> NDArray[np.float64]:
        return self.random.random(count)

    def normal(self, count: int) -> NDArray[np.float32]:
        return self.random.standard_normal(count, np.float32)


Noise = SecureNoise | SeededNoise


def noise_for(vault: Vault, seeded: np.random.Generator | None = None) -> Noise:
    if seeded is None:
        return SecureNoise()
    if vault.durable:
        raise RefusedError("a real node takes no seed: whoever knew it could remove the noise")
    return SeededNoise(seeded)


@dataclass(frozen=True)
class Account:
    budget: Budget
    examples: int  # the declared count, which is public; the true one never leaves the vehicle
    spent: int = 0
    histogram: list[float] | None = None

    @property
    def steps_left(self) -> int:
        return self.budget.steps - self.spent

    @property
    def epsilon(self) -> float:
        return self.budget.epsilon_after(self.spent)

    def steps_within(self, epsilon: float, delta: float) -> int:
        """Return the lifetime cap on steps for a run, whose ε or δ may be stricter."""
        budget = self.budget
        if epsilon >= budget.epsilon and delta >= budget.delta:
            return budget.steps
        stricter = replace(budget, delta=delta)
        return bisect.bisect_right(range(1, budget.steps + 1), epsilon, key=stricter.epsilon_after)


class Ledger:
    """The account of one data set. New data that shares no record with it may use another name."""

    def __init__(self, vault: Vault, name: str = "records") -> None:
        self.vault, self._key = vault, f"ledger/{name}"

    def enrol(self, budget: Budget, examples: int, histogram: list[float] | None = None) -> None:
        """Open the account unless it exists. `histogram` holds label counts already released."""
        with self.vault.transaction() as entries:
            if entries.get(self._key) is None:
                self._write(entries, Account(budget, examples, histogram=histogram))

    def account(self) -> Account:
        with self.vault.transaction() as entries:
            return self._read(entries)

    def charge(self, steps: int, cap: int | None = None) -> int:
        """Spend up to `steps` for good, before any is taken, and return how many were granted."""
        with self.vault.transaction() as entries:
            account = self._read(entries)
            lifetime = account.budget.steps if cap is None else min(cap, account.budget.steps)
            granted = min(steps, lifetime - account.spent)
            if granted < 1:
                raise RefusedError("its privacy budget is spent")
            self._write(entries, replace(account, spent=account.spent + granted))
        return granted

    def histogram(self, count: Callable[[], NDArray[Any]], noise: Noise) -> list[float]:
        """Return the label counts, which are noised on the first call and then stay the same."""
        with self.vault.transaction() as entries:
            account = self._read(entries)
            if account.histogram is not None:
                return account.histogram
            histogram = noisy_histogram(count(), account.budget, noise)
            self._write(entries, replace(account, histogram=histogram))
        return histogram

    def _read(self, entries: Entries) -> Account:
        if (stored := entries.get(self._key)) is None:
            raise RefusedError("it has no privacy ledger")
        fields = json.loads(stored)
        return Account(**fields | {"budget": Budget(**fields["budget"])})

    def _write(self, entries: Entries, account: Account) -> None:
        entries[self._key] = json.dumps(asdict(account)).encode()


def noisy_histogram(counts: NDArray[Any], budget: Budget, noise: Noise) -> list[float]:
    if budget.histogram_noise is None:
        raise RefusedError("its budget reserves nothing for a label histogram")
    noised = counts + budget.histogram_noise * noise.normal(len(counts))
    return [float(count) for count in np.maximum(noised, 0)]
