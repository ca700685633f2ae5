"""Defaults that depend on other settings. docs/results.md has the evidence for the tuned ones."""

from typing import Any

from sojourn.config import radios
from sojourn.config.keys import Config
from sojourn.config.registry import BUILT_IN
from sojourn.errors import InputError

RADIO_TASK, MOTION_TASK = "radio", "motion"
DATA_SETS = tuple(BUILT_IN["task.name"])
RATE = "train.learning-rate"
NAMED_TRAFFIC = ("grid", "highway", "parked")

TUNED: dict[str, Any] = {
    "rounds": 100,
    "round.deadline": None,
    "round.growth": "constant",
    "train.batch-size": 16,
    "train.learning-rate": 0.06,
    "train.search": True,
    "train.decay": True,
    "train.momentum": 0.7,
    "train.count-seen": True,
    "train.logit-adjustment": 1.0,
    "strategy.amplification": "none",
    "strategy.server-momentum": 0.6,
    "strategy.momentum-restart": True,
}
TUNED_PRIVATE: dict[str, Any] = {
    "round.growth": "constant",
    "train.learning-rate": 0.1,
    "train.search": True,
    "train.decay": True,
    "strategy.amplification": "none",
    "strategy.server-momentum": 0.5,
    "strategy.momentum-restart": True,
}
# A place is known to few vehicles, so its weights learn only as often as the fleet averages.
MOTION: dict[str, Any] = {"rounds": 300, "train.epochs": 1}
RADIO: dict[str, Any] = {
    "traffic.source": "highway",
    "roadside.units": 5,
    "roadside.radius-m": 200.0,
    "radio.preset": "ideal",
    "radio.bandwidth-mhz": 10.0,
    "round.vehicles": 256,  # every RSU
    "round.growth": "constant",
    "train.learning-rate": 0.004,
    "strategy.name": "dhm",
    "scheduler.name": "random",
    "privacy.clip": 0.005,
    "secure-aggregation.min-cohort": 3,
}
ALL = (TUNED, TUNED_PRIVATE, MOTION, RADIO)
KEYS = tuple(dict.fromkeys(key for recipe in ALL for key in recipe))


def implied(config: Config) -> dict[str, Any]:
    """Return the defaults that these settings imply, by dotted key."""
    if config.task.name == RADIO_TASK:
        if config.is_given(radios.PRESET) and config.radio.preset != "ideal":
            raise InputError(
                "The radio task has the FedHeRM paper's radio. Leave radio.preset out."
            )
        placed = config.roadside.positions or config.roadside.table
        return radios.implied(config, "ideal") | RADIO | ({"roadside.units": 1} if placed else {})
    radio = radios.implied(config, config.radio.preset)
    if recipe(config) == "paper":
        return radio
    tuned = TUNED_PRIVATE if config.privacy.enabled else TUNED
    if config.task.name == MOTION_TASK and not config.privacy.enabled:
        tuned = tuned | MOTION
    return radio | tuned | ({"train.search": False} if config.is_given(RATE) else {})


def recipe(config: Config) -> str:
    """Return the recipe in force."""
    return config.strategy.recipe or ("paper" if config.task.name == RADIO_TASK else "tuned")


def noise_is_secret(config: Config) -> bool:
    """Say whether a simulation draws its privacy noise from the system, and not from the seed."""
    name, source = config.task.name, config.traffic.source
    is_traffic = name in (RADIO_TASK, MOTION_TASK)  # their data is the traffic itself
    is_public = source in NAMED_TRAFFIC if is_traffic else name in DATA_SETS
    seeded = is_public if config.privacy.seeded is None else config.privacy.seeded
    return config.privacy.enabled and not seeded
