"""Messages between two local processes that take turns to speak."""

import ctypes
import pickle
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray
from typing import Any

from flwr.app import Array, Message

from sojourn.flower_internals import unchecked_array

BROKEN = (EOFError, OSError, pickle.UnpicklingError)
SHARED_BYTES = 4 << 20
_LENGTH_BYTES = 8


@dataclass
class Link:
    """Arrays go through shared memory while it has room, which takes a tenth of a socket's time."""

    socket: socket.socket
    _shared: Any

    @classmethod
    def pair(cls) -> tuple["Link", "Link"]:
        shared, (one, other) = RawArray(ctypes.c_ubyte, SHARED_BYTES), socket.socketpair()
        return cls(one, shared), cls(other, shared)

    def send(self, message: Message) -> None:
        room = memoryview(self._shared).cast("B")

        def does_not_fit(buffer: pickle.PickleBuffer) -> bool:
            nonlocal room
            if (end := _LENGTH_BYTES + len(data := buffer.raw())) > len(room):
                return True
            room[:_LENGTH_BYTES], room[_LENGTH_BYTES:end] = len(data).to_bytes(_LENGTH_BYTES), data
            room = room[end:]
            return False

        with self.socket.makefile("wb") as file:
            pickler = pickle.Pickler(file, 5, buffer_callback=does_not_fit)
            pickler.dispatch_table = {Array: _reduce}
            pickler.dump(message)

    def receive(self) -> Message:
        with self.socket.makefile("rb") as file:
            return pickle.load(file, buffers=self._buffers())  # type: ignore[no-any-return]

    def _buffers(self) -> Iterator[memoryview]:
        rest = memoryview(self._shared).cast("B")
        while True:
            end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES])
            yield rest[_LENGTH_BYTES:end]
            rest = rest[end:]


def _reduce(array: Array) -> tuple[Any, ...]:
    return _rebuild, (array.dtype, array.shape, pickle.PickleBuffer(array.data), array.stype)


def _rebuild(dtype: str, shape: tuple[int, ...], data: bytes | memoryview, stype: str) -> Array:
    return unchecked_array(dtype, shape, bytes(data), stype)
