"""Users' own data: a .npz file, or a folder of images.

In a private run, whether a row becomes public follows from that row alone. One record more or less
then moves no other record and changes nothing that is public, which is what the run's ε assumes.
"""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sojourn.config.keys import TaskSettings
from sojourn.config.settings import Settings
from sojourn.config.settings import load as load_settings
from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.tasks.datasets import TEST_SHARE, Pair, Splits, check_pairs, is_one_hot, splits_of
from sojourn.tasks.partition import uniforms

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
_INPUT_WORDS = {"x", "images", "inputs", "features", "data"}
_TARGET_WORDS = {"y", "labels", "targets", "target"}


def load(settings: TaskSettings, is_private: bool) -> Splits:
    """Read the data. If it `is_private`, only its public rows decide the model's shape."""
    path = Path(settings.name)
    train, test = _read(path, settings)
    division = _divide(train, test, settings.validation, path) if is_private else None
    if path.is_dir():
        shown = train[0][np.append(division.test, division.validation)] if division else train[0]
        if _is_grey(shown) and (not test or _is_grey(test[0])):
            train, test = (train[0][:, :1], train[1]), test and (test[0][:, :1], test[1])
    return (
        _private_splits(train, test, division, path) if division else splits_of(train, test, path)
    )


def public_rows(config: Settings) -> dict[str, list[int]]:
    """List the training rows of a private run's data that become `test` and `validation` data.

    Rows count from 0. A folder's images count in the sorted order of their paths.
    """
    task = load_settings(config).task
    path = Path(task.name)
    division = _divide(*_read(path, task), task.validation, path)
    return {"test": division.test.tolist(), "validation": division.validation.tolist()}


def _read(path: Path, settings: TaskSettings) -> tuple[Pair, Pair | None]:
    return _image_folder(path, settings.image_size) if path.is_dir() else _npz(path)


def _is_grey(images: NDArray[Any]) -> bool:
    return bool((images == images[:, :1]).all())


def _npz(path: Path) -> tuple[Pair, Pair | None]:
    """Read arrays named `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, or alike."""
    try:
        with np.load(path) as file:
            arrays = {name: file[name] for name in file.files}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npz file of plain arrays: {error}") from None

    def find(role: set[str], split: str) -> NDArray[Any] | None:
        names = []
        for name in arrays:
            words = set(name.lower().replace("-", "_").split("_"))
            if words & role and (words - role or {"train"}) == {split}:
                names.append(name)
        if len(names) > 1:
            raise InputError(f"{path} has both {names[0]} and {names[1]}; keep one of them.")
        return arrays[names[0]] if names else None

    x, y, test_x, test_y = (
        find(role, split) for split in ("train", "test") for role in (_INPUT_WORDS, _TARGET_WORDS)
    )
    if x is None or y is None or (test_x is None) != (test_y is None):
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. It needs x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    test = None if test_x is None or test_y is None else (_channels_first(test_x), test_y)
    return (_channels_first(x), y), test


def _image_folder(folder: Path, size: int) -> tuple[Pair, Pair | None]:
    """Read a folder for each class, found directly or under `train` and `test`."""
    children = {child.name.lower(): child for child in _visible(folder)}
    train = children.get("train") or children.get("training")
    test = next((children[name] for name in TEST_FOLDERS if name in children), None)
    return _images(train or folder, size), _images(test, size) if train and test else None


def _images(folder: Path, size: int) -> Pair:
    files = [
        (file, label.name)
        for label in _visible(folder)
        for file in sorted(label.rglob("[!.]*"))
        if file.suffix.lower() in IMAGE_SUFFIXES
    ]
    if not files:
        raise InputError(f"{folder} should hold a folder of images for each class.")
    images = np.empty((len(files), 3, size, size), np.uint8)
    for row, (file, _) in enumerate(files):
        try:
            with Image.open(file) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):  # converting would clip these, not scale them
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                pixels = np.asarray(image.convert("RGB").resize((size, size)))
                images[row] = np.moveaxis(pixels, -1, 0)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {file}: {error}") from None
    return images, np.array([label for _, label in files])


def _visible(folder: Path) -> list[Path]:
    children = sorted(child for child in folder.iterdir() if child.is_dir())
    return [child for child in children if not child.name.startswith((".", "__"))]


def _channels_first(inputs: NDArray[Any]) -> NDArray[Any]:
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        return np.moveaxis(inputs, 3, 1)
    return inputs


class _Division(NamedTuple):
    """The numbers of the training rows that go to each use, counted from 0."""

    test: Ints  # none where the data comes with a test set
    validation: Ints
    private: Ints


def _divide(train: Pair, test: Pair | None, validation_share: float, source: Path) -> _Division:
    """Assign each row to its use. No seed takes part, so further runs make no more rows public."""
    check_pairs(train, test, source)
    draws, test_share = uniforms(train, "public"), 0.0 if test else TEST_SHARE
    use = np.digitize(draws, [test_share, test_share + (1 - test_share) * validation_share])
    division = _Division(*(np.flatnonzero(use == index) for index in range(3)))
    if not (test or len(division.test)) or not len(division.private):
        raise InputError(f"{source} has too few rows to be divided. Add rows, or a test set.")
    return division


def _private_splits(train: Pair, test: Pair | None, division: _Division, source: Path) -> Splits:
    """Split the data, and take the kind of target and the classes from the public rows alone."""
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
        is_private=True,
    )


def _public_notice(division: _Division, source: Path) -> str:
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
