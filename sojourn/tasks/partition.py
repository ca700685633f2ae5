"""How a data set's examples and labels are spread over the vehicles."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats, Ints
from sojourn.tasks.datasets import Pair

MIN_EXAMPLES = 10
DECILES = 10


def iid(examples: int, vehicles: int, random: np.random.Generator) -> list[Ints]:
    return np.array_split(random.permutation(examples), vehicles)


def groups_of(targets: NDArray[Any], reference: NDArray[Any]) -> Ints:
    """Labels as they are; numbers to predict by their decile among the reference's."""
    if targets.dtype.kind != "f":
        return targets
    first, known = (each.reshape(len(each), -1)[:, 0] for each in (targets, reference))
    return np.searchsorted(np.quantile(known, np.arange(1, DECILES) / DECILES), first)


def dirichlet(labels: Ints, vehicles: int, alpha: float, random: np.random.Generator) -> list[Ints]:
    """Each label is shared out in Dirichlet proportions, so amounts differ as well as labels."""
    owner = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        counts = random.multinomial(len(rows), random.dirichlet(np.full(vehicles, alpha)))
        owner[rows] = np.repeat(np.arange(vehicles), counts)

    # A vehicle left with next to nothing is topped up from those with more than the least.
    least = min(MIN_EXAMPLES, len(labels) // vehicles)
    sizes = np.bincount(owner, minlength=vehicles)
    by_owner = np.lexsort((random.random(len(owner)), owner))
    rank = np.arange(len(owner)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    takers = np.repeat(np.arange(vehicles), np.maximum(least - sizes, 0))
    owner[random.choice(by_owner[rank >= least], len(takers), replace=False)] = takers
    return _shares(owner, vehicles)


def by_record(groups: Ints, draws: Floats, proportions: Floats) -> list[Ints]:
    """Each record's holder follows from its own draw, so no record's depends on another record.

    `proportions` has a row for each group and a column for each vehicle. A vehicle may get nothing.
    """
    owner = np.empty(len(groups), np.int64)
    for group, edges in enumerate(proportions.cumsum(axis=1)[:, :-1]):
        owner[groups == group] = np.searchsorted(edges, draws[groups == group], side="right")
    return _shares(owner, proportions.shape[1])


def _shares(owner: Ints, vehicles: int) -> list[Ints]:
    ends = np.cumsum(np.bincount(owner, minlength=vehicles))
    return np.split(np.argsort(owner, kind="stable"), ends[:-1])


def uniforms(pair: Pair, purpose: str) -> Floats:
    """A number in [0, 1) for each row, from its contents. Equal rows get different numbers."""
    seen: Counter[bytes] = Counter()
    words = bytearray()
    for inputs, target in zip(*pair, strict=True):
        row = hashlib.sha256(inputs.tobytes() + repr(target.tolist()).encode()).digest()
        seen[row] += 1
        words += hashlib.sha256(row + f"{purpose} {seen[row]}".encode()).digest()[:8]
    return np.asarray((np.frombuffer(words, "<u8") >> np.uint64(11)) / 2**53)


def evenness(counts: Floats | Ints) -> Floats:
    """Each row's entropy as a share of the largest: 0 for one label, 1 for all alike."""
    shares = np.maximum(counts, 1e-12)
    shares = shares / shares.sum(axis=-1, keepdims=True)
    return np.asarray(-(shares * np.log(shares)).sum(axis=-1) / np.log(max(counts.shape[-1], 2)))


def log_prior(counts: Floats | Ints) -> Floats:
    """Smoothed, so that a label that a vehicle lacks is rare and not impossible."""
    smoothed = counts + 1.0
    return np.asarray(np.log(smoothed / smoothed.sum()))
