"""The one registry of plug-ins. A setting names a built-in one, or the user's as `module:Class`.

Built-in ones are listed by reference too, so that none is imported before it is chosen.
"""

import contextlib
import functools
import inspect
import pkgutil
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sojourn.config import plugins
from sojourn.errors import InputError, RunFailedError

_POLICIES, _DATA = "sojourn.scheduler.policies", "sojourn.tasks.datasets"
_STRATEGIES = ("AVFL", "FedAvg", "DHM", "Ruan", "FedNova", "FedBuff", "FedAsync", "FADAS", "Port")

BUILT_IN: dict[str, dict[str, str]] = {
    "strategy.name": {name.lower(): f"sojourn.strategies:{name}" for name in _STRATEGIES},
    "scheduler.name": {
        "mamba": f"{_POLICIES}.learned:load_policy",
        "greedy": "sojourn.scheduler:Greedy",
        "random": "sojourn.scheduler:Random",
        "filter": "sojourn.scheduler:Filter",
        "oort": "sojourn.scheduler:Oort",
        "feddate": "sojourn.scheduler:FedDate",
        "planner": f"{_POLICIES}.planner:Planner",
    },
    "radio.channel": {
        "umi": "sojourn.radio.channel:umi_path_loss_db",
        "highway": "sojourn.radio.channel:highway_path_loss_db",
        "mr-vfl": "sojourn.radio.channel:paper_path_loss_db",
    },
    "task.name": {
        "fashion-mnist-sample": f"{_DATA}:fashion_mnist_sample",
        "fashion-mnist": f"{_DATA}:fashion_mnist",
        "emnist": f"{_DATA}:emnist",
        "cifar10": f"{_DATA}:cifar10",
        "signs": "sojourn.tasks.signs:gtsrb",
        "motion": "sojourn.tasks.motion:build",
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
        others = {"scheduler.name": ["a service's URL"], "compression.name": ["none"]}
        names = [*BUILT_IN[key], *others.get(key, [])]
        form = "module:attribute" if key == "client.mods" else "module:Class"
        choices = " or ".join(filter(None, [", ".join(names), form]))
        raise InputError(f"{key} cannot be {name!r}: it should be {choices}.")
    return plugins.load(name, key)


def bind(key: str, name: str, *given: str, **offered: Any) -> functools.partial[Any]:
    """Return the plug-in with those of the `offered` arguments that its signature names.

    `given` are the positional arguments that a function will be called with. A class gets none.
    """
    plugin = resolve(key, name)
    given = () if isinstance(plugin, type) else given
    try:
        signature = inspect.signature(plugin)
        wanted = {each: value for each, value in offered.items() if each in signature.parameters}
        signature.bind(*given, **wanted)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{key}: cannot call {name}: {error}. It should be a class or a function, whose "
            f"arguments have defaults or are among {', '.join([*given, *offered])}."
        ) from None
    return functools.partial(plugin, **wanted)


@contextlib.contextmanager
def blaming(key: str, name: str, action: str) -> Iterator[None]:
    """Report whatever a plug-in raises before round 1 as wrong input, with its place."""
    try:
        yield
    except InputError:
        raise
    except RunFailedError as error:  # one of our checks, which says all that is needed
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        files = plugins.source_files(name) if plugins.is_reference(name) else []
        own = [frame for frame in frames if Path(frame.filename).resolve() in files]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(
            f"{key}: {name} failed {action}{place}: {plugins.describe(error)}"
        ) from error


def names_in(key: str, value: str) -> list[str]:
    """Split a setting into its plug-ins' names. Only `client.mods` can list several."""
    names = value.split(",") if key == "client.mods" else [value]
    return [name.strip() for name in names if name.strip()]


def users_code(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key among these settings that names a user's code, with its reference."""
    for key in BUILT_IN:
        if isinstance(value := values.get(key), str):
            yield from ((key, name) for name in names_in(key, value) if plugins.is_reference(name))
