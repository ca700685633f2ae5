"""Which rows of a user's data become public, and who holds the others, when privacy is real.

Each row's fate follows from that row alone. One record more or less then moves no other record,
and changes nothing that is public, which is what the ε of a run assumes.
"""

import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.tasks.datasets import TEST_SHARE, Pair, Splits, check_pairs, is_one_hot, splits_of


class Division(NamedTuple):
    """The numbers of the training rows that go to each use, counted from 0."""

    test: Ints  # none where the data comes with a test set
    validation: Ints
    private: Ints


def divide(train: Pair, test: Pair | None, validation_share: float, source: Path) -> Division:
    """No seed takes part, so that further runs make no further rows public."""
    check_pairs([pair for pair in (train, test) if pair], source)
    draws, test_share = uniforms(train, "public"), 0.0 if test else TEST_SHARE
    use = np.digitize(draws, [test_share, test_share + (1 - test_share) * validation_share])
    division = Division(*(np.flatnonzero(use == index) for index in range(3)))
    if not (test or len(division.test)) or not len(division.private):
        raise InputError(f"{source} has too few rows to be divided. Add rows, or a test set.")
    return division


def private_splits(train: Pair, test: Pair | None, division: Division, source: Path) -> Splits:
    """The kind of target and the classes are those of the public rows."""
    inputs, targets = train
    notices = [_public_notice(division, source)]
    test = test or (inputs[division.test], targets[division.test])
    if is_one_hot(test[1]):
        test = test[0], test[1].argmax(axis=1)
        targets = targets.argmax(axis=1) if targets.ndim == 2 else targets
    private = division.private
    if targets.dtype.kind != "f" and targets.size == len(targets):
        labels = targets.reshape(-1)
        known = np.isin(labels[private], np.append(test[1], labels[division.validation]))
        if not known.any():
            raise InputError(f"The training and test data of {source} have no label in common.")
        if len(unknown := np.unique(labels[private][~known])):
            notices.append(
                f"No public row has the label {', '.join(map(str, unknown[:10]))}, and a class "
                f"would reveal it. Rows left out for that: {np.count_nonzero(~known):,}. To train "
                "on them, add an example of each such label to the test set."
            )
        private = private[known]
    rows, held = np.append(division.validation, private), len(division.validation)
    splits = splits_of((inputs[rows], targets[rows]), test, source)
    return replace(
        splits,
        train=splits.train.subset(np.arange(held, len(rows))),
        validation=splits.train.subset(np.arange(held)),
        notices=tuple(notices),
    )


def _public_notice(division: Division, source: Path) -> str:
    parts = [] if len(division.test) else ["its test set"]
    parts += [
        f"{len(rows):,} rows as {use} data (rows {', '.join(map(str, rows[:3]))}, …)"
        for use, rows in (("test", division.test), ("validation", division.validation))
        if len(rows)
    ]
    return (
        f"Part of {source} is public, and no ε covers it: {', and '.join(parts)}. "
        "sojourn.tasks.user_files.public_rows lists the rows."
    )


def uniforms(pair: Pair, purpose: str) -> Floats:
    """A number in [0, 1) for each row, from its contents. Equal rows get different numbers."""
    seen: Counter[bytes] = Counter()
    words = bytearray()
    for inputs, target in zip(*pair, strict=True):
        row = hashlib.sha256(inputs.tobytes() + repr(target.tolist()).encode()).digest()
        seen[row] += 1
        words += hashlib.sha256(row + f"{purpose} {seen[row]}".encode()).digest()[:8]
    return np.asarray((np.frombuffer(words, "<u8") >> np.uint64(11)) / 2**53)
