"""What a run was made from, by content, so that an old result is never taken for a new one."""

import contextlib
import functools
import hashlib
import hmac
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from sojourn.client.workload import Workload
from sojourn.config import Config, plugins, recipes, registry, settings
from sojourn.errors import InputError
from sojourn.server.folder import INPUTS
from sojourn.tasks import given

SUBJECTS = {
    "code": "code that its settings name",
    "data": "data or the first weights, or the way that the task trains,",
    "traffic": "traffic or the table of units",
    "policies": "stored policy or predictor",
}
_POLICY_KEYS = ("radio.policy", "scheduler.policy", "scheduler.predictor-weights")

Digests = dict[str, str]


class StaleRunError(InputError):
    """A run folder was made from other contents than its settings name now."""


def digests(config: Config, workload: Workload, traffic: str) -> Digests:
    """Hash a run's inputs, before its model is trained. `traffic` is already a digest."""
    values = settings.dump(config)
    references = (
        reference for _, reference in registry.users_code(values) if reference != given.NAME
    )
    return {
        "code": _of_files(file for each in references for file in plugins.source_files(each)),
        "data": hashlib.sha256(workload.digest()).hexdigest(),
        "traffic": _of_files([config.roadside.table], traffic),
        "policies": _of_files(str(values[key]) for key in _POLICY_KEYS),
    }


def record(config: Config, plain: Digests) -> dict[str, str]:
    """Return the content of `inputs.json`.

    A plain digest of private data would confirm a guess at one record. So a run with secret noise
    keys its digests, with a key that stays in its user's cache.
    """
    if not recipes.noise_is_secret(config):
        return plain | {"version": own_version(), "key": ""}
    key = _digest_key()
    keyed = {name: hmac.digest(key, each.encode(), "sha256").hex() for name, each in plain.items()}
    return keyed | {"version": own_version(), "key": hashlib.sha256(key).hexdigest()[:16]}


def is_comparable(config: Config) -> bool:
    """Return whether this version made the run in `out`, with a record that it can check."""
    before = _stored(Path(config.out))
    return all(before.get(name) == value for name, value in record(config, {}).items())


def check_folder(config: Config, plain: Digests) -> None:
    """Raise if the run in `out` was made from other contents.

    Another version of Sojourn is no obstacle, since every later one must finish a checkpoint.
    """
    before, now = _stored(Path(config.out)), record(config, plain)
    if before.get("key") == now["key"]:
        check(config.out, before, now)


def bound_settings(config: Config) -> dict[str, settings.Scalar]:
    """Return the settings that a checkpoint is bound to. Files may move, but keep their names."""
    values = settings.dump(config)
    names = {*settings.PATH_KEYS, *dict(registry.users_code(values))}
    values |= {key: Path(str(values[key])).name for key in names}
    return {key: value for key, value in values.items() if key not in settings.INCIDENTAL_KEYS}


def check_settings(config: Config, bound: Mapping[str, Any], unused: Collection[str]) -> None:
    """Raise if `config.toml` was edited, which could make the run state another ε than it has."""
    for key, value in bound_settings(config).items():
        if bound.get(key, value) != value and key not in (*unused, "strategy.recipe"):
            raise InputError(f"{config.out} was run with {key}={bound[key]}, and not {value}.")


def check(folder: str, before: Digests, now: Digests) -> None:
    for name, subject in SUBJECTS.items():
        if before.get(name, now[name]) != now[name]:
            raise StaleRunError(
                f"The {subject} has changed since {folder} was started. "
                "Undo that change, or start the run again in another --out."
            )


@functools.cache
def own_version() -> str:
    """Return our version with a digest of the package, which an editable install can change."""
    package = Path(__file__).parents[1]
    files = sorted(path for kind in ("py", "safetensors") for path in package.rglob(f"*.{kind}"))
    return f"{version('sojourn')}+{_of_files(files)[:12]}"


def _stored(folder: Path) -> dict[str, str]:
    """Read a run's record, which is empty for a release that kept none."""
    if not (path := folder / INPUTS).is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or delete it.") from None


def _of_files(paths: Iterable[str | Path], first: str = "") -> str:
    state = hashlib.sha256(first.encode())
    for path in filter(Path.is_file, map(Path, paths)):
        with path.open("rb") as file:
            state.update(hashlib.file_digest(file, "sha256").digest())
    return state.hexdigest()


def _digest_key() -> bytes:
    path, fresh = user_cache_path("sojourn") / "digest.key", os.urandom(32)
    with contextlib.suppress(OSError):  # without a cache, runs are only never taken for the same
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(fresh)
            with contextlib.suppress(FileExistsError):  # of runs that start together, one wins
                path.hardlink_to(file.name)
        return path.read_bytes()
    return fresh
