"""What a traffic file is, by its content, and whether it is within the limits."""

import re
from pathlib import Path

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.tables import head_of

# Formats that stream have the large limits. The others are read into memory.
LIMITS_GB = {
    "fcd": 256,
    "table": 256,
    "osm": 4,
    "osm.pbf": 0.5,
    "net": 2,
    "ns2": 1,
    "gpx": 0.25,
    "sumocfg": 0.01,
}
MAX_FILES = 100_000
_ROOTS = {
    "configuration": "sumocfg",
    "sumoConfiguration": "sumocfg",
    "net": "net",
    "osm": "osm",
    "fcd-export": "fcd",
    "gpx": "gpx",
}
_TRACE_FILE = re.compile(r"[^.].*\.(csv|tsv|txt|dat|plt|parquet|gpx)(\.gz|\.bz2)?", re.IGNORECASE)
_NOTES = re.compile(r"(readme|license|licence|source|notes|copying)\b.*", re.IGNORECASE)


def identify(source: Path) -> tuple[str, list[Path]]:
    """The kind, and the files to read."""
    if not source.exists():
        raise InputError(
            f"traffic.source is not grid, highway or parked, and there is no {source}."
        )
    files = _traces_in(source) if source.is_dir() else [source]
    kind = _kind(files[0])
    if source.is_dir() and (
        {_kind(file) for file in files} != {kind} or kind not in ("table", "gpx")
    ):
        raise InputError(f"{source} should hold only tables, or only GPX files.")
    sizes = [file.stat().st_size for file in files]
    if (size_gb := (sum(sizes) if kind == "table" else max(sizes)) / 1e9) > LIMITS_GB[kind]:
        raise InputError(
            f"{source} has {size_gb:.2f} GB; the limit for {kind} is {LIMITS_GB[kind]} GB."
        )
    return kind, files


def _traces_in(folder: Path) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        if (
            _TRACE_FILE.fullmatch(path.name)
            and not _NOTES.fullmatch(path.name)
            and path.stat().st_size
        ):
            files.append(path)
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} holds more than {MAX_FILES:,} traces.")
    if not files:
        raise InputError(f"{folder} holds no tables or GPX files. For a scenario, name its file.")
    return sorted(files)


def _kind(path: Path) -> str:
    if not (head := head_of(path)).strip():
        raise InputError(f"{path} is empty.")
    if b"OSMHeader" in head[:32]:
        return "osm.pbf"
    text = re.sub(
        r"<!--.*?-->|<[?!][^>]*>",
        "",
        head.replace(b"\0", b"").decode("ascii", "ignore"),
        flags=re.DOTALL,
    )
    if root := re.match(r"\s*<(?:\w+:)?([\w-]+)", text):
        if root[1] not in _ROOTS:
            raise InputError(
                f"{path} is XML of <{root[1]}>, not a scenario, network, map or trace."
            )
        return _ROOTS[root[1]]
    if path.suffix.lower() == ".sumocfg":
        return "sumocfg"  # SUMO will say what is wrong with it
    return "ns2" if "$node_(" in text else "table"
