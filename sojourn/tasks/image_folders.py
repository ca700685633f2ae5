"""Read a folder of images, in the layouts that data sets are downloaded in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sojourn.errors import InputError
from sojourn.tasks.datasets import USES, Found, Pair

# The last row's need a plug-in of Pillow's. Without it they are refused, so that no class vanishes.
IMAGE_SUFFIXES = {
    *(
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".jif",
        ".pjpeg",
        ".jp2",
        ".png",
        ".apng",
        ".webp",
        ".avif",
    ),
    *(".bmp", ".dib", ".gif", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".jxl", ".dcm"),
}
LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
NEARLY_WHITE = 240
_FILLERS = {"set", "data", "dataset", "split", "images", "imgs"}
_LAYOUT = "Give each class a folder of its images, directly or under train and test."


@dataclass(frozen=True)
class _Folder:
    path: Path
    files: list[Path]  # the images that lie directly in it
    children: list["_Folder"]  # those with images somewhere in them

    @property
    def name(self) -> str:
        return self.path.name

    def images(self) -> Iterator[Path]:
        yield from self.files
        for child in self.children:
            yield from child.images()


Classes = dict[str, _Folder]  # by name


def read(folder: Path, size: int, wants_validation: Callable[[], bool]) -> Found:
    """`wants_validation` is asked only where there is a validation folder beside a test folder."""
    others = list[Path]()
    root = _scan(folder, others, frozenset())
    uses = _layout(_unwrapped(root))
    if len(uses["train"]) < 2:
        found = f"only the class {next(iter(uses['train']))}" if uses["train"] else "no class"
        raise InputError(f"{folder} has {found}. {_LAYOUT}")
    if {"test", "validation"} <= uses.keys() and not wants_validation():
        del uses["validation"]
    files = {
        use: [(file, name) for name in sorted(classes) for file in sorted(classes[name].images())]
        for use, classes in uses.items()
    }
    pairs = {use: _pair(labelled, size) for use, labelled in files.items()}
    used = {file for labelled in files.values() for file, _ in labelled}
    notices = []
    if unused := {file.parent for file in root.images() if file not in used}:
        notices.append(
            f"The images in {_some(unused, folder)} are left out, "
            "since they are in no class of the training, validation or test data."
        )
    places = {each.path for classes in uses.values() for each in classes.values()}
    beside = {place.parent for place in places}
    # A table of labels beside the classes is usual. Anything in one, or an empty one, is not.
    if odd := [p for p in others if places & {*p.parents} or (p.parent in beside and p.is_dir())]:
        notices.append(f"These hold no image of a known format: {_some(set(odd), folder)}.")
    return Found(pairs["train"], pairs.get("test"), pairs.get("validation"), tuple(notices))


def _scan(path: Path, others: list[Path], above: frozenset[Path]) -> _Folder:
    """Find the images. All else that is not hidden goes to `others`."""
    files, children, above = [], [], above | {path.resolve()}
    try:
        entries = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read the folder {path}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in LITTER:
            continue
        if entry.is_dir() and entry.resolve() not in above:  # a link may lead in a circle
            child = _scan(entry, others, above)
            if child.files or child.children:
                children.append(child)
                continue
        if entry.suffix.lower() in IMAGE_SUFFIXES and not entry.is_dir():
            files.append(entry)
        else:
            others.append(entry)
    return _Folder(path, files, children)


def _unwrapped(folder: _Folder) -> _Folder:
    """Go down through folders that hold only one folder of folders, as unpacking leaves them."""
    while len(folder.children) == 1 and folder.children[0].children:
        folder = folder.children[0]
    return folder


def _layout(root: _Folder) -> dict[str, Classes]:
    """Return the classes for each use."""
    named = _by_use(root.children)
    if "train" in named and _is_split(named, root):
        train = _classes(_unwrapped(named["train"]))
        if not train:
            raise InputError(
                f"The images in {named['train'].path} are not sorted by class, and labels are not "
                f"read from tables or from the files' names. {_LAYOUT}"
            )
    elif root.children and all(_holds_only_splits(child) for child in root.children):
        within = {child.name: _by_use(child.children) for child in root.children}
        return {
            use: {name: own[use] for name, own in within.items() if use in own}
            for use in {use for own in within.values() for use in own}
        }
    else:
        # The classes lie at the top. `valid` may be one of them, but `test` hardly is.
        words = ("test", "testing", "val", "validation") if len(root.children) > 2 else ()
        named = {use: each for use, each in named.items() if _bare(each.name) in words}
        train = _classes(
            _Folder(root.path, [], [c for c in root.children if c not in named.values()])
        )
    held_out = {use: _labelled(each, train) for use, each in named.items() if use != "train"}
    return {"train": train} | {use: classes for use, classes in held_out.items() if classes}


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z]|set$|data$)", " ", name)
    return re.findall("[a-z]+", spaced.lower())


def _bare(name: str) -> str:
    return " ".join(word for word in _words(name) if word not in _FILLERS)


def _by_use(folders: list[_Folder]) -> dict[str, _Folder]:
    """Return the folders whose names speak of a use, such as `seg_train` or `Testing Data`."""
    found = {}
    for use in sorted({*USES.values()}):
        rivals = [each for each in folders if use in map(USES.get, _words(each.name))]
        rivals = [each for each in rivals if _bare(each.name) in USES] or rivals
        if len(sorted_out := [each for each in rivals if len(_unwrapped(each).children) > 1]) > 1:
            raise InputError(
                f"Both {sorted_out[0].path} and {sorted_out[1].name} could be the {use} data. "
                "Move one of them away."
            )
        if rivals:
            found[use] = (sorted_out or rivals)[0]
    return found


def _is_split(named: dict[str, _Folder], root: _Folder) -> bool:
    """Tell the training data from a class of trains."""
    train = named["train"]
    others = [child for child in root.children if child not in named.values()]
    if not others or sum(_bare(each.name) in USES for each in named.values()) > 1:
        return True
    kinds = {child.name for child in _unwrapped(train).children}
    if len(kinds) > 1 and len(named) == 1:
        for other in others:
            if len(own := {c.name for c in _unwrapped(other).children}) > 1 and not own & kinds:
                raise InputError(
                    f"{train.path} could be the training data, or a class beside {other.name}. "
                    f"Set task.name to that folder, or rename it."
                )
    return len(kinds) > 1


def _holds_only_splits(folder: _Folder) -> bool:
    uses = [USES.get(_bare(child.name)) for child in folder.children]
    return "train" in uses and None not in uses and not folder.files


def _classes(folder: _Folder) -> Classes:
    """Take each child for a class, unless what is in them looks more like the classes."""
    classes = {child.name: child for child in folder.children}
    inner = {name: {c.name for c in _unwrapped(each).children} for name, each in classes.items()}
    first = next(iter(inner.values()), set())
    for name, own in inner.items():
        is_alike = len(classes) > 1 and all(each == first for each in inner.values())
        if len(own) > 1 and (is_alike or own <= classes.keys() or "train" in map(_bare, own)):
            raise InputError(
                f"In {folder.path}, the classes could be {_some({*map(Path, classes)})}, or the "
                f"folders in {name}: {_some({*map(Path, own)})}. Set task.name to the folder "
                f"that holds the classes, or rearrange it. {_LAYOUT}"
            )
    return classes


def _labelled(folder: _Folder, known: Classes) -> Classes:
    """Return the classes of test or validation data, or none if its images have no labels."""
    while len(folder.children) == 1 and folder.children[0].name not in known:
        folder = folder.children[0]
    classes = {child.name: child for child in folder.children}
    if strange := {Path(name) for name in classes.keys() - known.keys()}:
        raise InputError(
            f"{folder.path} has {_some(strange)}, but the classes of the training data are "
            f"{_some({*map(Path, known)})}. Name them alike, or move those folders away."
        )
    return classes


def _some(paths: set[Path], within: Path = Path()) -> str:
    names = [str(path.relative_to(within)) for path in sorted(paths)]
    return ", ".join(names[:5] + ["…"] * (len(names) > 5))


def _pair(labelled: list[tuple[Path, str]], size: int) -> Pair:
    images = np.empty((len(labelled), 3, size, size), np.uint8)
    for row, (file, _) in enumerate(labelled):
        try:
            with Image.open(file) as opened:
                image = _as_seen(ImageOps.exif_transpose(opened), opened.format)
                images[row] = np.moveaxis(np.asarray(image.resize((size, size))), -1, 0)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"Cannot read the image {file}: {error}. Remove it, or save it as PNG or JPEG."
            ) from None
    return images, np.array([label for _, label in labelled])


def _as_seen(image: Image.Image, file_format: str | None) -> Image.Image:
    """Convert to RGB. Pillow alone would clip deep pixels, and show what lies under clear ones."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F":
            scale = 255.0 if values.max() <= 1 else 1.0
        else:
            is_deep = image.mode != "I" or file_format != "TIFF" or values.max() > 255
            scale = 1 / 256 if is_deep else 1.0
        image = Image.fromarray(np.clip(values * scale, 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        pixels = np.asarray(image)
        is_white = (pixels[pixels[..., 3] > 0, :3] >= NEARLY_WHITE).all()
        ground = Image.new("RGBA", image.size, "black" if is_white else "white")
        image = Image.alpha_composite(ground, image)
    return image.convert("RGB")
