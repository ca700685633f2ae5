"""A Grid of local processes, each running the ClientApp.

The standard library's pools would send every array through a pipe, and cannot say which task a
dead worker had. `benchmarks/plumbing.py` compares this one with `ProcessPoolExecutor`.
"""

import contextlib
import gc
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import IO, Any

import cloudpickle
from flwr.app import Array, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from sojourn.config.plugins import describe
from sojourn.errors import RunFailedError
from sojourn.protocol.flower_internals import (
    LocalGrid,
    ensure_task_identity,
    error_reply,
    set_message_id,
    unchecked_array,
)

EXIT_TIMEOUT_S = 5.0  # for a worker that has hung up to end by itself
BROKEN = (EOFError, OSError, pickle.UnpicklingError)
SHARED_BYTES = 4 << 20
_LENGTH_BYTES = 8

Prepare = Callable[[], None] | None

# multiprocessing's own spawn would run the user's main script again in each worker.
_SPAWNED = """
import sys; sys.path[:] = sys.argv[4:]
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from sojourn.simulation.backends.pool import _serve_spawned
_serve_spawned(*map(int, sys.argv[1:4]))
"""


def shared_file() -> IO[bytes]:
    """Return a nameless file for both ends of a link to map. Only Linux keeps it in memory."""
    in_memory = hasattr(os, "memfd_create")
    file = os.fdopen(os.memfd_create("link"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(SHARED_BYTES)
    return file


class Link:
    """Joins two processes that send alternately. Arrays go through shared memory if they fit."""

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


@dataclass
class _Worker:
    process: BaseProcess | subprocess.Popen[bytes]
    link: Link
    queue: deque[Message] = field(default_factory=deque)  # the first is being worked on


class WorkerPool(LocalGrid):
    def __init__(
        self,
        app: ClientApp,
        workers: int,
        fork: bool = True,
        prepare: Prepare = None,
    ) -> None:
        """Start the workers.

        fork: forked workers share the loaded data and start at once, but CUDA rules them out.
        prepare: is run in each new worker. Unless they are forked, it and `app` are pickled.
        """
        super().__init__()
        self._app, self._prepare = app, prepare
        self._forks = fork and sys.platform == "linux"
        self._ids = itertools.count()
        self._replies: dict[str, Message] = {}
        self._workers: dict[int, _Worker] = {}
        self._start(range(workers))

    def get_node_ids(self) -> list[int]:
        return list(self._workers)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            set_message_id(message, ids[-1])
            worker = self._workers[message.metadata.dst_node_id]
            worker.queue.append(message)
            if len(worker.queue) == 1:
                _send(worker, message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._receive(timeout_s=0)
        return [self._replies.pop(i) for i in message_ids if i in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, began_s = self.push_messages(messages), time.monotonic()
        while any(i not in self._replies for i in ids):
            left_s = None if timeout is None else began_s + timeout - time.monotonic()
            if left_s is not None and left_s <= 0:
                break
            self._receive(left_s)
        return self.pull_messages(ids)

    def close(self) -> None:
        for worker in self._workers.values():
            _stop(worker)

    def _start(self, nodes: Sequence[int]) -> None:
        """Start these workers. Raise if one fails to, since its successor would fare no better."""
        try:
            for node in nodes:
                self._workers[node] = self._launch(node)
            if not self._forks:
                duties = cloudpickle.dumps((self._app, self._prepare))
                for node in nodes:
                    _send(self._workers[node], duties)
            for node in nodes:
                _await_ready(self._workers[node])
        except BaseException:
            self.close()
            raise

    def _launch(self, node: int) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs, shared_file() as shared:
            link = Link(ours, shared.fileno())
            if not self._forks:
                passed = [theirs.fileno(), shared.fileno()]
                command = [sys.executable, "-c", _SPAWNED, *map(str, [node, *passed, *sys.path])]
                spawned = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed)
                return _Worker(spawned, link)

            def serve() -> None:
                # With no other copy of the parent's ends open, the parent's death reads as EOF.
                for end in (link, *(worker.link for worker in self._workers.values())):
                    end.socket.close()
                _serve(node, Link(theirs, shared.fileno()), lambda: (self._app, self._prepare))

            forked = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
            forked.start()
            return _Worker(forked, link)

    def _receive(self, timeout_s: float | None) -> None:
        ready = wait([w.link.socket for w in self._workers.values() if w.queue], timeout_s)
        for node, worker in list(self._workers.items()):
            if worker.link.socket not in ready:
                continue
            message = worker.queue.popleft()
            try:
                reply = worker.link.receive()
            except BROKEN:
                reply = error_reply(message, f"its worker died (code {_stop(worker)})")
                self._start([node])
                self._workers[node].queue = worker.queue
            self._replies[message.metadata.message_id] = reply
            if worker.queue:
                _send(self._workers[node], worker.queue[0])


def _send(worker: _Worker, message: Message | bytes) -> None:
    with contextlib.suppress(OSError):  # a dead worker is noticed when we read from it
        worker.link.send(message)


def _await_ready(worker: _Worker) -> None:
    try:
        problem = worker.link.receive()
    except BROKEN:
        problem = (
            f"it died with code {_stop(worker, EXIT_TIMEOUT_S)}. "
            "If memory is short, set fewer `workers`"
        )
    if problem:
        raise RunFailedError(f"A worker process could not start: {problem.rstrip('.')}.")


def _stop(worker: _Worker, grace_s: float = 0.0) -> int | None:
    """End a worker and return its exit code, which is its own if it ends within `grace_s`."""
    process = worker.process
    worker.link.socket.close()
    if isinstance(process, BaseProcess):
        process.join(grace_s)
        process.kill()
        process.join()
        return process.exitcode
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace_s)
    process.kill()
    return process.wait()


def _serve_spawned(node: int, socket_descriptor: int, shared_descriptor: int) -> None:
    end = socket.socket(fileno=socket_descriptor)
    end.set_inheritable(False)  # or a program that the task starts would hide this worker's death
    link = Link(end, shared_descriptor)
    _serve(node, link, lambda: pickle.loads(link.receive()))


def _serve(node: int, link: Link, duties: Callable[[], tuple[ClientApp, Prepare]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # on waking, do not push the server aside before it has sent all
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    ensure_task_identity()
    context = Context(0, node, {"partition-id": node}, RecordDict(), {})
    with contextlib.suppress(*BROKEN):
        try:
            app = _prepared(*duties())
        except Exception as error:
            link.send(describe(error))
            return
        link.send("")  # no problem
        while True:
            message = link.receive()
            try:
                reply = app(message, context)
            except Exception as error:
                reply = error_reply(message, f"{type(error).__name__}: {error}")
            link.send(reply)


def _prepared(app: ClientApp, prepare: Prepare) -> ClientApp:
    """This is a function of its own so that `prepare` and the data that it carried are freed."""
    gc.freeze()  # or each collection would walk, and so copy, all that was inherited
    if prepare:
        prepare()
    return app
