"""From settings to a strategy."""

import math
from typing import Any

from sojourn import strategies
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.scheduler import Greedy, Random, Scheduler
from sojourn.seeds import stream
from sojourn.strategies.event_strategy import EventStrategy


def build_strategy(config: Config) -> EventStrategy:
    chosen = config.strategy
    shared: dict[str, Any] = {
        "min_available_nodes": 1,
        "deadline_s": deadline_s(config),
        "cohort": _growth(config),
        "scheduler": _scheduler(config),
        "margin": config.scheduler.margin,
        "least_steps": config.scheduler.least_steps,
    }
    if chosen.name.lower() == "avfl":
        return strategies.AVFL(
            amplification=chosen.amplification,
            max_alpha=chosen.max_alpha,
            server_momentum=chosen.server_momentum,
            **shared,
        )
    if chosen.name.lower() == "fedavg":
        return strategies.FedAvg(**shared)
    raise InputError(f"strategy.name cannot be {chosen.name!r}: it should be avfl or fedavg.")


def deadline_s(config: Config) -> float:
    return math.inf if config.traffic.source == "parked" else config.round.deadline


def _growth(config: Config) -> strategies.Growth:
    settings = config.round
    most = min(settings.vehicles, config.fleet.size)
    first = min(settings.first_vehicles or math.ceil(most / 2), most)
    return strategies.Growth(
        first, most, config.rounds, settings.growth, settings.growth_slope, settings.growth_midpoint
    )


def _scheduler(config: Config) -> Scheduler:
    if config.scheduler.name == "random":
        return Random(stream(config.seed, "scheduler"))
    return Greedy(config.scheduler.fairness_limit)
