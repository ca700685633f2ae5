"""Users' own data: a .npz file, or a folder of images."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sojourn.errors import InputError
from sojourn.tasks.datasets import Pair, Splits, splits_of

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
_INPUT_WORDS = {"x", "images", "inputs", "features", "data"}
_TARGET_WORDS = {"y", "labels", "targets", "target"}


def npz(path: Path) -> Splits:
    """Arrays named `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, or alike."""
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
    return splits_of((_channels_first(x), y), test, path)


def image_folder(folder: Path, size: int) -> Splits:
    """A folder per class, either directly or under `train` and `test`."""
    children = {child.name.lower(): child for child in _visible(folder)}
    train = children.get("train") or children.get("training")
    test = next((children[name] for name in TEST_FOLDERS if name in children), None)
    pairs = [_images(part, size) for part in (train or folder, train and test) if part]
    if all((images == images[:, :1]).all() for images, _ in pairs):
        pairs = [(images[:, :1], labels) for images, labels in pairs]  # grey
    return splits_of(pairs[0], pairs[1] if len(pairs) > 1 else None, folder)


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
