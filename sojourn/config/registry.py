"""The one registry of plug-ins. A setting names a built-in one, or the user's as `module:Class`.

Built-in ones are listed by reference too, so that none is imported before it is chosen.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from sojourn.config import plugins
from sojourn.errors import InputError

_POLICIES, _DATA = "sojourn.scheduler.policies", "sojourn.tasks.datasets"
_STRATEGIES = ("AVFL", "FedAvg", "DHM", "Ruan", "FedNova", "FedBuff", "FedAsync", "FADAS", "Port")

BUILT_IN: dict[str, dict[str, str]] = {
    "strategy.name": {name.lower(): f"sojourn.strategies:{name}" for name in _STRATEGIES},
    "scheduler.name": {
        "mamba": f"{_POLICIES}.learned:Learned",
        "greedy": "sojourn.scheduler:Greedy",
        "random": "sojourn.scheduler:Random",
        "filter": "sojourn.scheduler:Filter",
        "oort": "sojourn.scheduler:Oort",
        "feddate": "sojourn.scheduler:FedDate",
        "planner": f"{_POLICIES}.planner:Planner",
    },
    "radio.channel": {},
    "task.name": {
        "fashion-mnist-sample": f"{_DATA}:fashion_mnist_sample",
        "fashion-mnist": f"{_DATA}:fashion_mnist",
        "emnist": f"{_DATA}:emnist",
        "cifar10": f"{_DATA}:cifar10",
    },
    "compression.name": {},
    "client.trainer": {},
    "client.mods": {},
}


def resolve(key: str, name: str) -> Any:
    """Return the class or function that this value of the setting `key` stands for."""
    if reference := BUILT_IN[key].get(name.lower()):
        return pkgutil.resolve_name(reference)
    if not plugins.is_reference(name):
        choices = " or ".join(filter(None, [", ".join(BUILT_IN[key]), "module:Class"]))
        raise InputError(f"{key} cannot be {name!r}: it should be {choices}.")
    return plugins.load(name, key)


def names_in(key: str, value: str) -> list[str]:
    """Split a setting into its plug-ins' names. Only `client.mods` can list several."""
    names = value.split(",") if key == "client.mods" else [value]
    return [name.strip() for name in names if name.strip()]


def users_code(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key among these settings that names a user's code, with its reference."""
    for key in BUILT_IN:
        if isinstance(value := values.get(key), str):
            yield from ((key, name) for name in names_in(key, value) if plugins.is_reference(name))
