"""From settings to a strategy."""

import inspect
import math
import tomllib
from collections.abc import Callable
from typing import Any

from flwr.serverapp.strategy import Strategy

from sojourn import plugins, strategies
from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.privacy.keys import Roster
from sojourn.scheduler import Scheduler
from sojourn.scheduler.catalogue import build_predictor, build_scheduler
from sojourn.settings import RADIO_TASK
from sojourn.strategies.adopted import Adopted
from sojourn.strategies.event_strategy import EventStrategy
from sojourn.strategies.scheduled import Scheduled

STRATEGIES: dict[str, type[Scheduled]] = {
    "avfl": strategies.AVFL,
    "fedavg": strategies.FedAvg,
    "dhm": strategies.DHM,
    "ruan": strategies.Ruan,
    "fednova": strategies.FedNova,
    "fedbuff": strategies.FedBuff,
    "fedasync": strategies.FedAsync,
    "fadas": strategies.FADAS,
    "port": strategies.Port,
}
UPDATE_RANGE = 16.0
# Sampling arguments under which a Flower strategy takes all of the scheduler's choice.
_TAKE_ALL = {"fraction_train": 1.0, "min_train_nodes": 1, "min_available_nodes": 1}


def load_workload(config: Config) -> Workload:
    if config.task.name != RADIO_TASK:
        return Supervised(config)
    from sojourn.client.radio import RadioUnits
    from sojourn.simulation.radio_scenario import load_scenario

    return RadioUnits(config, load_scenario(config))


def build_strategy(config: Config) -> Scheduled:
    hides_loss = config.privacy.enabled or config.secure_aggregation.enabled
    if config.scheduler.name.lower() == "oort" and hides_loss:
        raise InputError(
            "oort needs each vehicle's loss. "
            "Set privacy.enabled=false and secure-aggregation.enabled=false."
        )
    name = config.strategy.name
    maker = STRATEGIES.get(name.lower())
    if maker is None and not plugins.is_reference(name):
        names = ", ".join(STRATEGIES)
        raise InputError(f"strategy.name cannot be {name!r}: it should be {names} or module:Class.")
    maker = maker or plugins.load(name, "strategy.name")
    options, shared = _options(config.strategy.options), shared_arguments(config)
    try:
        if isinstance(maker, type) and issubclass(maker, Scheduled):
            return maker(**shared | _own_arguments(maker, config) | options)
        stock = maker(**_accepted(maker, _TAKE_ALL) | options)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot make {name} with strategy.options {options}: {error}.") from None
    if not isinstance(stock, Strategy):
        raise InputError(f"strategy.name: {name} does not make a flwr.serverapp.strategy.Strategy.")
    return Adopted(stock, seed=config.seed, **shared)


def check(config: Config) -> None:
    """Raises for what would stop this run's strategy, without loading any data."""
    strategy = build_strategy(config)
    if config.secure_aggregation.enabled:
        strategies.SecureAggregation(strategy, relayed_keys=True)
        _check_cohort(config)


def protect(
    strategy: Scheduled, workload: Workload, config: Config, roster: Roster | None, headroom: int
) -> EventStrategy:
    if roster is None:
        return strategy
    budget = workload.budget
    _check_cohort(config)
    largest, rule = headroom * int(workload.examples.max()), strategy.weighting()
    by_examples = rule is not None and rule.by == "examples"
    deviation = workload.noise_deviation(budget, by_examples) if budget else 0.0
    return strategies.SecureAggregation(
        strategy, roster, max_weight=largest, update_range=UPDATE_RANGE + 6 * deviation
    )


def deadline_s(config: Config) -> float:
    return math.inf if config.traffic.source == "parked" else config.round.deadline


def shared_arguments(config: Config, scheduler: Scheduler | None = None) -> dict[str, Any]:
    return {
        "min_available_nodes": 1,
        "deadline_s": deadline_s(config),
        "cohort": _growth(config),
        "scheduler": scheduler or build_scheduler(config),
        "predictor": build_predictor(config),
        "margin": config.scheduler.margin,
        "least_steps": config.scheduler.least_steps,
    }


def _own_arguments(kind: type[Scheduled], config: Config) -> dict[str, Any]:
    if issubclass(kind, strategies.AVFL):
        return config.strategy.model_dump(include={"amplification", "max_alpha", "server_momentum"})
    if issubclass(kind, strategies.FedNova):
        return {"local_momentum": config.train.momentum}
    return {}


def _accepted(maker: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(maker).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def _options(text: str) -> dict[str, Any]:
    try:
        options = tomllib.loads(f"options = {{{text}}}")["options"]
    except tomllib.TOMLDecodeError:
        raise InputError(
            f"strategy.options is {text!r}, but should be TOML, like 'eta=0.01, tau=1e-3'."
        ) from None
    return {name.replace("-", "_"): value for name, value in options.items()}


def _growth(config: Config) -> strategies.Growth:
    settings = config.round
    most = min(settings.vehicles, config.fleet.size)
    first = min(settings.first_vehicles or math.ceil(most / 2), most)
    return strategies.Growth(
        first, most, config.rounds, settings.growth, settings.growth_slope, settings.growth_midpoint
    )


def _check_cohort(config: Config) -> None:
    least = config.secure_aggregation.min_cohort
    for key, value in (
        ("round.vehicles", config.round.vehicles),
        ("fleet.size", config.fleet.size),
    ):
        if value < least:
            raise InputError(
                f"{key} is {value}, below secure-aggregation.min-cohort={least}. "
                "Raise it, or set secure-aggregation.enabled=false."
            )
