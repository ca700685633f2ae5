"""A loaded task on its way to Ray's workers, which may share no folder with the server.

It goes through Ray's object store, so each machine fetches it once. Nothing is unpickled outside
a Ray worker, which runs its driver's code in any case.
"""

import logging
import sys
import sysconfig
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sojourn.client.workload import Workload
from sojourn.plugins import describe

KEY = "shipment"  # beside the run's settings
RAY_PATIENCE_S = 120.0


def offer(workload: Workload) -> dict[str, str]:
    """What to add to the settings, once Flower's Ray has started."""
    import ray

    give_up_s = time.monotonic() + RAY_PATIENCE_S
    while not ray.is_initialized() and time.monotonic() < give_up_s:
        time.sleep(0.05)
    if (
        len(ray.nodes()) == 1 and workload.loads_from_settings
    ):  # its workers can read the same files
        return {}
    own = [module for module in list(sys.modules.values()) if _is_users(module)]
    for module in own:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return {KEY: ray.cloudpickle.dumps(ray.put(workload)).hex()}
    except Exception as error:
        logging.getLogger("flwr.sojourn").warning(
            "The task cannot be sent (%s), so each machine needs its files at the same paths.",
            describe(error),
        )
        return {}
    finally:
        for module in own:
            ray.cloudpickle.unregister_pickle_by_value(module)


def fetch(run_config: Mapping[str, Any]) -> Any:
    ray = sys.modules.get("ray")
    if KEY not in run_config or ray is None or not ray.is_initialized():
        return None
    return ray.get(ray.cloudpickle.loads(bytes.fromhex(run_config[KEY])))


def _is_users(module: Any) -> bool:
    """Not installed, and so not to be expected on another machine."""
    file, name = vars(module).get("__file__"), vars(module).get("__name__", "")
    if not file or not Path(file).is_absolute() or sys.modules.get(name) is not module:
        return False
    installed = any(map(Path(file).is_relative_to, sysconfig.get_paths().values()))
    return not installed and name.partition(".")[0] not in ("sojourn", "__main__")
