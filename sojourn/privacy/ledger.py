"""A vehicle's account of its privacy budget, for life."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import RefusedError
from sojourn.privacy.budget import Budget
from sojourn.privacy.noise import Noise
from sojourn.privacy.vault import Entries, Vault


@dataclass(frozen=True)
class Account:
    budget: Budget
    examples: int  # as declared, and so public; the true count never leaves
    spent: int = 0
    histogram: list[float] | None = None

    @property
    def steps_left(self) -> int:
        return self.budget.steps - self.spent

    @property
    def epsilon(self) -> float:
        return self.budget.epsilon_after(self.spent)


class Ledger:
    """One per data set. New data that shares no record with the old may take another name."""

    def __init__(self, vault: Vault, name: str = "records") -> None:
        self.vault, self._key = vault, f"ledger/{name}"

    def enrol(self, budget: Budget, examples: int, histogram: list[float] | None = None) -> None:
        """Open the account, with its noised label counts if they are already public.

        An account that exists stays as it is.
        """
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
        """The label counts, noised on the first call and the same ever after."""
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
