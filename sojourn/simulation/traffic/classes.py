"""Classes of vehicles, by SUMO's names for them, and which of them `traffic.classes` keeps."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from sojourn.errors import InputError
from sojourn.simulation.traffic.frames import Frame, Frames, SumoFrames

# Each class with the other words for it. Of two classes that a label names, the earlier counts.
_WORDS = {
    "motorcycle": "motorbike motorcyclist",
    "moped": "",
    "truck": "lorry hgv",
    "bus": "publictransport",
    "coach": "",
    "bicycle": "bike biking bicyclist cyclist cycling ebike",
    "scooter": "escooter",
    "pedestrian": "ped person people walk walker walking foot",
    "wheelchair": "",
    "tram": "lightrail streetcar",
    "subway": "metro",
    "rail": "train railway railslow",
    "rail_urban": "cityrail",
    "rail_electric": "",
    "rail_fast": "",
    "cable_car": "",
    "ship": "boat ferry vessel",
    "aircraft": "airplane plane",
    "drone": "uav",
    "container": "",
    "taxi": "cab",
    "delivery": "van transport",
    "trailer": "",
    "emergency": "ambulance publicemergency",
    "authority": "police publicauthority",
    "army": "publicarmy",
    "passenger": "car auto automobile",
    **dict.fromkeys(("private", "vip", "hov", "evehicle", "custom1", "custom2", "ignoring"), ""),
}
_CLASS_OF = {
    word: name for name, words in _WORDS.items() for word in (name.replace("_", ""), *words.split())
}
_OFF_ROAD = {
    *("bicycle", "scooter", "pedestrian", "wheelchair", "tram", "subway", "rail", "rail_urban"),
    *("rail_electric", "rail_fast", "cable_car", "ship", "aircraft", "drone", "container"),
}
CLASSES = (*_WORDS, "other")

# SUMO's persons and containers are no vehicles, so no choice of classes keeps them.
PERSON, CONTAINER = "DEFAULT_PEDTYPE", "DEFAULT_CONTAINERTYPE"
SUMO_TYPES = {
    "DEFAULT_VEHTYPE": "passenger",
    "DEFAULT_TAXITYPE": "taxi",
    "DEFAULT_BIKETYPE": "bicycle",
    "DEFAULT_RAILTYPE": "rail",
    PERSON: "pedestrian",
    CONTAINER: "container",
}


@lru_cache(maxsize=4096)
def class_of(label: str) -> str:
    """Return the class that a label such as `Car` or `pt_tram` names, or `other`."""
    if name := SUMO_TYPES.get(label.partition("@")[0]) or _CLASS_OF.get(_joined(label)):
        return name
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", label)}
    return next((name for word, name in _CLASS_OF.items() if word in words), "other")


def _joined(label: str) -> str:
    return re.sub(r"[\W_]", "", label.lower())


class Selection:
    """The vehicles that `traffic.classes` asks for, and a count of those that it left out."""

    def __init__(self, text: str) -> None:
        names = {name.strip().lower() for name in text.split(",")} - {""}
        if not names:
            raise InputError("traffic.classes takes road, all, or a list as in passenger,bus.")
        self.listed = names - {"road", "all"}
        self._classes = {_CLASS_OF.get(_joined(name)) for name in names}
        if "all" in names:
            self._classes |= set(CLASSES)
        if "road" in names:
            self._classes |= set(CLASSES) - _OFF_ROAD
        self.left_out: Counter[str] = Counter()

    def keeps(self, label: str) -> bool:
        is_asked_for = class_of(label) in self._classes or label.lower() in self.listed
        return is_asked_for and label not in (PERSON, CONTAINER)

    def leave_out(self, label: str, vehicles: int = 1) -> None:
        self.left_out[f"left_out_{class_of(label)}"] += vehicles

    def check(self, source: object, labels: Collection[str], from_sumo: bool) -> None:
        """Refuse a listed name that is neither a class nor one of the source's own labels."""
        if self.listed and not any(labels):
            raise InputError(f"traffic.classes does not apply to {source}, which names no classes.")
        if from_sumo and "pedestrian" in {_CLASS_OF.get(name) for name in self.listed}:
            raise InputError(
                "traffic.classes cannot list SUMO's pedestrians: they are no vehicles."
            )
        for name in sorted(self.listed - {label.lower() for label in labels}):
            if _joined(name) not in _CLASS_OF:
                known = ", ".join(sorted(filter(None, labels))[:40])
                raise InputError(
                    f"traffic.classes lists {name!r}, which is no class. "
                    f"For {source} it takes road, all, {known}."
                )

    def sifted(self, frames: SumoFrames) -> Frames:
        """Yield SUMO's frames without the vehicles of other classes."""
        wanted, seen = np.array([self.keeps(name) for name in CLASSES]), set[int]()
        with contextlib.closing(frames):
            for frame in frames:
                kept = wanted[frame.classes]
                for trip, index in zip(frame.trips[~kept], frame.classes[~kept], strict=True):
                    if trip not in seen:
                        seen.add(trip)
                        self.leave_out(CLASSES[index])
                yield Frame(frame.trips[kept], frame.position_m[kept], frame.velocity_mps[kept])


def nobody_left(source: object, counts: Collection[str]) -> InputError | None:
    """Return the error for traffic without vehicles, if the choice of classes is its cause."""
    names = sorted(key.removeprefix("left_out_") for key in counts if key.startswith("left_out_"))
    message = (
        f"{source} has no vehicle of the classes in traffic.classes. It has: {', '.join(names)}. "
        "To train on other vehicles too: --set traffic.classes=all"
    )
    return InputError(message) if names else None
