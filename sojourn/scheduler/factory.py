"""From settings to a scheduler and a predictor. A user's scheduler is tried out first."""

import functools
import numbers
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sojourn.config import Config, plugins, registry
from sojourn.errors import InputError
from sojourn.numerics import stream
from sojourn.protocol.fleet import VehicleStatus
from sojourn.scheduler import Greedy, Offer, Scheduler
from sojourn.scheduler.offer import MAX_OVER_SELECTION, Experience, ask, over_selection_of
from sojourn.scheduler.prediction.predictor import Kinematic, Predictor
from sojourn.storage.state import Encoder, restore, state_of

KEY = "scheduler.name"


def is_service(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def build_scheduler(config: Config) -> Scheduler:
    settings, name = config.scheduler, config.scheduler.name
    if is_service(name):
        from sojourn.scheduler.service.remote import Remote

        return Remote(name, settings.timeout_s, Greedy(settings.fairness_limit))
    if plugins.is_reference(name):
        _try_out(_make(config), name)  # on one of its own, since a scheduler may remember offers
    return _make(config)


def arguments_of(config: Config) -> set[str]:
    """Return the names of the arguments through which the scheduler takes its settings."""
    if is_service(config.scheduler.name):
        return {"timeout_s", "fairness_limit"}
    return set(_maker(config).keywords)


def _maker(config: Config) -> functools.partial[Any]:
    settings = config.scheduler
    return registry.bind(
        KEY,
        settings.name,
        config=config,
        seed=config.seed,
        random=stream(config.seed, "scheduler"),
        fairness_limit=settings.fairness_limit,
        policy_file=Path(settings.policy) if settings.policy else None,
    )


def _make(config: Config) -> Scheduler:
    with registry.blaming(KEY, config.scheduler.name, "in its constructor"):
        scheduler: Scheduler = _maker(config)()
    return scheduler


def _try_out(scheduler: Scheduler, name: str) -> None:
    """Raise InputError for what would otherwise end the run in a round or at a checkpoint."""
    if not callable(getattr(scheduler, "schedule", None)):
        raise InputError(f"{KEY}: {name} needs a method schedule(self, offer) that returns a Plan.")
    factor = over_selection_of(scheduler)
    is_valid = isinstance(factor, numbers.Real) and 1 <= float(factor) <= MAX_OVER_SELECTION
    if not (is_valid or factor is None):
        raise InputError(
            f"{KEY}: over_selection of {name} is {factor!r}, but should be None or a number from "
            f"1 to {MAX_OVER_SELECTION}."
        )
    if hasattr(scheduler, "state_dict") != hasattr(scheduler, "load_state_dict"):
        raise InputError(f"{KEY}: {name} needs both state_dict and load_state_dict, or neither.")
    with registry.blaming(KEY, name, "on a trial offer of three vehicles"):
        ask(scheduler, _trial_offer())
    with registry.blaming(KEY, name, "to save and load its state"):
        Encoder().encode(state := state_of(scheduler))
        restore(scheduler, state)


def _trial_offer() -> Offer:
    """Return a first round's offer, with ordinary values in every column."""
    scale, zeros = np.array([1.0, 2.0, 3.0]), np.zeros((4, 3), np.int64)
    vehicles = replace(
        VehicleStatus.alike(range(3)),
        position_m=np.outer(scale, [50, 0]),
        velocity_mps=np.outer(scale, [5, 0]),
        step_s=0.1 * scale,
        examples=np.full(3, 200),
        full_steps=np.full(3, 20),
        bandwidth_hz=np.full(3, 10e6),
        download_bps=np.full(3, 20e6),
        upload_bps=np.full(3, 20e6),
    )
    return Offer(
        server_round=1,
        now_s=0.0,
        deadline_s=30.0,
        slots=2,
        vehicles=vehicles,
        sojourn_s=30 / scale,
        typical_sojourn_s=40 / scale,
        past=Experience(zeros[0], zeros[1], zeros[2], np.zeros(3)),
        cell=zeros[3],
        in_flight=[],
        model_bits=1e6,
        band_hz=50e6,
        overhead_s=0.2,
        keeps_partial_work=True,
        measure=lambda: (30 / scale, 100e6 / scale),
    )


def build_predictor(config: Config) -> Predictor:
    if config.scheduler.predictor == "kinematic" or config.traffic.source == "parked":
        return Kinematic()
    from sojourn.scheduler.prediction.wdr import LearnedPredictor

    weights = config.scheduler.predictor_weights
    return LearnedPredictor(config.seed, Path(weights) if weights else None)
