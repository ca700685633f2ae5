"""Encode a `state_dict` as JSON and raw bytes. Unlike a pickle, it can name no code to run.

A state holds numbers, text, bytes, arrays, tensors, random generators, Flower's records, and the
usual containers of these. What it holds twice is stored once.
"""

import importlib
import random
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

State = dict[str, Any]

_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, Counter, OrderedDict, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def state_of(plugin: Any) -> State:
    """Return a plug-in's `state_dict`, or without one, those of its attributes that are data."""
    if hasattr(plugin, "load_state_dict"):
        return dict(plugin.state_dict())
    return data_among(vars(plugin), plugin)


def data_among(attributes: Mapping[str, Any], owner: object) -> State:
    """Return the attributes that can be saved, and warn of a user's own that cannot."""
    data = {name: value for name, value in attributes.items() if is_data(value)}
    for name, value in attributes.items():
        is_function = callable(value) and not hasattr(value, "state_dict")
        if not (
            name in data or is_function or is_built_in(type(value)) or is_built_in(type(owner))
        ):
            warnings.warn(
                f"A checkpoint cannot hold {type(owner).__name__}.{name}, so a resumed run starts "
                "it afresh. If it changes during a run, define state_dict and load_state_dict.",
                stacklevel=1,
            )
    return data


def is_built_in(kind: object) -> bool:
    """Return whether this is a class of Sojourn or of Flower, and so not a user's."""
    return isinstance(kind, type) and kind.__module__.startswith(("flwr.", "sojourn."))


def restore(plugin: Any, state: Mapping[str, Any]) -> None:
    """Put back what `state_of` gave."""
    if hasattr(plugin, "load_state_dict"):
        plugin.load_state_dict(state)
    else:
        restore_attributes(plugin, state)


def restore_attributes(owner: object, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        present = getattr(owner, name, None)
        if isinstance(present, defaultdict):  # its factory is code, which is never stored
            setattr(owner, name, defaultdict(present.default_factory, value))
        else:
            setattr(owner, name, value)


class Encoder:
    def __init__(self) -> None:
        self.blob = bytearray()
        self._seen: dict[int, tuple[int, Any]] = {}  # each is held, so that its id is not reused

    def encode(self, item: Any) -> Any:
        """Return the item as JSON, with its bytes in `blob`. Raise TypeError if it is not data."""
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, np.generic):
            return ["scalar", self.encode(np.asarray(item))]
        if id(item) in self._seen:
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
            return ["ndarray", item.dtype.str, item.shape, self.encode(item.tobytes())]
        if kind.__module__.startswith("torch") and hasattr(item, "numpy"):
            return ["tensor", self.encode(item.numpy(force=True))]
        if kind is np.random.Generator:
            return ["generator", self.encode(item.bit_generator.state)]
        if kind is random.Random:
            return ["Random", self.encode(item.getstate())]
        if kind is deque:
            return ["deque", [self.encode(each) for each in item], item.maxlen]
        if kind is Array:
            return ["Array", item.dtype, item.shape, item.stype, self.encode(item.data)]
        if (name := "dict" if kind is defaultdict else kind.__name__) in _MAPPINGS:
            return [name, [[self.encode(key), self.encode(each)] for key, each in item.items()]]
        if name in _SEQUENCES:
            return [name, [self.encode(each) for each in item]]
        raise TypeError(f"a {kind.__name__} cannot be saved")


class Decoder:
    def __init__(self, blob: bytes) -> None:
        self._blob = blob
        self._seen: list[Any] = []

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["scalar", array]:
                return self.decode(array)[()]
            case ["again", index]:
                return self._seen[index]
            case list():
                self._seen.append(item := self._contents(encoded))
                return item
        return encoded

    def _contents(self, encoded: list[Any]) -> Any:
        match encoded:
            case ["bytes", start, stop]:
                return self._blob[start:stop]
            case ["ndarray", dtype, shape, data]:
                return np.frombuffer(self.decode(data), dtype).reshape(shape).copy()
            case ["tensor", array]:
                return importlib.import_module("torch").from_numpy(self.decode(array))
            case ["generator", state]:
                return generator(self.decode(state))
            case ["Random", state]:
                (restored := random.Random()).setstate(self.decode(state))
                return restored
            case ["deque", items, maxlen]:
                return deque(map(self.decode, items), maxlen)
            case ["Array", dtype, shape, stype, data]:
                return Array(dtype, tuple(shape), stype, self.decode(data))
            case [name, items] if name in _MAPPINGS:
                return _MAPPINGS[name]({self.decode(key): self.decode(each) for key, each in items})
            case [name, items] if name in _SEQUENCES:
                return _SEQUENCES[name](self.decode(each) for each in items)
        raise ValueError("an entry is of no known kind")


def generator(state: Mapping[str, Any]) -> np.random.Generator:
    """Return a random generator that goes on from this state of its bit generator."""
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def is_data(item: Any) -> bool:
    try:
        Encoder().encode(item)
    except (TypeError, RecursionError):
        return False
    return True
