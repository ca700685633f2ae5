"""Labelled data sets, in their makers' file layouts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path

from sojourn.errors import InputError
from sojourn.tasks import idx
from sojourn.tasks.examples import Rows

SAMPLE_FOLDER = Path(__file__).parent / "fashion_mnist_sample"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# The MD5 sums that the data set's makers publish.
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
FASHION_PIXELS = (0.286, 0.353)  # mean and deviation


@dataclass(frozen=True)
class Splits:
    train: Rows
    test: Rows


def labelled(
    inputs: NDArray[Any], labels: NDArray[Any], pixels: tuple[float, float], source: Path
) -> Rows:
    if labels.ndim != 1 or len(inputs) != len(labels) or not len(labels):
        raise InputError(f"{source} has {len(inputs)} inputs but labels of shape {labels.shape}.")
    return Rows(torch.tensor(inputs), torch.tensor(labels).long(), np.arange(len(labels)), *pixels)


def fashion_mnist_sample(folder: Path | None) -> Splits:
    if folder:
        raise InputError("The sample is built in. To read task.path, set task.name=fashion-mnist.")
    return fashion_mnist(SAMPLE_FOLDER)


def fashion_mnist(folder: Path | None) -> Splits:
    folder = folder or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else _download_fashion())

    def split(name: str) -> Rows:
        images = idx.read(folder, f"{name}-images-idx3-ubyte")
        labels = idx.read(folder, f"{name}-labels-idx1-ubyte")
        return labelled(images[:, None], labels, FASHION_PIXELS, folder)

    return Splits(split("train"), split("t10k"))


def _download_fashion() -> Path:
    import pooch  # slow to import, and rarely needed

    folder = user_cache_path("sojourn") / "fashion-mnist"
    try:
        for name, checksum in FASHION_FILES.items():
            pooch.retrieve(FASHION_URL + name, checksum, name, folder)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot download Fashion-MNIST ({type(error).__name__}). Install Debian's "
            "dataset-fashion-mnist, or set task.path to a folder with its four files."
        ) from None
    return folder
