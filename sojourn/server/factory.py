"""From settings to a strategy."""

import inspect
import math
import tomllib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from flwr.serverapp.strategy import Strategy

from sojourn import strategies
from sojourn.client.plugins import Plugins
from sojourn.client.workload import Workload
from sojourn.config import Config, recipes, registry, settings
from sojourn.config.recipes import RADIO_TASK
from sojourn.errors import InputError
from sojourn.privacy.encoding import Width
from sojourn.privacy.keys import Roster
from sojourn.protocol.masked_round import COUNTER_SCALE
from sojourn.protocol.weights import RUNNING_MOMENTS
from sojourn.radio.factory import build_channel
from sojourn.radio.hardware import Hardware
from sojourn.rounds import overrides
from sojourn.rounds.round import RoundStrategy, Rule
from sojourn.scheduler import Scheduler
from sojourn.scheduler.factory import build_predictor, build_scheduler
from sojourn.strategies.flower_adapter import FlowerAdapter

UPDATE_RANGE = 16.0
ROUND_STEPS, ROUND_TRANSFERS, LONGEST_S = 24, 4, 30.0  # of an auto deadline
# Sampling arguments under which a Flower strategy takes all of the scheduler's choice.
_TAKE_ALL = {"fraction_train": 1.0, "min_train_nodes": 1, "min_available_nodes": 1}
_PASS_ON = " A rule's constructor must take **kwargs and pass them to super().__init__."


def build_strategy(config: Config) -> Rule:
    name, maker = config.strategy.name, registry.resolve("strategy.name", config.strategy.name)
    options, shared = _options(config.strategy.options), shared_arguments(config)
    is_rule = isinstance(maker, type) and issubclass(maker, Rule)
    hides_loss = config.privacy.enabled or config.secure_aggregation.enabled
    if hides_loss and getattr(shared["scheduler"], "needs_loss", False):
        raise InputError(
            f"{config.scheduler.name} needs each vehicle's loss. "
            "Set privacy.enabled=false and secure-aggregation.enabled=false."
        )
    try:
        given = shared | _own_arguments(maker, config) if is_rule else _accepted(maker, _TAKE_ALL)
        made = maker(**given | options)
    except (TypeError, ValueError) as error:
        hint = _PASS_ON if is_rule and any(repr(each) in str(error) for each in shared) else ""
        raise InputError(
            f"Cannot make {name} with strategy.options {options}: {str(error).rstrip('.')}.{hint}"
        ) from None
    if not isinstance(made, Strategy):
        raise InputError(
            f"strategy.name: {name} does not make a flwr.serverapp.strategy.Strategy. "
            "For a rule of your own, subclass sojourn.strategies.Rule."
        )
    if overrides.is_overridden(made, "start"):
        raise InputError(
            f"{name} overrides `start`, which a run never calls, since it has a loop of its own. "
            "Remove that method, or call it from your own ServerApp with a MobileGrid."
        )
    return cast(Rule, made) if is_rule else FlowerAdapter(made, seed=config.seed, **shared)


def check(config: Config) -> None:
    """Raise for what would stop this run's strategy or channel, without loading any data."""
    build_channel(config)
    Plugins.load(config)
    strategy = build_strategy(config)
    if config.secure_aggregation.enabled:
        strategies.SecureAggregation(strategy, relayed_keys=True)
        _check_cohort(config)


def protect(
    strategy: Rule,
    workload: Workload,
    config: Config,
    roster: Roster | None,
    headroom: int,
    learning_rate: float,
) -> RoundStrategy:
    model, budget = workload.model, workload.budget
    saved = model.state_dict()
    strategy.buffers += tuple(
        name
        for name, tensor in model.named_buffers(remove_duplicate=False)
        if name in saved and tensor.is_floating_point() and not name.endswith(RUNNING_MOMENTS)
    )
    if (plugins := workload.plugins) and plugins.codec:
        strategy.codec, strategy.upload_factor = plugins.codec(), plugins.upload_share(model)
    if roster is None:
        return strategy
    _check_cohort(config)
    update_range, width = UPDATE_RANGE, Width()
    if budget:  # asking for an update again would cost budget, so the range is worked out ahead
        work = int(workload.full_steps.max()) / (1 - config.train.momentum)
        rate = 1.0 if config.task.name == RADIO_TASK else learning_rate
        reach = 2 * rate * work * config.privacy.clip  # a sampled batch may be twice its mean
        fitted = min(max(UPDATE_RANGE, reach), 16 * reach)
        update_range = max(fitted, work / COUNTER_SCALE)  # FedNova's work shares the range
        width = Width(low_words=int(update_range > 16 * fitted))
        deviation = workload.noise_deviation(budget, strategy.weighting().by == "examples")
        update_range += 6 * deviation * (learning_rate / config.train.learning_rate)
    largest = headroom * int(workload.examples.max())
    return strategies.SecureAggregation(
        strategy, roster, max_weight=largest, update_range=update_range, width=width
    )


def deadline_s(config: Config) -> float:
    return math.inf if config.traffic.source == "parked" else config.round.deadline or LONGEST_S


def with_deadline(config: Config, workload: Workload) -> Config:
    """An auto deadline is short, since averaging often is what copes with uneven labels.

    It leaves the median vehicle some steps, and spends little of a round on messages. A rule
    that takes only finished work would get none in that time, so it gets the longest deadline.
    """
    if config.round.deadline:
        return config
    rule = registry.resolve("strategy.name", config.strategy.name)
    if not getattr(rule, "keeps_partial_work", False):
        return settings.load(config, {"round.deadline": LONGEST_S})
    radio, hardware = config.radio, Hardware.draw(config, 101, build_channel(config))
    bits = 8 * sum(tensor.nbytes for tensor in workload.model.state_dict().values())
    air_s = np.median(bits / hardware.download_bps + bits / hardware.upload_bps)
    steps_s = ROUND_STEPS * np.median(workload.step_cost) * config.fleet.sample_ms / 1000
    wanted_s = max(steps_s, ROUND_TRANSFERS * (2 * radio.overhead_s + air_s))
    if hardware.modem.min_snr:  # unlike the ideal radio's, these uploads queue for the band
        wanted_s += min(config.round.vehicles, config.fleet.size) * hardware.band_time_s(bits)
    return settings.load(
        config, {"round.deadline": min(round(float(wanted_s), 1) or 0.1, LONGEST_S)}
    )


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


def _own_arguments(kind: type[Rule], config: Config) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if config.strategy.server_momentum:
        own["server_momentum"] = config.strategy.server_momentum
        own["staleness_is_momentum"] = recipes.recipe(config) == "tuned"
        own["restarts_momentum"] = config.strategy.momentum_restart
    if issubclass(kind, strategies.AVFL):
        own |= config.strategy.model_dump(include={"amplification", "max_alpha"})
    if issubclass(kind, strategies.FedNova):
        own["local_momentum"] = config.train.momentum
    return own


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
    shape = config.round
    most = min(shape.vehicles, config.fleet.size)
    first = min(shape.first_vehicles or math.ceil(most / 2), most)
    return strategies.Growth(
        first, most, config.rounds, shape.growth, shape.growth_slope, shape.growth_midpoint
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
