"""From settings to a Channel. A user's model is tried first, and its answers are checked."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sojourn.config import Config, plugins, registry
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats
from sojourn.radio.channel import HIGHWAY, Cells, Channel

KEY = "radio.channel"
TRIAL_POINTS = 32


def build_channel(config: Config, cells: Cells | None = None) -> Channel:
    """Return the channel of these cells. Without cells, it has no shadowing."""
    radio, name = config.radio, config.radio.channel
    offered = {"config": config, "seed": config.seed, "carrier_ghz": radio.carrier_ghz}
    bound = registry.bind(KEY, name, "distance_m", **offered)
    shadowing = radio.shadowing and cells is not None
    channel = Channel(cells or Cells.everywhere(), config.seed, bound, shadowing, radio.fading)
    if name == "highway":
        return replace(channel, surroundings=HIGHWAY)
    if plugins.is_reference(name):
        with registry.blaming(KEY, name, "in its constructor"):
            model = bound() if isinstance(bound.func, type) else bound
        channel = replace(channel, **_methods_of(model, name))
        with registry.blaming(KEY, name, "on an array of trial values"):
            _try_out(channel, config.roadside.radius_m)
    return channel


def _methods_of(model: Any, name: str) -> dict[str, Any]:
    if not callable(path_loss_db := getattr(model, "path_loss_db", model)):
        raise InputError(f"{KEY}: {name} needs a method path_loss_db(self, distance_m).")
    methods = {"path_loss_db": _checked(path_loss_db, f"The path loss of {name}", 0)}
    for method, minimum in (("shadowing_db", -math.inf), ("fading_gain", 0)):
        if hasattr(model, method):
            methods[method] = _checked(getattr(model, method), f"{method} of {name}", minimum)
    return methods


def _checked(method: Callable[..., Any], subject: str, minimum: float) -> Callable[..., Any]:
    """Wrap a method, so that a wrong answer ends the run and does not stall its transfers."""

    def check(answer: Any, inputs: Floats, shape: tuple[int, ...]) -> Floats:
        values = np.asarray(answer, float)
        if values.shape != shape:
            raise RunFailedError(
                f"{subject} has the shape {values.shape}, but should have {shape}: "
                "a row for each vehicle and a column for each unit."
            )
        if (wrong := ~(np.isfinite(values) & (values >= minimum))).any():
            row, column = np.argwhere(wrong)[0]
            raise RunFailedError(
                f"{subject} is {values[row, column]:g} for the input {inputs[row]}. "
                f"It should be finite{' and not negative' * (minimum == 0)}."
            )
        return values

    def call(inputs: Floats, *units_m: Floats) -> Any:
        shape = (len(inputs), len(units_m[0])) if units_m else inputs.shape
        if isinstance(answer := method(inputs, *units_m), tuple):
            clear, blocked = answer
            return check(clear, inputs, shape), check(blocked, inputs, shape)
        return check(answer, inputs, shape)

    return call


def _try_out(channel: Channel, radius_m: float) -> None:
    """Ask for the gains on a line from the first unit to the edge of its cell."""
    position_m = channel.cells.centres_m[0] + np.linspace([0, 0], [radius_m, 0], TRIAL_POINTS)
    channel.gains(position_m, np.arange(TRIAL_POINTS), tick=0)
