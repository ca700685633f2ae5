"""The workload of this process: only the latest, which forked workers inherit."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from sojourn.client import shipment
from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload
from sojourn.config import Config, settings
from sojourn.config.plugins import describe
from sojourn.errors import InputError

UserConfig = dict[str, settings.Scalar]  # Flower exports this name only from 1.26

_loaded: list[tuple[UserConfig, Workload]] = []

forget_workload = _loaded.clear


def keep_workload(workload: Workload) -> None:
    _loaded[:] = [(settings.dump(workload.config), workload)]


def workload_of(run_config: UserConfig) -> Workload:
    if not _loaded or _loaded[0][0] != run_config:
        workload = shipment.fetch(run_config) or Supervised(settings.load(run_config))
        _loaded[:] = [(run_config, workload)]
    return _loaded[0][1]


@dataclass(frozen=True)
class Handover:
    """Prepares a worker of the local pool, which then has the very workload that the server has.

    Loading it anew is the last resort, since a task may draw its data at random, or be defined in
    a script or a notebook.
    """

    workload: Workload

    def __call__(self) -> None:
        keep_workload(self.workload)

    def __reduce__(self) -> tuple[Any, ...]:
        config = self.workload.config
        try:
            return partial, (_take_over, config, shipment.pack(self.workload))
        except Exception as error:
            _warn_of_loading_anew(config, error)
            return partial, (_take_over, config, None)


def _take_over(config: Config, packed: bytes | None) -> None:
    try:
        workload = shipment.unpack(packed, config.device) if packed else None
    except Exception as error:
        _warn_of_loading_anew(config, error)
        workload = None
    keep_workload(workload or Supervised(config))


def _warn_of_loading_anew(config: Config, error: Exception) -> None:
    """Raises for a task that a worker has no way to load."""
    problem = f"The task cannot be pickled for the workers ({describe(error)})"
    if config.task.name.startswith("__main__:"):
        raise InputError(f"{problem}. Move it to a file of its own, so that they can import it.")
    shipment.log.warning("%s, so each makes it anew. Seed any data that it draws.", problem)
