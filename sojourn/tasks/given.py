"""The name under which settings refer to a Task that a program has given as an object."""

import contextlib
import sys
from collections.abc import Iterator

from sojourn.errors import InputError
from sojourn.tasks.task import Task

# Like `__main__`, this name means the running program, so settings never turn it into a path.
NAME = "__given__:task"
sys.modules["__given__"] = sys.modules[__name__]

_given: list[Task] = []


@contextlib.contextmanager
def named(given: Task) -> Iterator[str]:
    """Yield the value of `task.name` that stands for this task during the block."""
    _given.append(given)
    try:
        yield NAME
    finally:
        _given.pop()


def task() -> Task:
    if not _given:
        raise InputError(
            "These settings are of a run whose Task was a Python object, which no file holds. "
            "Give it again: sojourn.simulate(settings, task=task), with resume=True to go on."
        )
    return _given[-1]
