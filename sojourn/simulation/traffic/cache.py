"""The traffic cache: frames on disk, in chunks, under a hash of the contents that made them.

The hashes ignore a file's place and age. Several runs may share the cache at once. Each cached
file has a checksum beside it, and one that does not match its checksum is made again.
"""

import contextlib
import gzip
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import unescape

import numpy as np
from platformdirs import user_cache_path

from sojourn.errors import InputError
from sojourn.simulation.traffic.frames import SumoFrame, SumoFrames

FORMAT = 3
CHUNK_FRAMES = 60  # a shorter chunk is the last

# SUMO's options that name files which it reads, with their synonyms. It writes the other files.
_INPUT_OPTIONS = re.compile(
    r"n|net|net-file|r|routes|route-files|a|additional|additional-files|w|weights|weight-files"
    r"|load-state|astar\.(all|landmark)-distances|device\.fcd-replay\.files?|g|gui-settings-file"
)
_HEADER = re.compile(rb"<!-- generated on .*?-->", re.DOTALL)  # its date would defeat the cache
_REFERENCE = re.compile(
    rb"<(?:include|variableSpeedSign|calibrator|rerouter)\b[^>]*?\s(?:href|file)\s*=\s*[\"']([^\"']+)"
)


def folder() -> Path:
    return user_cache_path("sojourn") / f"traffic-{FORMAT}"


def store(partial: Path, path: Path) -> None:
    """Move a file that has been written to its place in the cache."""
    _checksum_file(path).write_text(_checksum(partial, path))
    partial.replace(path)


def is_intact(path: Path) -> bool:
    try:
        return _checksum_file(path).read_bytes() == _checksum(path, path).encode()
    except (OSError, InputError):
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _checksum(file: Path, place: Path) -> str:
    """Hash the file with its name in the cache, so that no other cached file can pass for it."""
    return text_hash([place.parent.name, place.name, file_hash(file)])


def cached(fingerprint: str, compute: Callable[[], SumoFrames]) -> SumoFrames:
    """Yield the frames cached under this fingerprint, then compute and cache the rest."""
    chunks = folder() / fingerprint
    stored = 0
    while (chunk := _read(chunks / f"{stored}.npz")) is not None:
        yield from chunk
        if len(chunk) < CHUNK_FRAMES:
            return
        stored += 1
    # SUMO starts again from the beginning: resumed from a saved state, it drives differently.
    with contextlib.closing(compute()) as frames:
        fresh = itertools.islice(frames, stored * CHUNK_FRAMES, None)
        for index in itertools.count(stored):
            chunk = list(itertools.islice(fresh, CHUNK_FRAMES))
            with contextlib.suppress(OSError, InputError):  # without a cache the run is only slower
                _write(chunks / f"{index}.npz", chunk)
            yield from chunk
            if len(chunk) < CHUNK_FRAMES:
                return


def _read(path: Path) -> list[SumoFrame] | None:
    if not is_intact(path):
        return None
    try:
        with np.load(path) as stored:
            edges, trips, classes, motion = (
                stored[name] for name in ("edges", "trips", "classes", "motion")
            )
    except OSError:  # the cache may be deleted at any time
        return None
    spans = itertools.starmap(slice, itertools.pairwise(edges))
    return [SumoFrame(trips[at], motion[at, :2], motion[at, 2:], classes[at]) for at in spans]


def _write(path: Path, chunk: list[SumoFrame]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    motions = [np.hstack([frame.position_m, frame.velocity_mps]) for frame in chunk]
    partial = path.with_suffix(f".{os.getpid()}.partial.npz")
    np.savez(
        partial,
        edges=np.cumsum([0, *(len(frame.trips) for frame in chunk)]),
        trips=np.concatenate([np.empty(0, np.int64), *(frame.trips for frame in chunk)]),
        classes=np.concatenate([np.empty(0, np.int64), *(frame.classes for frame in chunk)]),
        motion=np.vstack([np.empty((0, 4)), *motions]),
    )
    store(partial, path)


def file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def files_hash(source: Path, files: list[Path]) -> str:
    """Hash one file, or a folder's files together with their names, which name vehicles."""
    return text_hash(f"{file.relative_to(source).as_posix()} {file_hash(file)}" for file in files)


def sumocfg_hash(config: Path) -> str:
    """Hash a SUMO configuration and all the files that it reads, without running SUMO."""
    try:
        elements = ElementTree.parse(config).iter()
    except (ElementTree.ParseError, ValueError, LookupError):
        return file_hash(config)  # SUMO will say what is wrong with it
    options = {e.tag: e.get("value") or e.get("v") or (e.text or "").strip() for e in elements}
    return options_hash({name: value for name, value in options.items() if value}, config.parent)


def options_hash(options: dict[str, str], folder: Path) -> str:
    """Hash SUMO's options, with each input file's contents in place of its name."""

    def lines() -> Iterator[str]:
        for name, value in sorted(options.items()):
            for item in value.split(","):
                path = find(item, folder) if _INPUT_OPTIONS.fullmatch(name) else None
                yield f"{name}={_sumo_file_hash(path) if path else item}"

    return text_hash(lines())


def text_hash(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:32]


def find(name: str, folder: Path) -> Path | None:
    """Return the file that SUMO opens for this name, which may hold variables and URL escapes."""
    name = os.path.expandvars(os.path.expanduser(name.strip()))  # noqa: PTH111
    paths = (folder / unquote(name), folder / name)
    return next((path for path in paths if path.is_file()), None)


def _sumo_file_hash(path: Path, parents: tuple[Path, ...] = ()) -> str:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # SUMO unpacks by content, not by name
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cannot be read: {error}.") from None
    hashes = [hashlib.sha256(_HEADER.sub(b"", content, count=1)).hexdigest()]
    for name in _REFERENCE.findall(content):
        included = find(unescape(os.fsdecode(name)), path.parent)
        if included and included.resolve() not in parents:
            hashes.append(_sumo_file_hash(included, (*parents, included.resolve())))
    return text_hash(hashes)
