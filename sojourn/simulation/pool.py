"""A Grid of local processes, each running the ClientApp."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from sojourn.flower_internals import LocalGrid, ensure_task_identity, error_reply, set_message_id
from sojourn.simulation.link import BROKEN, Link


@dataclass
class _Worker:
    process: BaseProcess
    link: Link
    queue: deque[Message] = field(default_factory=deque)  # the first is being worked on


class WorkerPool(LocalGrid):
    def __init__(
        self,
        app: ClientApp,
        workers: int,
        fork: bool = True,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        """Forked workers share the loaded data and start at once, but CUDA rules them out.

        prepare: is run in each new worker.
        """
        super().__init__()
        self._app, self._prepare = app, prepare
        self._forks = fork and sys.platform == "linux"
        self._ids = itertools.count()
        self._replies: dict[str, Message] = {}
        self._workers: dict[int, _Worker] = {}
        for node in range(workers):
            self._workers[node] = self._start(node)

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
                _send(worker)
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

    def _start(self, node: int) -> _Worker:
        context: Any = multiprocessing.get_context("fork" if self._forks else "spawn")
        ours, theirs = Link.pair()
        inherited = [ours, *(w.link for w in self._workers.values())] if self._forks else []
        process = context.Process(
            target=_serve, args=(self._app, node, theirs, inherited, self._prepare), daemon=True
        )
        process.start()
        theirs.socket.close()
        return _Worker(process, ours)

    def _receive(self, timeout_s: float | None) -> None:
        ready = wait([w.link.socket for w in self._workers.values() if w.queue], timeout_s)
        for node, worker in list(self._workers.items()):
            if worker.link.socket not in ready:
                continue
            message = worker.queue.popleft()
            try:
                reply = worker.link.receive()
            except BROKEN:
                _stop(worker)
                reply = error_reply(message, f"its worker died (code {worker.process.exitcode})")
                self._workers[node] = self._start(node)
                self._workers[node].queue = worker.queue
            self._replies[message.metadata.message_id] = reply
            if worker.queue:
                _send(self._workers[node])


def _send(worker: _Worker) -> None:
    with contextlib.suppress(OSError):  # a dead worker is noticed when we read from it
        worker.link.send(worker.queue[0])


def _stop(worker: _Worker) -> None:
    worker.process.kill()
    worker.process.join()
    worker.link.socket.close()


def _serve(
    app: ClientApp, node: int, link: Link, inherited: list[Link], prepare: Callable[[], None] | None
) -> None:
    # With no other copy of the parent's ends open, the parent's death reads as EOF here.
    for end in inherited:
        end.socket.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # on waking, do not push the server aside before it has sent all
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # or each collection would walk, and so copy, all that was inherited
    ensure_task_identity()
    if prepare:
        prepare()
    context = Context(0, node, {"partition-id": node}, RecordDict(), {})
    with contextlib.suppress(*BROKEN):
        while True:
            message = link.receive()
            try:
                reply = app(message, context)
            except Exception as error:
                reply = error_reply(message, f"{type(error).__name__}: {error}")
            link.send(reply)
