"""Labelled data sets, read in their makers' file formats."""

import codecs
import gzip
import math
import pickle
import string
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy._core.multiarray import _reconstruct
from numpy.typing import NDArray
from platformdirs import user_cache_path

from sojourn.config.keys import TaskSettings
from sojourn.errors import InputError
from sojourn.numerics import Ints
from sojourn.tasks.task import Rows, as_tensor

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
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
# Two splits merge the small letters that look like their capitals.
_CAPITALS = string.digits + string.ascii_uppercase
EMNIST_CLASSES = {
    "balanced": _CAPITALS + "abdefghnqrt",
    "bymerge": _CAPITALS + "abdefghnqrt",
    "byclass": _CAPITALS + string.ascii_lowercase,
    "letters": "?" + string.ascii_uppercase,  # its labels begin at 1
    "digits": string.digits,
    "mnist": string.digits,
}
EMNIST_PIXELS = (0.175, 0.333)
OTHER_PIXELS = (0.5, 0.25)  # not measured on the data, which may be private
CIFAR_TRAIN_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
_CIFAR_SHAPE = (-1, 3, 32, 32)
_IDX_MAGIC = b"\0\0\x08"
TEST_SHARE = 1 / 6  # of data that comes without a test set

# What people call the parts of their data.
USES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "validation"),
}

Pair = tuple[NDArray[Any], NDArray[Any]]  # inputs and targets


@dataclass(frozen=True)
class Found:
    """What a user's file or folder holds."""

    train: Pair
    test: Pair | None
    validation: Pair | None
    notices: tuple[str, ...] = ()
    class_names: Sequence[str] = ()  # of the labels 0, 1, 2, …

    def pairs(self) -> list[Pair]:
        return [pair for pair in (self.train, self.test, self.validation) if pair]

    def map(self, change: Callable[[NDArray[Any], NDArray[Any]], Pair]) -> Self:
        test, validation = (pair and change(*pair) for pair in (self.test, self.validation))
        return replace(self, train=change(*self.train), test=test, validation=validation)

    def noting(self, notice: str) -> Self:
        return replace(self, notices=(*self.notices, notice))


@dataclass(frozen=True)
class Splits:
    """A data set that has not been shared out yet, and what its source knows about it."""

    train: Rows
    test: Rows
    outputs: int  # classes, or numbers to predict
    validation: Rows | None = None  # by default, a share of the training rows
    notices: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # their names, or none where numbers are predicted
    is_private: bool = False  # no training row may then decide anything about another
    tracks: Ints | None = None  # numbers the training rows; those with one number stay together
    model: str | None = None  # the default, where the inputs' shape does not tell the best
    light_varies: bool = False  # so each image's brightness and contrast should be evened out
    in_raw_units: bool = False  # so the inputs, and numbers to predict, should be standardised

    def named(self, names: Sequence[str]) -> Self:
        """Give the classes, if they are numbers from 0 or 1, these names."""
        for first in (0, 1):
            known = {str(number): name for number, name in enumerate(names, first)}
            if known.keys() >= {*self.classes}:
                return replace(self, classes=tuple(known[each] for each in self.classes))
        return self


def splits_of(
    train: Pair, test: Pair | None, source: Path, pixels: tuple[float, float] = OTHER_PIXELS
) -> Splits:
    """Check and convert the data. Targets other than floats are labels, numbered in order."""
    check_pairs(train, test, source)
    pairs = [_for_training(pair) for pair in (train, test) if pair]
    if len({(inputs.shape[1:], targets.shape[1:]) for inputs, targets in pairs}) > 1:
        raise InputError(f"The training and test data of {source} differ in shape.")
    outputs, classes = math.prod(pairs[0][1].shape[1:]), tuple[str, ...]()
    if pairs[0][1].dtype.kind != "f":
        names = np.unique(np.concatenate([targets for _, targets in pairs]))
        pairs = [(inputs, np.searchsorted(names, targets)) for inputs, targets in pairs]
        outputs, classes = len(names), tuple(names.astype(str).tolist())
    parts = [
        Rows(as_tensor(x), as_tensor(y), np.arange(len(y)), pixels if x.dtype == np.uint8 else None)
        for x, y in pairs
    ]
    if test is None:
        order = np.random.default_rng(0).permutation(len(parts[0]))
        held = math.ceil(TEST_SHARE * len(order))
        parts = [parts[0].subset(order[held:]), parts[0].subset(order[:held])]
    return Splits(parts[0], parts[1], outputs, classes=classes)


def check_pairs(train: Pair, test: Pair | None, source: Path) -> None:
    for inputs, targets in filter(None, (train, test)):
        if not (inputs.ndim and targets.ndim) or len(inputs) != len(targets) or not len(inputs):
            raise InputError(
                f"{source} has inputs of {inputs.shape} for targets of {targets.shape}."
            )
        if inputs.dtype.kind not in "fiub":
            raise InputError(f"The inputs in {source} are {inputs.dtype}, and not numbers.")
        if not all(np.isfinite(part).all() for part in (inputs, targets) if part.dtype.kind == "f"):
            raise InputError(f"{source} holds NaN or infinity. Fill those in, or drop their rows.")


def _for_training(pair: Pair) -> Pair:
    inputs, targets = pair
    if inputs.dtype != np.uint8 or inputs.ndim < 4:
        inputs = inputs.astype(np.float32).reshape(len(inputs), *inputs.shape[1:] or (1,))
    return inputs, targets


def fashion_mnist_sample(settings: TaskSettings) -> Splits:
    if settings.path:
        raise InputError("The sample is built in. To read task.path, set task.name=fashion-mnist.")
    return _fashion(SAMPLE_FOLDER)


def fashion_mnist(settings: TaskSettings) -> Splits:
    if settings.path:
        return _fashion(Path(settings.path))
    return _fashion(DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else _download_fashion())


def emnist(settings: TaskSettings) -> Splits:
    folder = _given_folder(settings, "NIST's gzip.zip")
    folder = folder / "gzip" if (folder / "gzip").is_dir() else folder
    pairs = [_idx_pair(folder, f"emnist-{settings.split}-{part}") for part in ("train", "test")]
    train, test = ((images.swapaxes(2, 3), labels) for images, labels in pairs)  # stored mirrored
    return splits_of(train, test, folder, EMNIST_PIXELS).named(EMNIST_CLASSES[settings.split])


def cifar10(settings: TaskSettings) -> Splits:
    folder = _given_folder(settings, "CIFAR-10 archive")
    images, labels = zip(*(_cifar_batch(folder, name) for name in CIFAR_TRAIN_BATCHES), strict=True)
    train = np.concatenate(images), np.concatenate(labels)
    return splits_of(train, _cifar_batch(folder, "test_batch"), folder).named(CIFAR_CLASSES)


def _fashion(folder: Path) -> Splits:
    train, test = _idx_pair(folder, "train"), _idx_pair(folder, "t10k")
    return splits_of(train, test, folder, FASHION_PIXELS).named(FASHION_CLASSES)


def _idx_pair(folder: Path, prefix: str) -> Pair:
    images = read_idx(folder, f"{prefix}-images-idx3-ubyte")
    return images[:, None], read_idx(folder, f"{prefix}-labels-idx1-ubyte")


def _given_folder(settings: TaskSettings, archive: str) -> Path:
    if not settings.path:
        raise InputError(f"{settings.name} needs task.path: the folder of the unpacked {archive}.")
    return Path(settings.path)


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


def read_idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """Read the file `name` or `name.gz`, in the IDX format of MNIST and its relatives."""
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if len(raw) < 4 or not raw.startswith(_IDX_MAGIC):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
        values = np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3])
        if len(values) != math.prod(shape):
            raise ValueError(f"it promises {math.prod(shape)} values and holds {len(values)}")
        return values.reshape(shape)
    except FileNotFoundError:
        raise InputError(f"{folder} has neither {name} nor {name}.gz. Check task.path.") from None
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def write_idx(path: Path, values: NDArray[np.uint8]) -> None:
    header = _IDX_MAGIC + bytes([values.ndim]) + np.array(values.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


class ArraysOnly(pickle.Unpickler):
    """An unpickler that can only build NumPy arrays, since a pickle may run any code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": _reconstruct, "ndarray": np.ndarray, "dtype": np.dtype}
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _cifar_batch(folder: Path, name: str) -> Pair:
    """Read one batch file of CIFAR-10, in the binary or the Python version."""
    places = [f"{name}.bin", name]
    places += [f"cifar-10-batches-bin/{name}.bin", f"cifar-10-batches-py/{name}"]
    path = next((folder / place for place in places if (folder / place).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {name}. Set task.path to the unpacked CIFAR-10 archive.")
    try:
        if path.suffix == ".bin":
            rows = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            return rows[:, 1:].reshape(_CIFAR_SHAPE), rows[:, 0]
        with path.open("rb") as file:
            batch = ArraysOnly(file, encoding="bytes").load()
        return batch[b"data"].reshape(_CIFAR_SHAPE), np.array(batch[b"labels"])
    except (OSError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not a CIFAR-10 batch: {error}.") from None
