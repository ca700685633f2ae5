"""A run's state as JSON and raw arrays, and back. Unlike a pickle, it can name no code to run.

A class that has state lists those attributes in `SAVED`, and is restored in place. What they
hold must be plain data, arrays, Flower records, or one of our dataclasses, tuples or enums.
"""

import dataclasses
import enum
import importlib
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from sojourn.flower_internals import set_message_id

_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, Counter, OrderedDict, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)}


class Writer:
    def __init__(self) -> None:
        self.blob = bytearray()
        self._seen: dict[int, tuple[int, Any]] = {}  # the object is held, so that its id stays its

    def state(self, owner: Any) -> Any:
        if hasattr(owner, "SAVED"):
            return {"parts": {name: self.state(getattr(owner, name)) for name in owner.SAVED}}
        if isinstance(owner, np.random.Generator):
            return {"generator": owner.bit_generator.state}
        if hasattr(owner, "load_state_dict"):
            return {"state_dict": self.value(owner.state_dict())}
        return {"value": self.value(owner)}

    def value(self, item: Any) -> Any:
        """Raises TypeError for what is not data."""
        kind = type(item)
        if item is None or kind in (bool, int, float, str):
            return item
        if isinstance(item, enum.Enum):
            return ["enum", _name(kind), item.value]
        if isinstance(item, np.generic):
            return ["scalar", self.value(np.asarray(item))]
        if id(item) in self._seen:  # one attempt may stand in several lists
            return ["again", self._seen[id(item)][0]]
        encoded = self._contents(item)
        self._seen[id(item)] = len(self._seen), item
        return encoded

    def _contents(self, item: Any) -> list[Any]:
        kind = type(item)
        if kind is bytes:
            self.blob += item
            return ["bytes", len(self.blob) - len(item), len(self.blob)]
        if kind is np.ndarray and not item.dtype.hasobject:
            return ["ndarray", item.dtype.str, item.shape, self.value(item.tobytes())]
        if kind.__module__.startswith("torch") and hasattr(item, "numpy"):
            return ["tensor", self.value(item.numpy(force=True))]
        if kind is Array:
            return ["Array", item.dtype, item.shape, item.stype, self.value(item.data)]
        if kind is Message:
            about = item.metadata
            return [
                "Message",
                self.value(item.content),
                about.dst_node_id,
                about.message_type,
                about.message_id,
            ]
        if (name := "dict" if kind is defaultdict else kind.__name__) in _MAPPINGS:
            return [name, [[self.value(key), self.value(each)] for key, each in item.items()]]
        if name in _SEQUENCES:
            return [name, [self.value(each) for each in item]]
        if _is_record(kind):
            names = getattr(kind, "_fields", None) or [f.name for f in dataclasses.fields(item)]
            return [
                "record",
                _name(kind),
                {name: self.value(getattr(item, name)) for name in names},
            ]
        raise TypeError(f"a {kind.__name__} cannot be saved")


class Reader:
    def __init__(self, blob: bytes) -> None:
        self._blob = blob
        self._seen: list[Any] = []

    def restore(self, owner: Any, state: Any) -> Any:
        """The owner with its state put back, or else the value that replaces it."""
        if "value" in state:
            return self.value(state["value"])
        if "generator" in state:
            owner.bit_generator.state = state["generator"]
        elif "state_dict" in state:
            owner.load_state_dict(self.value(state["state_dict"]))
        else:
            # What an earlier release did not save keeps the value that it starts with.
            for name in filter(state["parts"].__contains__, owner.SAVED):
                setattr(owner, name, self.restore(getattr(owner, name), state["parts"][name]))
        return owner

    def value(self, encoded: Any) -> Any:
        match encoded:
            case ["enum", name, value]:
                return _resolve(name)(value)
            case ["scalar", array]:
                return self.value(array)[()]
            case ["again", index]:
                return self._seen[index]
            case list():
                item = self._contents(encoded)
                self._seen.append(item)
                return item
        return encoded

    def _contents(self, encoded: list[Any]) -> Any:
        match encoded:
            case ["bytes", start, stop]:
                return self._blob[start:stop]
            case ["ndarray", dtype, shape, data]:
                return np.frombuffer(self.value(data), dtype).reshape(shape).copy()
            case ["tensor", array]:
                return importlib.import_module("torch").from_numpy(self.value(array))
            case ["Array", dtype, shape, stype, data]:
                return Array(dtype, tuple(shape), stype, self.value(data))
            case ["Message", content, node, kind, message_id]:
                message = Message(self.value(content), node, kind)
                set_message_id(message, message_id)
                return message
            case ["record", name, fields]:
                return _resolve(name)(**{key: self.value(each) for key, each in fields.items()})
            case [name, items] if name in _MAPPINGS:
                return _MAPPINGS[name]({self.value(key): self.value(each) for key, each in items})
            case [name, items]:
                return _SEQUENCES[name](self.value(each) for each in items)
        raise ValueError("an entry is of no known kind")


def is_data(item: Any) -> bool:
    try:
        Writer().value(item)
    except (TypeError, RecursionError):
        return False
    return True


def _is_record(kind: type) -> bool:
    is_data = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return is_data and kind.__module__.startswith("sojourn.")


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


def _resolve(name: str) -> Any:
    module, _, attribute = name.partition(":")
    kind = (
        getattr(importlib.import_module(module), attribute)
        if module.startswith("sojourn.")
        else None
    )
    if not (isinstance(kind, type) and (_is_record(kind) or issubclass(kind, enum.Enum))):
        raise ValueError(f"{name} is not one of our records")
    return kind
