"""A model's arrays as flat vectors, and back."""

import io
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from numpy.typing import NDArray

from sojourn.errors import BadReplyError
from sojourn.protocol.flower_internals import unchecked_array
from sojourn.protocol.records import arrays_of

Vector = NDArray[np.floating[Any]]

RUNNING_MOMENTS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Weights:
    parameters: Vector
    # Counters, running moments and other buffers. They are only ever averaged: amplified, or
    # carried on by momentum, a variance could turn negative.
    statistics: Vector


@dataclass(frozen=True)
class _Slot:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_statistic: bool
    span: slice


class Layout:
    """Where each of a model's arrays lies in its Weights.

    buffers: the names of statistics that neither their type nor their name gives away.
    """

    def __init__(self, record: ArrayRecord, buffers: Collection[str] = ()) -> None:
        self._slots: dict[str, _Slot] = {}
        ends = {False: 0, True: 0}
        for name, array in record.items():
            dtype = np.dtype(array.dtype)
            is_statistic = dtype.kind != "f" or name.endswith(RUNNING_MOMENTS) or name in buffers
            span = slice(ends[is_statistic], ends[is_statistic] + math.prod(array.shape))
            ends[is_statistic] = span.stop
            self._slots[name] = _Slot(tuple(array.shape), dtype, is_statistic, span)
        self.parameter_count, self.statistic_count = ends[False], ends[True]
        self.statistic_names = [name for name, slot in self._slots.items() if slot.is_statistic]
        statistics = [self._slots[name] for name in self.statistic_names]
        self.is_counter = np.repeat(
            np.array([slot.dtype.kind != "f" for slot in statistics], bool),
            [math.prod(slot.shape) for slot in statistics],
        )
        self.variance_spans = [
            slot.span for name, slot in self._slots.items() if name.endswith("running_var")
        ]
        floats = {slot.dtype for slot in self._slots.values() if not slot.is_statistic}
        self._dtype = np.result_type(np.float32, *floats)

    def flatten(self, record: ArrayRecord) -> Weights:
        """Return the record's weights. Raise BadReplyError unless they are finite and fit."""
        arrays = dict(record.items())
        if odd := sorted(arrays.keys() ^ self._slots.keys()):
            kind = "lacks" if odd[0] in self._slots else "has the unknown"
            raise BadReplyError(f"it {kind} array {odd[0]!r}")
        weights = Weights(
            np.empty(self.parameter_count, self._dtype), np.empty(self.statistic_count)
        )
        for name, slot in self._slots.items():
            try:
                values = view(arrays[name])
            except (ValueError, TypeError, EOFError):
                raise BadReplyError(f"its array {name!r} cannot be read") from None
            if values.shape != slot.shape or values.dtype.kind not in "fiub":
                raise BadReplyError(
                    f"its array {name!r} is {values.dtype} {values.shape}, "
                    f"not {slot.dtype} {slot.shape}"
                )
            _part(weights, slot)[:] = values.reshape(-1)
        if not (np.isfinite(weights.parameters).all() and np.isfinite(weights.statistics).all()):
            raise BadReplyError("its arrays hold NaN or infinity")
        return weights

    def record(self, weights: Weights) -> ArrayRecord:
        record = ArrayRecord()
        for name, slot in self._slots.items():
            values = _part(weights, slot).reshape(slot.shape)
            if slot.dtype.kind == "f":
                largest = np.finfo(slot.dtype).max
                least = (
                    0 if name.endswith("running_var") else -largest
                )  # against rounding in a mask
                values = np.clip(values, least, largest)
            else:
                values = np.rint(values)
            record[name] = pack(np.asarray(values, slot.dtype))
        return record


@dataclass(frozen=True)
class Received:
    """The model as a node received it. Take it before the app runs, which may change it."""

    layout: Layout
    weights: Weights

    @classmethod
    def of(cls, message: Message, buffers: Collection[str] = ()) -> Self:
        layout = Layout(arrays_of(message), buffers)
        return cls(layout, layout.flatten(arrays_of(message)))

    def change_in(self, reply: Message) -> Weights:
        trained = self.layout.flatten(arrays_of(reply))
        np.subtract(trained.parameters, self.weights.parameters, out=trained.parameters)
        return Weights(trained.parameters, trained.statistics - self.weights.statistics)


def _part(weights: Weights, slot: _Slot) -> Vector:
    return (weights.statistics if slot.is_statistic else weights.parameters)[slot.span]


# An Array holds a .npy file. For a small model, writing and parsing its header takes longer
# than a training step, and a run sees the same few headers throughout.
@lru_cache(maxsize=4096)
def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


_name = lru_cache(maxsize=None)(str)


def pack(values: NDArray[Any]) -> Array:
    dtype = _name(values.dtype)
    data = b"".join([_header(dtype, values.shape), np.ascontiguousarray(values).data])
    return unchecked_array(dtype, values.shape, data)


def view(array: Array) -> NDArray[Any]:
    """Return an Array's values, read-only and without a copy where that is possible."""
    header = _header(array.dtype, tuple(array.shape))
    if not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)
