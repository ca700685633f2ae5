"""GTSRB's files: their download, their tables in each usual layout, and a cache of the images."""

import contextlib
import csv
import hashlib
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image
from platformdirs import user_cache_path

from sojourn.errors import InputError
from sojourn.tasks.signs.names import NAMES

URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
# torchvision has the same sums for the test set. It trains on the smaller set of an earlier stage.
ARCHIVES = {
    "GTSRB_Final_Training_Images.zip": "md5:f33fd80ac59bff73c82d25ab499e03a3",
    "GTSRB_Final_Test_Images.zip": "md5:c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "md5:fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
TEST_LABELS = "GT-final_test.csv"
MAX_DEPTH = 3  # of the folders that unpacking may have put around the data
CACHE_FORMAT = 1
_REGION = (("Roi.X1", "Width"), ("Roi.Y1", "Height"), ("Roi.X2", "Width"), ("Roi.Y2", "Height"))


class Frame(NamedTuple):
    """One image, and the sign in it."""

    label: int
    path: str
    region: tuple[float, ...]  # left, top, right and bottom, as shares, so that a scaled copy fits

    @property
    def track(self) -> tuple[int, int]:
        """A training image's name ends in its track and frame. Each class counts tracks anew."""
        try:
            return self.label, int(self.path.rsplit("_", 1)[0][-5:])
        except ValueError:
            raise InputError(f"The name of {self.path} does not give its track.") from None


def download() -> Path:
    """Return the folder of the unpacked archives, which are fetched only once."""
    import pooch  # slow to import, and rarely needed

    folder = user_cache_path("sojourn") / "gtsrb"
    archives, partial = folder.with_suffix(".archives"), folder.with_suffix(".partial")
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                for name, checksum in ARCHIVES.items():
                    archive = pooch.retrieve(URL + name, checksum, name, archives)
                    shutil.unpack_archive(archive, partial)
                partial.rename(folder)
                shutil.rmtree(archives)
    except (OSError, ValueError) as error:
        cause = "a checksum differs" if type(error) is ValueError else type(error).__name__
        raise InputError(
            f"Cannot download GTSRB ({cause}). Unpack {', '.join(ARCHIVES)} from {URL} "
            "into a folder, and set task.path to it."
        ) from None
    return folder


def annotations(folder: Path) -> tuple[list[Frame], list[Frame]]:
    """List the training and test frames, from the makers' layout, torchvision's or Kaggle's."""
    found = _find(folder, "Final_Training/Images", "Training/00000", "Train.csv")
    if found is None:
        raise InputError(
            f"{folder} holds neither GTSRB/Final_Training, GTSRB/Training nor Train.csv. "
            "Set task.path to the folder that holds GTSRB/, or leave it out to download the data."
        )
    if found.suffix == ".csv":
        train, test = _table(found, found.parent), _table(found.with_name("Test.csv"), found.parent)
        return sorted(train), list(test)
    classes = found if found.name == "Images" else found.parent
    train_frames = [
        frame
        for each in classes.glob("[0-9]" * 5)
        for frame in _table(each / f"GT-{each.name}.csv", each)
    ]
    images = _find(folder, "Final_Test/Images")
    # The labels come in an archive of their own, which unpacks beside GTSRB/.
    labels = images and (_find(folder, TEST_LABELS) or images.parents[2] / TEST_LABELS)
    if not (train_frames and images and labels and labels.is_file()):
        archive = [*ARCHIVES][0 if not train_frames else 2 if images else 1]
        raise InputError(f"{folder} lacks a part of GTSRB. Unpack {archive} into it.")
    return sorted(train_frames), list(_table(labels, images))


def _find(folder: Path, *names: str) -> Path | None:
    patterns = ("[!._]*/" * depth + name for depth in range(MAX_DEPTH + 1) for name in names)
    return next((path for each in patterns for path in sorted(folder.resolve().glob(each))), None)


def _table(path: Path, images: Path) -> Iterator[Frame]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        if len(lines) < 2:
            raise ValueError("it lists no image")
        for row in csv.DictReader(lines, delimiter=";" if ";" in lines[0] else ","):
            if (label := int(row["ClassId"])) not in range(len(NAMES)):
                raise ValueError(f"there is no class {label}")
            # The second corner is the sign's last pixel, so the region ends after it.
            left, top, right, bottom = (
                min((int(row[corner]) + corner.endswith("2")) / int(row[side]), 1)
                for corner, side in _REGION
            )
            name = row.get("Path") or row["Filename"]
            yield Frame(label, f"{images}{os.sep}{name}", (left, top, right, bottom))
    except KeyError as error:
        raise InputError(
            f"{path} is not one of GTSRB's tables: it has no column {error}."
        ) from None
    except (OSError, ValueError, TypeError, ZeroDivisionError, csv.Error) as error:
        raise InputError(f"Cannot read GTSRB's table {path}: {error}.") from None


def images(frames: list[Frame], size: int) -> NDArray[np.uint8]:
    """Return the signs, cut out and scaled. They are read again only when a file has changed."""
    try:
        stats = (os.stat(frame.path) for frame in frames)  # noqa: PTH116 (a Path takes longer)
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    except OSError as error:
        raise InputError(f"GTSRB's tables list an image that cannot be read: {error}") from None
    regions = np.array([frame.region for frame in frames]).tobytes()
    key = _digest(CACHE_FORMAT, [frame.path for frame in frames], stamps, regions)
    cached = user_cache_path("sojourn") / "signs" / f"{_digest(frames[0].path, size)}.npz"
    damaged = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with contextlib.suppress(*damaged), cached.open("rb") as file, np.load(file) as stored:
        if stored["key"] == key:
            return np.asarray(stored["signs"])
    signs = np.stack([_cut_out(frame, size) for frame in frames])
    partial = cached.with_suffix(f".{os.getpid()}.npz")
    with contextlib.suppress(OSError):  # without a cache, the next run is only slower
        cached.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.savez(partial, key=key, signs=signs)
            partial.replace(cached)
        finally:
            partial.unlink(missing_ok=True)
    return signs


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _cut_out(frame: Frame, size: int) -> NDArray[np.uint8]:
    try:
        with Image.open(frame.path) as image:
            (left, top, right, bottom), (width, height) = frame.region, image.size
            box = left * width, top * height, right * width, bottom * height
            sign = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC, box)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {frame.path}: {error}") from None
    return np.ascontiguousarray(np.asarray(sign).transpose(2, 0, 1))
