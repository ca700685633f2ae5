"""Federated learning for vehicles that drive out of range, on Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sojourn.config import Config
    from sojourn.simulation.local import simulate
    from sojourn.tasks.drives import Drive
    from sojourn.tasks.task import Task

# Resolved on first use, so that `sojourn --help` and `sojourn.strategies` load no torch.
_HOMES = {
    "Config": "sojourn.config",
    "Drive": "sojourn.tasks.drives",
    "Task": "sojourn.tasks.task",
    "simulate": "sojourn.simulation.local",
}
__all__ = ["Config", "Drive", "Task", "simulate"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sojourn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
