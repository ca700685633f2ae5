"""Load a Config from dotted keys, TOML files and `--set`, and write it back."""

import contextlib
import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from sojourn.config import radios, recipes, registry
from sojourn.config.keys import Config, Section
from sojourn.config.plugins import anchor, is_reference
from sojourn.errors import InputError

Scalar = bool | int | float | str
Settings = Config | Mapping[str, Any] | str | PathLike[str] | None

FORMAT = 4
_APP_TABLE, _COMPARE = "tool.flwr.app.config.", "compare."
AUTO = "auto"  # TOML and Flower's run config have no null
NAMED_TASKS = (*recipes.DATA_SETS, recipes.RADIO_TASK)
TRACI_SCHEME = "traci://"
PATH_KEYS = (
    *("out", "task.name", "task.path", "traffic.source", "roadside.table", "radio.policy"),
    *("edge.warm-start", "scheduler.policy", "scheduler.predictor-weights"),
)
# The default world of formats 1 to 3, in which the papers' experiments also run.
IDEAL_WORLD: dict[str, Scalar] = {
    radios.PRESET: "ideal",
    "fleet.sample-ms": 7.0,
    "fleet.step-ms": 0.0,
    "fleet.flops": "forward",
}
# These change nothing that a run computes: it may resume with others, and compares as the same.
INCIDENTAL_KEYS = ("out", "workers", "checkpoint-every-s", "report", "tensorboard")


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for field in section.model_fields.values():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{field.alias}.")
        else:
            yield f"{prefix}{field.alias}", field


FIELDS = dict(_fields(Config))


def load(settings: Settings = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Validate a Config, a mapping of dotted or nested keys, or a TOML file."""
    if isinstance(settings, Config):
        values = given(settings)
    elif isinstance(settings, str | PathLike):
        values = read_file(Path(settings))
    else:
        values = flatten(settings or {})
    changes = flatten(overrides or {})
    if radios.PRESET in values and changes.get(radios.PRESET) not in (None, values[radios.PRESET]):
        values = radios.without_preset(values, load(values))
    if changes.get(recipes.RATE) not in (AUTO, None):
        values.pop("train.search", None)  # which a stored run spells out
    values |= changes
    for key in values:
        if key not in FIELDS:
            raise InputError(f"There is no setting {key!r}. Did you mean {_nearest_key(key)!r}?")
    for key in ("traffic.source", "task.name"):  # empty, they would mean the working folder
        if values.get(key) == "":
            raise InputError(f"{key} cannot be empty.")
    chosen = {key: value for key, value in values.items() if value not in (AUTO, None)}
    chosen = anchor_paths(chosen, Path.cwd())
    try:
        implied = recipes.implied(Config.model_validate(nest(chosen)))
        implied = {key: value for key, value in implied.items() if key not in chosen}
        config = Config.model_validate(nest(implied | chosen), context=implied)
    except ValidationError as error:
        raise InputError(_explain(error)) from None
    radios.check(config)
    return config


def read_file(path: Path) -> dict[str, Any]:
    """Read the settings of a TOML file, or of a Flower app's folder or pyproject.toml."""
    return {key: value for key, value in _read(path).items() if not key.startswith(_COMPARE)}


def read_comparison(path: Path) -> dict[str, list[Any]]:
    """Read what a file's table `compare` varies. A value may be a table of several settings."""
    listed = {k.removeprefix(_COMPARE): v for k, v in _read(path).items() if k.startswith(_COMPARE)}
    for key, values in listed.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"{path}: compare.{key} should be a list of values.")
    return listed


def chosen_keys(path: Path | None) -> set[str]:
    """Return the keys that a file's author chose. Apps and stored runs list all, so give none."""
    if path is None or path.is_dir() or path.name == "pyproject.toml":
        return set()
    return set() if "format" in (values := _parse(path)) else set(values)


def _parse(path: Path) -> dict[str, Any]:
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None


def _read(path: Path) -> dict[str, Any]:
    path = path / "pyproject.toml" if path.is_dir() else path
    values = _parse(path)
    if path.name == "pyproject.toml":
        values = {
            k.removeprefix(_APP_TABLE): v for k, v in values.items() if k.startswith(_APP_TABLE)
        }
    if (found := values.pop("format", FORMAT)) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {found}; this version of Sojourn reads up to {FORMAT}."
        )
    return anchor_paths(_migrated(values, found), path.absolute().parent)


def _migrated(values: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Spell out the defaults that an earlier format was stored under."""
    earlier: dict[str, Any] = {}
    strategy = str(values.get("strategy.name", "avfl")).lower()
    if stored_format == 1 or (stored_format == 2 and strategy != "avfl"):
        earlier["strategy.recipe"] = "paper"
    if stored_format <= 2 and values.get("privacy.enabled", True):
        earlier["privacy.seeded"] = True
    if stored_format <= 3:
        earlier |= IDEAL_WORLD | {"traffic.classes": "all"}
        earlier |= dict.fromkeys(
            ("train.search", "train.decay", "strategy.momentum-restart"), False
        )
        if (task := str(values.get("task.name", AUTO))).lower() not in (*NAMED_TASKS, AUTO):
            earlier["strategy.recipe"] = "paper"
            earlier |= {} if is_reference(task) else {"task.standardise": False}
    return values | {key: value for key, value in earlier.items() if values.get(key, AUTO) == AUTO}


def parse_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """Parse `--set` arguments. Values stay text, and each key's type then converts them."""
    values = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"An option takes KEY=VALUE, but got {pair!r}.")
        values[key] = _unquote(value.strip())
    return values


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def dump(config: Config) -> dict[str, Scalar]:
    values = flatten(config.model_dump(by_alias=True))
    return {key: AUTO if value is None else value for key, value in values.items()}


def given(config: Config) -> dict[str, Any]:
    """Return the settings that the user set. The others stay defaults through later changes."""
    values = flatten(config.model_dump(by_alias=True, exclude_unset=True))
    return {key: value for key, value in values.items() if config.is_given(key)}


def defaults() -> dict[str, Scalar]:
    """Return every key's default for a Flower app, with `auto` where it depends on other keys."""
    return dump(Config()) | dict.fromkeys(("fleet.size", *recipes.KEYS, *radios.KEYS), AUTO)


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Collect the keys that are read meanwhile, such as by a user's task."""
    sections = {type(field.default): field.alias for field in Config.model_fields.values()}
    read: set[str] = set()

    def note(section: Section, name: str) -> Any:
        if prefix := sections.get(type(section)):
            fields = type(section).model_fields
            names = fields if name == "model_dump" else fields.keys() & {name}
            read.update(f"{prefix}.{fields[each].alias}" for each in names)
        return object.__getattribute__(section, name)

    Section.__getattribute__ = note  # type: ignore[method-assign, assignment]
    try:
        yield read
    finally:
        del Section.__getattribute__


def defaults_for(config: Config) -> dict[str, Scalar]:
    """Return the value that each key would have in this configuration if it were not set."""
    return dump(Config.model_validate(nest(recipes.implied(config))))


def to_toml(config: Config) -> str:
    return tomli_w.dumps({"format": FORMAT} | nest(dump(config)))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + name.strip().lower().replace("_", "-")
        flat |= flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute, so that workers and a saved configuration mean the same files."""
    anchored = dict(values)
    names = {
        "traffic.source": recipes.NAMED_TRAFFIC,
        "task.name": NAMED_TASKS,
        "edge.warm-start": ("public", "none"),
    }
    for key in PATH_KEYS:
        text = values.get(key)
        if not isinstance(text, str | PathLike) or text in ("", AUTO):
            continue
        text = str(text)
        if text.lower() in names.get(key, ()):
            anchored[key] = text.lower()
        elif not (text.startswith(TRACI_SCHEME) or (key == "task.name" and is_reference(text))):
            anchored[key] = str((folder / Path(text).expanduser()).resolve())
    source, _, place = str(values.get("task.model", "")).partition(":")
    if source == "local-dir":
        anchored["task.model"] = f"{source}:{(folder / Path(place).expanduser()).resolve()}"
    return anchor_code(anchored, folder)


def anchor_code(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    anchored = dict(values)
    for key in dict(registry.users_code(values)):
        names = registry.names_in(key, values[key])
        anchored[key] = ",".join(anchor(n, folder) if is_reference(n) else n for n in names)
    return anchored


def _nearest_key(key: str) -> str:
    same_name = [known for known in FIELDS if known.split(".")[-1] == key.split(".")[-1]]
    return difflib.get_close_matches(key, same_name or FIELDS, n=1, cutoff=0)[0]


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return f"{first['ctx']['error']}."
    key = ".".join(str(part) for part in first["loc"])
    return f"{key} cannot be {first['input']!r}: {first['msg'].replace('Input', 'it', 1)}."
