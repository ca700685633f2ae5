"""Users' own data: a .npz file, or a folder of images.

In a private run, whether a row becomes public follows from that row alone. One record more or less
then moves no other record and changes nothing that is public, which is what the run's ε assumes.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sojourn.config.keys import TaskSettings
from sojourn.config.settings import Settings
from sojourn.config.settings import load as load_settings
from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.tasks import array_files, image_folders, scaling, targets
from sojourn.tasks.datasets import TEST_SHARE, Found, Pair, Splits, check_pairs, splits_of
from sojourn.tasks.partition import uniforms

BYTES_AS_THEY_ARE = (0.0, 1 / 255)  # the mean and deviation that leave a pixel's number alone
NEARLY_BLACK = 16
MAX_JUDGED = 1000  # rows, by which images are told from tables


def load(settings: TaskSettings, is_private: bool) -> Splits:
    """Read the data. If it `is_private`, only its public rows decide anything about the model."""
    path = Path(settings.name)
    found = _read(path, settings)
    if is_private:
        found = _with_public_rows(found, _divide(found, settings, path), path)
    known = [pair for pair in found.pairs()[is_private:] if len(pair[0])]
    if path.is_dir():
        found = _with_known_labels(_as_photographed(found, known, path), is_private, path)
    elif (settings.targets or _kind_of_targets(known, settings, path)) == "classes":
        if not settings.targets and _could_be_amounts(known[0][1]):
            found = found.noting("If the targets are amounts, set task.targets=numbers.")
        found = _with_labels(found, is_private, path)
    else:
        found = _with_numbers(found, path)
    splits = _splits(found, path)
    if splits.outputs == 1 and splits.classes:
        raise InputError(
            f"All {'public ' * is_private}rows of {path} have the label {splits.classes[0]}, "
            "so there is nothing to tell apart. Add rows of other classes."
        )
    if path.is_file() and settings.standardise:
        splits = _in_raw_units(splits)
    return replace(splits, is_private=is_private)


def public_rows(config: Settings) -> dict[str, list[int]]:
    """List the training rows of a private run's data that become `test` and `validation` data.

    Rows count from 0. A folder's images count in the sorted order of their paths.
    """
    task = load_settings(config).task
    path = Path(task.name)
    division = _divide(_read(path, task), task, path)
    return {"test": division.test.tolist(), "validation": division.validation.tolist()}


def _read(path: Path, settings: TaskSettings) -> Found:
    if path.is_dir():
        found = image_folders.read(path, settings.image_size, lambda: settings.standardise)
    else:
        found = array_files.read(path, as_stored=not settings.standardise)
    for pair in found.pairs():
        check_pairs(pair, None, path)
    if len({x.shape[1:] for x, _ in found.pairs()}) > 1:
        shapes = " and ".join(str(x.shape) for x, _ in found.pairs())
        raise InputError(f"The parts of {path} differ in shape: their inputs are {shapes}.")
    if found.validation and not found.test:
        notice = f"{path} has no labelled test data, so its validation data is used for the test."
        return replace(found, test=found.validation, validation=None).noting(notice)
    return found


def _as_photographed(found: Found, known: list[Pair], source: Path) -> Found:
    """Keep one channel of grey images."""
    if (brightest := max(images.max() for images, _ in known)) < NEARLY_BLACK:
        found = found.noting(
            f"The images in {source} are nearly black: no pixel is above {brightest} of 255. "
            "If they use only a few of their 16 bits, save them as a .npz file, which is scaled."
        )
    if all((images == images[:, :1]).all() for images, _ in known):
        return found.map(lambda images, labels: (images[:, :1], labels))
    return found


def _kind_of_targets(known: list[Pair], settings: TaskSettings, source: Path) -> str:
    rows = [y.reshape(len(y), -1) for _, y in known]
    seen = np.concatenate([y for y in rows if y.shape[1] == rows[0].shape[1]])  # one may be one-hot
    if not settings.standardise:
        return targets.by_type(seen)
    inputs = known[0][0]
    of_images = scaling.are_pixels(inputs[:: 1 + len(inputs) // MAX_JUDGED])
    return targets.by_values(seen, of_images, source)


def _could_be_amounts(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind in "iuf" and len(np.unique(labels)) > 2


def _with_numbers(found: Found, source: Path) -> Found:
    shapes = {y.shape[1:] for _, y in found.pairs()}
    if len(shapes) > 1 and shapes != {(), (1,)}:
        raise InputError(f"The parts of {source} differ in the shape of their targets.")
    return found.map(lambda x, y: (x, targets.as_numbers(y, source).reshape(-1, *min(shapes))))


def _with_labels(found: Found, is_private: bool, source: Path) -> Found:
    found = found.map(lambda x, y: (x, targets.as_labels(y, source)))
    if len({y.dtype.kind == "U" for _, y in found.pairs()}) > 1:
        found = found.map(lambda x, y: (x, y.astype(str)))
    found = _with_known_labels(found, is_private, source)
    together = np.concatenate([y for _, y in found.pairs()])
    return found.map(lambda x, y: (x, targets.without_floats(y, together)))


def _with_known_labels(found: Found, is_private: bool, source: Path) -> Found:
    """Leave out private rows of a class that no public row has."""
    if not found.test:
        return found
    inputs, labels = found.train
    if not np.isin(labels, found.test[1]).any():
        raise InputError(f"The training and test data of {source} have no label in common.")
    is_known = np.isin(labels, np.concatenate([y for _, y in found.pairs()[1:]]))
    if is_known.all() or not is_private:
        return found
    unknown = np.unique(labels[~is_known])
    return replace(found, train=(inputs[is_known], labels[is_known])).noting(
        f"No public row has the label {', '.join(map(str, unknown[:10]))}, and a class "
        f"would reveal it. Rows left out for that: {np.count_nonzero(~is_known):,}. To train "
        "on them, add an example of each such label to the test set."
    )


def _splits(found: Found, source: Path) -> Splits:
    train = found.train
    if found.validation:
        inputs, labels = map(np.concatenate, zip(found.validation, train, strict=True))
        train = inputs, labels
    splits = splits_of(train, found.test, source).named(found.class_names)
    if found.validation:
        held, rows = np.split(np.arange(len(splits.train)), [len(found.validation[0])])
        splits = replace(
            splits, train=splits.train.subset(rows), validation=splits.train.subset(held)
        )
    return replace(splits, notices=found.notices)


def _in_raw_units(splits: Splits) -> Splits:
    def raw(rows: Any) -> Any:
        return replace(rows, pixels=BYTES_AS_THEY_ARE) if rows and rows.pixels else rows

    parts = {use: raw(getattr(splits, use)) for use in ("train", "test", "validation")}
    return replace(splits, **parts, in_raw_units=True)


class _Division(NamedTuple):
    """The numbers of the training rows that go to each use, counted from 0."""

    test: Ints  # none where the data comes with a test set
    validation: Ints
    private: Ints


def _divide(found: Found, settings: TaskSettings, source: Path) -> _Division:
    """Assign each row to its use. No seed takes part, so further runs make no more rows public."""
    test_share = 0.0 if found.test else TEST_SHARE
    validation_share = 0.0 if found.validation else (1 - test_share) * settings.validation
    use = np.digitize(uniforms(found.train, "public"), [test_share, test_share + validation_share])
    division = _Division(*(np.flatnonzero(use == index) for index in range(3)))
    if not (found.test or len(division.test)) or not len(division.private):
        raise InputError(f"{source} has too few rows to be divided. Add rows, or a test set.")
    return division


def _with_public_rows(found: Found, division: _Division, source: Path) -> Found:
    test, validation, private = ((found.train[0][rows], found.train[1][rows]) for rows in division)
    divided = replace(
        found, train=private, test=found.test or test, validation=found.validation or validation
    )
    return divided.noting(_public_notice(found, division, source))


def _public_notice(found: Found, division: _Division, source: Path) -> str:
    parts = ["its test set"] * bool(found.test) + ["its validation set"] * bool(found.validation)
    parts += [
        f"{len(rows):,} rows as {use} data (rows {', '.join(map(str, rows[:3]))}, …)"
        for use, rows in (("test", division.test), ("validation", division.validation))
        if len(rows)
    ]
    return (
        f"Part of {source} is public, and no ε covers it: {', and '.join(parts)}. "
        "sojourn.tasks.user_files.public_rows lists the rows."
    )
