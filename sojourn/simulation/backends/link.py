"""Messages between two local processes that take turns to speak."""

import mmap
import os
import pickle
import socket
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from flwr.app import Array

from sojourn.protocol.flower_internals import unchecked_array

BROKEN = (EOFError, OSError, pickle.UnpicklingError)
SHARED_BYTES = 4 << 20
_LENGTH_BYTES = 8


def shared_file() -> IO[bytes]:
    """A file without a name, for both ends of a link to map. Only Linux keeps it in memory."""
    in_memory = hasattr(os, "memfd_create")
    file = os.fdopen(os.memfd_create("link"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(SHARED_BYTES)
    return file


class Link:
    """Arrays go through shared memory while it has room, which takes a tenth of a socket's time."""

    def __init__(self, end: socket.socket, shared_descriptor: int) -> None:
        self.socket, self._shared = end, mmap.mmap(shared_descriptor, SHARED_BYTES)

    def send(self, message: object) -> None:
        room = memoryview(self._shared)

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

    def receive(self) -> Any:
        with self.socket.makefile("rb") as file:
            return pickle.load(file, buffers=self._buffers())

    def _buffers(self) -> Iterator[memoryview]:
        rest = memoryview(self._shared)
        while True:
            end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES])
            yield rest[_LENGTH_BYTES:end]
            rest = rest[end:]


def _reduce(array: Array) -> tuple[Any, ...]:
    return _rebuild, (array.dtype, array.shape, pickle.PickleBuffer(array.data), array.stype)


def _rebuild(dtype: str, shape: tuple[int, ...], data: bytes | memoryview, stype: str) -> Array:
    return unchecked_array(dtype, shape, bytes(data), stype)
