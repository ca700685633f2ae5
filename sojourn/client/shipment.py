"""A loaded task on its way to workers that do not inherit it: spawned ones, and Ray's.

Ray's may share no folder with the server. The task goes through Ray's object store, so each machine
fetches it once. Nothing is unpickled outside a worker, which runs its driver's code in any case.
"""

import io
import logging
import sys
import sysconfig
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sojourn.client import gpus
from sojourn.client.workload import Workload, device_of
from sojourn.config.plugins import describe
from sojourn.config.settings import AUTO

KEY = "shipment"  # beside the run's settings
RAY_TIMEOUT_S = 120.0

log = logging.getLogger("flwr.sojourn")


def pack(workload: Workload) -> bytes:
    """The workload with the user's code, and with a host copy of each tensor's memory.

    Unlike plain pickling, torch.save needs no GPU to be read, and writes the memory that many
    vehicles' tensors share only once.
    """
    import cloudpickle  # which a real node does not have

    own = [module for module in list(sys.modules.values()) if _is_users(module)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        torch.save((workload, torch.get_default_dtype()), file := io.BytesIO(), cloudpickle, 5)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def unpack(packed: bytes, device_name: str | None) -> Workload:
    """What was on the sender's GPU goes to the device that this name means here."""
    device = device_of(device_name)

    def place(storage: Any, origin: str) -> Any:
        return storage if origin == "cpu" else storage.to(device=device)

    sent: tuple[Workload, torch.dtype] = torch.load(io.BytesIO(packed), place, weights_only=False)
    workload, dtype = sent
    torch.set_default_dtype(dtype)  # the user's code may have set it, and is not run again here
    if workload.device.type != "cpu":
        workload.device = device
    return workload


def offer(workload: Workload) -> dict[str, str | bool]:
    """What to add to the settings, once Flower's Ray has started."""
    import ray

    give_up_s = time.monotonic() + RAY_TIMEOUT_S
    while not ray.is_initialized() and time.monotonic() < give_up_s:
        time.sleep(0.05)
    added: dict[str, str | bool] = {gpus.KEY: True} if workload.device.type == "cuda" else {}
    if len(ray.nodes()) == 1 and workload.loads_from_settings:
        return added  # its workers can read the same files
    try:
        return added | {KEY: ray.cloudpickle.dumps(ray.put(pack(workload))).hex()}
    except Exception as error:
        log.warning(
            "The task cannot be sent (%s), so each machine needs its files at the same paths.",
            describe(error),
        )
        return added


def fetch(run_config: Mapping[str, Any]) -> Workload | None:
    ray = sys.modules.get("ray")
    if KEY not in run_config or ray is None or not ray.is_initialized():
        return None
    packed = ray.get(ray.cloudpickle.loads(bytes.fromhex(run_config[KEY])))
    return unpack(packed, None if run_config["device"] == AUTO else run_config["device"])


def _is_users(module: Any) -> bool:
    """Not installed, and so not to be expected on another machine."""
    names = getattr(module, "__dict__", {})
    file, name = Path(names.get("__file__") or ""), names.get("__name__", "")
    if file.suffix != ".py" or not file.is_absolute() or sys.modules.get(name) is not module:
        return False
    installed = any(map(file.is_relative_to, sysconfig.get_paths().values()))
    installed |= not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return not installed and name.partition(".")[0] not in ("sojourn", "__main__")
