"""The workload of this process: only the latest, which forked workers inherit."""

from flwr.app import UserConfig

from sojourn import settings
from sojourn.client import shipment
from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload

_loaded: list[tuple[UserConfig, Workload]] = []

forget_workload = _loaded.clear


def keep_workload(workload: Workload) -> None:
    _loaded[:] = [(settings.dump(workload.config), workload)]


def workload_of(run_config: UserConfig) -> Workload:
    if not _loaded or _loaded[0][0] != run_config:
        workload = shipment.fetch(run_config) or Supervised(settings.load(run_config))
        _loaded[:] = [(run_config, workload)]
    return _loaded[0][1]
