"""How a loaded task reaches the workers that do not inherit it: spawned ones, and Ray's.

Ray's may share no folder with the server. The task goes through Ray's object store, so each machine
fetches it once. Nothing is unpickled outside a worker, which runs its driver's code in any case.
"""

import io
import logging
import os
import sys
import sysconfig
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sojourn.client.app import has_workload, keep_workload
from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload, device_of
from sojourn.config import Config, registry, settings
from sojourn.config.plugins import describe
from sojourn.errors import InputError
from sojourn.tasks import given

# These two keys travel to Ray's workers beside the run's settings.
WORKLOAD_KEY, GPU_KEY = "broadcast", "on-gpu"
KEYS = frozenset((WORKLOAD_KEY, GPU_KEY))
RAY_TIMEOUT_S = 120.0
_VISIBLE = "CUDA_VISIBLE_DEVICES"

log = logging.getLogger("flwr.sojourn")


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
            return partial, (_take_over, config, pack(self.workload))
        except Exception as error:
            _warn_of_loading_anew(config, error)
            return partial, (_take_over, config, None)


def _take_over(config: Config, packed: bytes | None) -> None:
    try:
        workload = unpack(packed, config.device) if packed else None
    except Exception as error:
        _warn_of_loading_anew(config, error)
        workload = None
    keep_workload(workload or Supervised(config))


def _warn_of_loading_anew(config: Config, error: Exception) -> None:
    """Warn, or raise if the run names code that a worker has no way to import."""
    problem = f"The task cannot be pickled for the workers ({describe(error)})"
    if any(name.startswith(("__main__:", given.NAME)) for name in _workers_code(config)):
        raise InputError(f"{problem}. Move it to a file of its own, so that they can import it.")
    log.warning("%s, so each makes it anew. Seed any data that it draws.", problem)


def _workers_code(config: Config) -> list[str]:
    named = registry.users_code(settings.dump(config))
    return [name for key, name in named if key.startswith(("task.", "client.", "compression."))]


def pack(workload: Workload) -> bytes:
    """Pickle the workload with the user's code, and with a host copy of each tensor's memory.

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
    """Unpickle a workload. What was on the sender's GPU goes to the device of this name."""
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
    """Wait for Flower's Ray to start, and return what its workers need beside the settings."""
    import ray

    give_up_s = time.monotonic() + RAY_TIMEOUT_S
    while not ray.is_initialized() and time.monotonic() < give_up_s:
        time.sleep(0.05)
    added: dict[str, str | bool] = {GPU_KEY: True} if workload.device.type == "cuda" else {}
    if len(ray.nodes()) == 1 and workload.loads_from_settings:
        return added  # its workers can read the same files
    try:
        return added | {WORKLOAD_KEY: ray.cloudpickle.dumps(ray.put(pack(workload))).hex()}
    except Exception as error:
        log.warning(
            "The task cannot be sent (%s), so each machine needs its files at the same paths.",
            describe(error),
        )
        return added


def receive(run_config: dict[str, Any]) -> None:
    """On one of Ray's workers, take up what `offer` has added to these settings."""
    if run_config.pop(GPU_KEY, False):
        reveal_gpus()
    if not has_workload(run_config) and (workload := fetch(run_config)):
        keep_workload(workload, run_config)


def fetch(run_config: Mapping[str, Any]) -> Workload | None:
    ray = sys.modules.get("ray")
    if WORKLOAD_KEY not in run_config or ray is None or not ray.is_initialized():
        return None
    packed = ray.get(ray.cloudpickle.loads(bytes.fromhex(run_config[WORKLOAD_KEY])))
    return unpack(packed, None if run_config["device"] == settings.AUTO else run_config["device"])


def reveal_gpus() -> None:
    """Let a worker see the GPUs that its machine was started with.

    Flower asks Ray for no GPU unless its command line says so, and an app cannot ask for one. Ray
    then hides all GPUs from the workers, by a variable that CUDA reads when it is first used.
    """
    ray = sys.modules.get("ray")
    if os.environ.get(_VISIBLE) != "" or ray is None or not ray.is_initialized():
        return
    allowed = ray.get_runtime_context().worker.original_visible_accelerator_ids.get("GPU")
    if allowed is None:
        del os.environ[_VISIBLE]
    else:
        os.environ[_VISIBLE] = ",".join(allowed)


def _is_users(module: Any) -> bool:
    """Whether a module is not installed, and so cannot be expected on another machine."""
    names = getattr(module, "__dict__", {})
    file, name = Path(names.get("__file__") or ""), names.get("__name__", "")
    if file.suffix != ".py" or not file.is_absolute() or sys.modules.get(name) is not module:
        return False
    installed = any(map(file.is_relative_to, sysconfig.get_paths().values()))
    installed |= not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return not installed and name.partition(".")[0] not in ("sojourn", "__main__")
