"""The values that `radio.preset` stands for. docs/world.md has their sources."""

from collections.abc import Mapping
from typing import Any

from sojourn.config.keys import Config, RadioSettings
from sojourn.errors import InputError

PRESET = "radio.preset"

# Each lists where it differs from the keys' own defaults.
_CHANGES: dict[str, dict[str, Any]] = {
    "nr-v2x": {},
    "802.11p": {
        "bandwidth-mhz": 10.0,
        "vehicle-min-mhz": 10.0,
        "vehicle-max-mhz": 10.0,
        "noise-figure-db": 10.0,
        "rate": "802.11p",
    },
    "cellular": {
        "channel": "umi",
        "carrier-ghz": 3.5,
        "bandwidth-mhz": 100.0,
        "unit-dbm": 44.0,
        "vehicle-min-mhz": 100.0,
        "vehicle-max-mhz": 100.0,
        "unit-dbi": 8.0,
        "noise-figure-db": 5.0,
        "attenuation": 0.4,
        "max-bits-per-hz": 2.93,
    },
    # Runs of formats 1 to 3 are read with this one, so its values must never change.
    "ideal": {
        "channel": "umi",
        "bandwidth-mhz": 50.0,
        "unit-dbm": 30.0,
        "vehicle-min-mhz": 10.0,
        "vehicle-max-mhz": 30.0,
        "vehicle-max-dbm": 30.0,
        "unit-dbi": 0.0,
        "vehicle-dbi": 0.0,
        "noise-figure-db": 0.0,
        "rate": "shannon",
    },
}
_USUAL = RadioSettings().model_dump(by_alias=True)
_VARIED = {"vehicle-min-dbm"}.union(*_CHANGES.values())  # that one may follow its other end
_NAMES = [name for name in _USUAL if name in _VARIED]
KEYS = tuple(f"radio.{name}" for name in _NAMES)


def values_of(preset: str, traffic: str) -> dict[str, Any]:
    """Return a preset's values on this traffic, by dotted key."""
    values = _USUAL | {"channel": "highway" if traffic == "highway" else "umi"} | _CHANGES[preset]
    return {f"radio.{name}": values[name] for name in _NAMES}


def implied(config: Config, preset: str) -> dict[str, Any]:
    """Return the radio's defaults. One end of a range gives way to the other, if that was set."""
    values = values_of(preset, config.traffic.source)
    given = config.radio.model_dump(by_alias=True, exclude_unset=True)
    for unit in ("mhz", "dbm"):
        low, high = f"vehicle-min-{unit}", f"vehicle-max-{unit}"
        for end, other, nearest in ((low, high, min), (high, low, max)):
            if other in given:
                values[f"radio.{end}"] = nearest(values[f"radio.{end}"], given[other])
    return values


def without_preset(values: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Drop the values that only repeat the preset, as a stored run's do, so another can apply."""
    spelled = values_of(config.radio.preset, config.traffic.source).items()
    return {key: value for key, value in values.items() if (key, value) not in spelled}


def check(config: Config) -> None:
    """Raise for radio keys that contradict each other, once all have their defaults."""
    radio = config.radio.model_dump(by_alias=True)
    for unit in ("mhz", "dbm"):
        if radio[f"vehicle-min-{unit}"] > radio[f"vehicle-max-{unit}"]:
            raise InputError(f"radio.vehicle-min-{unit} is above radio.vehicle-max-{unit}.")
    if radio["rate"] == "802.11p" and radio["access"] == "noma":
        raise InputError("Under 802.11p the vehicles take turns, so radio.access cannot be noma.")
    usual = _USUAL | _CHANGES[radio["preset"]]
    for name in ("attenuation", "max-bits-per-hz", "min-snr-db"):
        if radio["rate"] != "bounded" and radio[name] != usual[name]:
            raise InputError(
                f"radio.{name}={radio[name]} would have no effect: radio.rate is {radio['rate']}. "
                "Leave it out, or set radio.rate=bounded."
            )
