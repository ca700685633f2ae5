"""Compressed uploads: the interface of a codec, and how its arrays travel in a reply.

A reply holds the codec's arrays as the record `compressed`. Its model record keeps only the
statistics, such as running moments, which are sent as they are.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import ArrayLike, NDArray

from sojourn.errors import BadReplyError
from sojourn.protocol import records
from sojourn.protocol.weights import Layout, Received, Vector, Weights, pack, view

COMPRESSED = "compressed"
_STATE = "sojourn.codec"

Arrays = dict[str, NDArray[Any]]


@runtime_checkable
class Codec(Protocol):
    """Compresses the change that a vehicle has made to the parameters."""

    def encode(self, change: Vector, state: Arrays) -> Mapping[str, ArrayLike]:
        """On the vehicle, return the arrays to send. What is put in `state` stays with it."""

    def decode(self, arrays: Arrays, size: int) -> ArrayLike:
        """On the server, return the change that these arrays stand for, as `size` values."""


@dataclass(frozen=True)
class CompressionMod:
    """A Flower mod that encodes each update, for a rule that is given the same `codec`.

    buffers: the names of float arrays that are statistics, as for a rule.
    """

    codec: Codec
    buffers: Collection[str] = ()

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if not records.is_training(message):
            return call_next(message, context)
        received = Received.of(message, self.buffers)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        state, model = from_record(context.state.get(_STATE)), records.arrays_of(reply)
        encoded = self.codec.encode(received.change_in(reply).parameters, state)
        context.state[_STATE] = to_record(state)
        statistics = ArrayRecord({name: model[name] for name in received.layout.statistic_names})
        others = {name: record for name, record in reply.content.items() if record is not model}
        content = others | {records.ARRAYS: statistics, COMPRESSED: to_record(encoded)}
        return Message(RecordDict(content), reply_to=message)


def decode_reply(codec: Codec, reply: Message, sent: ArrayRecord) -> None:
    """Give a compressed reply its whole model back, in place, or raise BadReplyError."""
    if reply.has_error() or COMPRESSED not in reply.content:
        return
    statistics = records.arrays_of(reply)
    layout = Layout(sent, buffers=statistics.keys())
    base = layout.flatten(sent)
    try:
        change = decode(codec, reply.content.pop(COMPRESSED), layout.parameter_count)
    except Exception as error:  # whatever one vehicle sends must not end the run
        raise BadReplyError(f"it cannot be decoded ({type(error).__name__}: {error})") from None
    model = layout.record(Weights(base.parameters + change, base.statistics))
    model.update(statistics.items())
    reply.content[records.ARRAYS] = model


def decode(codec: Codec, record: Any, size: int) -> Vector:
    change = np.asarray(codec.decode(from_record(record), size))
    if change.shape != (size,):
        raise ValueError(f"decode returned the shape {change.shape}, and not ({size},)")
    if not np.isfinite(change).all():
        raise ValueError("decode returned NaN or infinity")
    return change


def to_record(values: Mapping[str, Any]) -> ArrayRecord:
    """Return arrays, tensors or numbers as a record. Raise TypeError for anything else."""
    record = ArrayRecord()
    for name, value in values.items():
        array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
        if array.dtype.kind not in "fiubc":
            raise TypeError(f"{name!r} is a {type(value).__name__}, and not an array of numbers")
        record[name] = pack(array)
    return record


def from_record(record: Any) -> Arrays:
    """Return a record's arrays as copies that may be changed. With no record there are none."""
    return {name: view(array).copy() for name, array in (record or {}).items()}
