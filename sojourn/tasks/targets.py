"""Whether the targets in a user's file are classes to tell apart, or numbers to predict."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sojourn.errors import InputError

FEW, MANY, TOO_MANY = 10, 30, 200  # distinct values, for the classes of a table
MIN_COVER = 0.75  # of the numbers from the first label to the last; a sample may miss some
# A usual class's count over the rarest's. Amounts, such as ages, have thinner tails.
MAX_IMBALANCE, MAX_IMAGE_IMBALANCE = 10, 30


def is_one_hot(targets: NDArray[Any]) -> bool:
    is_table = targets.ndim == 2 and targets.shape[1] > 1
    return bool(is_table and np.isin(targets, (0, 1)).all() and (targets.sum(axis=1) == 1).all())


def by_type(targets: NDArray[Any]) -> str:
    return "numbers" if targets.dtype.kind == "f" and not is_one_hot(targets) else "classes"


def by_values(targets: NDArray[Any], of_images: bool, source: Path) -> str:
    """Return `classes` or `numbers`, or raise if the values could well be either."""
    if targets.dtype.kind in "US" or is_one_hot(targets):
        return "classes"
    if not _is_whole(targets):
        return "numbers"
    values, counts = np.unique(targets.astype(np.float64), return_counts=True)
    if targets.size == len(targets):
        kind = _of_whole_numbers(values, counts, targets.dtype.kind == "f", of_images)
        remedy = "Set task.targets to classes or numbers."
    else:
        kind = "numbers" if len(values) > FEW else None
        remedy = (
            f"Each row has {targets[0].size} of them. Set task.targets=numbers to predict them as "
            "numbers, or write your own task for several labels a row."
        )
    if kind is None:
        raise InputError(
            f"The targets in {source} are {len(values):,} different whole numbers from "
            f"{values[0]:.0f} to {values[-1]:.0f}, which could be labels or amounts. {remedy}"
        )
    return kind


def _of_whole_numbers(
    values: NDArray[Any], counts: NDArray[Any], as_floats: bool, of_images: bool
) -> str | None:
    distinct = len(values)
    has_gaps = distinct < MIN_COVER * (values[-1] - values[0] + 1)
    is_numbering = values[0] in (-1, 0, 1) and not has_gaps
    if distinct <= 2 or (distinct <= FEW and (is_numbering or not as_floats)):
        return "classes"
    usual, imbalance = np.median(counts), MAX_IMAGE_IMBALANCE if of_images else MAX_IMBALANCE
    if is_numbering and 1 < usual <= imbalance * counts.min() and (of_images or distinct <= MANY):
        return "classes"
    are_codes = has_gaps and counts.min() > 2  # such as part numbers
    if distinct > (TOO_MANY if is_numbering else MANY) and not are_codes:
        return "numbers"
    return None


def as_numbers(targets: NDArray[Any], source: Path) -> NDArray[Any]:
    try:
        return targets.astype(np.float32)
    except ValueError as error:
        raise InputError(f"task.targets is numbers, but {source} has text ({error}).") from None


def as_labels(targets: NDArray[Any], source: Path) -> NDArray[Any]:
    """Return one label for each row."""
    if targets.size == len(targets):  # also where there are no rows
        labels = targets.reshape(-1)
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if not is_one_hot(targets):
        raise InputError(
            f"{source} has labels of {targets.shape} that are not one-hot. A row can have one "
            "class only. For numbers to predict, set task.targets=numbers."
        )
    return np.asarray(targets.argmax(axis=1))


def without_floats(labels: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """Turn labels that are floats into whole numbers, or into text if `like` has fractions."""
    if like.dtype.kind != "f":
        return labels.astype(like.dtype)
    return labels.astype(np.int64) if _is_whole(like) else labels.astype(np.float32).astype(str)


def _is_whole(targets: NDArray[Any]) -> bool:
    return targets.dtype.kind != "f" or bool((targets == targets.round()).all())
