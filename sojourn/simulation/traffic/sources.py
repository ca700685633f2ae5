"""Find out what kind of traffic `traffic.source` names, and open it as frames."""

import contextlib
import itertools
import math
import re
import tempfile
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sojourn.config import Config
from sojourn.config.keys import TrafficSettings
from sojourn.config.settings import TRACI_SCHEME
from sojourn.errors import InputError
from sojourn.numerics import stream
from sojourn.simulation.traffic import cache, generated, legs, networks, sumo_frames
from sojourn.simulation.traffic.classes import CLASSES, Selection
from sojourn.simulation.traffic.frames import CAR_PARK_M, Frame, Traffic
from sojourn.simulation.traffic.programs import Scenario
from sojourn.simulation.traffic.traces.geojson import is_json
from sojourn.simulation.traffic.traces.tables import companions, head_of

GENERATORS: dict[str, Callable[..., Scenario]] = {
    "grid": generated.grid,
    "highway": generated.highway,
}
_MAPS = ("net", "osm", "osm.pbf")
_ONLY_FOR = {
    "density": (*GENERATORS, *_MAPS),
    "speed_mps": (*GENERATORS,),
    "length_m": ("highway",),
    "columns": ("table",),
    "time_unit": ("table", "geojson"),
    "length_unit": ("table",),
    "frame_rate": ("table", "geojson"),
    "live": (*GENERATORS, *_MAPS, "sumocfg", "traci"),
    "gui": (*GENERATORS, *_MAPS, "sumocfg"),
}
_WITH_CLASSES = ("sumocfg", "traci", "fcd", "table", "geojson")

# Formats that stream have the large limits. The others are read into memory.
LIMITS_GB = {
    "fcd": 256,
    "table": 256,
    "osm": 4,
    "osm.pbf": 0.5,
    "net": 2,
    "ns2": 1,
    "gpx": 0.25,
    "geojson": 0.25,
    "sumocfg": 0.01,
}
MAX_FILES = 100_000
_ROOTS = {
    "configuration": "sumocfg",
    "sumoConfiguration": "sumocfg",
    "net": "net",
    "osm": "osm",
    **dict.fromkeys(("fcd-export", "emission-export", "full-export", "battery-export"), "fcd"),
    "gpx": "gpx",
}
_TRACE_FILE = re.compile(
    r"[^.].*\.(csv|tsv|txt|dat|plt|parquet|gpx|geojson[ls]?)(\.gz|\.bz2)?", re.IGNORECASE
)
_NOTES = re.compile(
    r"(readme|license|licence|source|notes|copying)\b.*|labels\.txt|.*(recording|tracks)Meta\.csv",
    re.IGNORECASE,
)


def open_traffic(config: Config, resources: contextlib.ExitStack) -> Traffic:
    """Open the traffic. Its processes and files last until `resources` is closed."""
    settings = config.traffic
    traffic = _open(config, resources)
    if isinstance(traffic.frames, Generator):  # closing it ends whatever computes the frames
        resources.callback(traffic.frames.close)
    count = math.ceil(settings.duration / traffic.step_s) if settings.duration else None
    frames: Iterator[Frame] = itertools.islice(traffic.frames, count)
    if settings.tempo != 1:
        frames = (replace(f, velocity_mps=f.velocity_mps * settings.tempo) for f in frames)
    if count and (whole := traffic.legs):
        kept = traffic.frame_range[:count]
        traffic = replace(traffic, legs=lambda: legs.until(whole(), kept.stop), frame_range=kept)
    endless = traffic.endless and not count
    return replace(traffic, frames=frames, step_s=traffic.step_s / settings.tempo, endless=endless)


def digest(config: Config) -> str:
    """Hash the contents of all files that the traffic is read from. Return "" if there are none.

    It depends neither on where the files lie nor on their age, and it runs and converts nothing.
    """
    source = config.traffic.source
    kind, files = identify(source)
    if kind == "sumocfg":
        return cache.sumocfg_hash(Path(source))
    return _files_hash(Path(source), files) if files else ""


def _files_hash(source: Path, files: list[Path]) -> str:
    own = cache.files_hash(source, files)
    beside = dict.fromkeys(other for file in files for other in companions(file).values())
    return cache.text_hash([own, *map(cache.file_hash, beside)]) if beside else own


def _open(config: Config, resources: contextlib.ExitStack) -> Traffic:
    settings = config.traffic
    kind, files = identify(settings.source)
    for name, applies_to in _ONLY_FOR.items():
        if getattr(settings, name) and kind not in applies_to:
            raise InputError(
                f"traffic.{name.replace('_', '-')} does not apply to {settings.source}."
            )
    selection = Selection(settings.classes)
    if selection.listed and kind not in _WITH_CLASSES:
        raise InputError(f"A list in traffic.classes does not apply to {settings.source}.")
    if kind in ("sumocfg", "traci"):
        selection.check(settings.source, CLASSES[:-1], from_sumo=True)

    if kind == "parked":
        return _parked(config.fleet.size, config.seed)
    if kind == "traci":
        frames, step_s = resources.enter_context(sumo_frames.attached(settings.source))
        return Traffic(selection.sifted(frames), step_s, counts=selection.left_out)
    scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="sojourn-")))
    if kind not in (*GENERATORS, *_MAPS, "sumocfg"):
        from sojourn.simulation.traffic.traces.conversion import open_trace  # loads DuckDB

        return open_trace(kind, files, _files_hash(Path(settings.source), files), settings, scratch)

    scenario, counts = _scenario(kind, settings, config.seed, scratch)
    if settings.live or settings.gui:
        frames = resources.enter_context(sumo_frames.started(scenario, settings.gui))
    else:
        frames = cache.cached(scenario.fingerprint(), lambda: sumo_frames.record(scenario))
    projection = partial(networks.projection_of, scenario.net)
    streets = partial(networks.streets_of, scenario.net)
    counted = ChainMap(counts, selection.left_out)  # it grows as the frames are read
    endless = kind != "sumocfg"
    return Traffic(
        selection.sifted(frames), scenario.frame_s, endless, projection, streets, counted
    )


def _scenario(
    kind: str, settings: TrafficSettings, seed: int, scratch: Path
) -> tuple[Scenario, dict[str, int]]:
    given = settings.model_dump(include={"density", "speed_mps", "length_m"}, exclude_none=True)
    path, counts = Path(settings.source), dict[str, int]()
    if kind in GENERATORS:
        return GENERATORS[kind](scratch, seed, **given), counts
    if kind == "sumocfg":
        return Scenario.read(path, scratch), counts
    if kind != "net":
        packing = path.suffix.lower() if path.suffix.lower() in (".gz", ".bz2") else ""
        path, counts = networks.from_osm(path, kind + packing, scratch)
    return networks.on_network(path, settings.source, scratch, seed, **given), counts


def _parked(count: int, seed: int) -> Traffic:
    position_m = stream(seed, "car park").uniform(-CAR_PARK_M, CAR_PARK_M, (count, 2))
    frame = Frame(np.arange(count), position_m, np.zeros((count, 2)))
    return Traffic(itertools.repeat(frame), step_s=1.0, endless=True)


def identify(name: str) -> tuple[str, list[Path]]:
    """Return the kind of a source, judged by its content, and its files. Check their size."""
    if name.startswith(TRACI_SCHEME):
        return "traci", []
    if name in ("parked", *GENERATORS):
        return name, []
    if not (source := Path(name)).exists():
        raise InputError(
            f"traffic.source is not grid, highway or parked, and there is no {source}."
        )
    files = _traces_in(source) if source.is_dir() else [source]
    kind = _kind(files[0])
    if source.is_dir() and (
        {_kind(file) for file in files} != {kind} or kind not in ("table", "gpx", "geojson")
    ):
        raise InputError(f"{source} should hold only tables, only GPX or only GeoJSON files.")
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
    if path.name.lower().endswith((".sumocfg", ".sumo.cfg")):
        return "sumocfg"  # whatever its root is called. SUMO will say if it is wrong
    if is_json(path, head):
        return "geojson"
    text = re.sub(
        r"<!--.*?-->|<[?!][^>]*>",
        "",
        head.replace(b"\0", b"").decode("ascii", "ignore"),
        flags=re.DOTALL,
    )
    if root := re.match(r"\s*<(?:\w+:)?([\w-]+)", text):
        if root[1] not in _ROOTS:
            raise InputError(
                f"{path} is XML of <{root[1]}>, not a scenario, network, map or trace. "
                "Of SUMO's outputs, --fcd-output has the vehicles' positions."
            )
        return _ROOTS[root[1]]
    return "ns2" if "$node_(" in text else "table"
