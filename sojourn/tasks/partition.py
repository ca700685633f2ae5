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
    """Group labels by themselves, and numbers to predict by their decile in `reference`."""
    if targets.dtype.kind != "f":
        return targets
    first, known = (each.reshape(len(each), -1)[:, 0] for each in (targets, reference))
    return np.searchsorted(np.quantile(known, np.arange(1, DECILES) / DECILES), first)


def dirichlet(
    labels: Ints,
    vehicles: int,
    alpha: float,
    random: np.random.Generator,
    minimum: int = MIN_EXAMPLES,
) -> list[Ints]:
    """Share each label out in Dirichlet proportions, so that amounts differ as well as labels."""
    holder = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        counts = random.multinomial(len(rows), random.dirichlet(np.full(vehicles, alpha)))
        holder[rows] = np.repeat(np.arange(vehicles), counts)

    # A vehicle left with next to nothing is topped up from those with more than the minimum.
    minimum = min(minimum, len(labels) // vehicles)
    sizes = np.bincount(holder, minlength=vehicles)
    by_holder = np.lexsort((random.random(len(holder)), holder))
    rank = np.arange(len(holder)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    takers = np.repeat(np.arange(vehicles), np.maximum(minimum - sizes, 0))
    holder[random.choice(by_holder[rank >= minimum], len(takers), replace=False)] = takers
    return _shares(holder, vehicles)


def by_record(groups: Ints, draws: Floats, proportions: Floats) -> list[Ints]:
    """Choose each record's vehicle by that record's own draw, whatever the other records are.

    `proportions` has a row for each group and a column for each vehicle. A vehicle may get nothing.
    """
    holder = np.empty(len(groups), np.int64)
    for group, edges in enumerate(proportions.cumsum(axis=1)[:, :-1]):
        holder[groups == group] = np.searchsorted(edges, draws[groups == group], side="right")
    return _shares(holder, proportions.shape[1])


def stratified_order(labels: Ints, random: np.random.Generator) -> Ints:
    """Shuffle so that any first part has one of each label, and then the labels in proportion."""
    progress = np.empty(len(labels))
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        progress[rows] = np.arange(len(rows)) / len(rows)
    return np.lexsort((random.random(len(labels)), progress))


def _shares(holder: Ints, vehicles: int) -> list[Ints]:
    ends = np.cumsum(np.bincount(holder, minlength=vehicles))
    return np.split(np.argsort(holder, kind="stable"), ends[:-1])


def uniforms(pair: Pair, purpose: str) -> Floats:
    """Hash each row to a number in [0, 1). Equal rows get different numbers."""
    seen: Counter[bytes] = Counter()
    words = bytearray()
    for inputs, target in zip(*pair, strict=True):
        row = hashlib.sha256(inputs.tobytes() + repr(target.tolist()).encode()).digest()
        seen[row] += 1
        words += hashlib.sha256(row + f"{purpose} {seen[row]}".encode()).digest()[:8]
    return np.asarray((np.frombuffer(words, "<u8") >> np.uint64(11)) / 2**53)


def evenness(counts: Floats | Ints) -> Floats:
    """Return each row's normalised entropy: 0 for a single label, and 1 for equal counts."""
    shares = np.maximum(counts, 1e-12)
    shares = shares / shares.sum(axis=-1, keepdims=True)
    return np.asarray(-(shares * np.log(shares)).sum(axis=-1) / np.log(max(counts.shape[-1], 2)))


def log_prior(counts: Floats | Ints) -> Floats:
    """Return the labels' log shares, smoothed so that a missing one is rare and not impossible."""
    smoothed = counts + 1.0
    return np.asarray(np.log(smoothed / smoothed.sum()))
