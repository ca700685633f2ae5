"""Ctrl-C as a request to stop at the end of the round."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from sojourn.rounds.dispatch import log


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and a second raises KeyboardInterrupt as usual."""
    asked = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        asked.set()
        log.warning("Stopping after this round. Press Ctrl-C again to stop now.")

    signal.signal(signal.SIGINT, defer)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
