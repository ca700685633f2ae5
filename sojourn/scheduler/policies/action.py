"""A learned policy's answer as plain numbers, and how it becomes a Plan."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.scheduler.offer import Offer, Plan

PRIORITY, BOLDNESS, BANDWIDTH, AMPLIFICATION = range(4)  # columns; all but the first in [0, 1]
PER_VEHICLE = 4
LONGEST_S = 1e4


@dataclass(frozen=True)
class Action:
    horizon: float  # the latest upload slot, as the logarithm of a multiple of `time_scale_s`
    vehicles: Floats  # (candidates, PER_VEHICLE)


def candidates(offer: Offer) -> Ints:
    """The rows that could deliver at all, the fastest first, which is how a scan reads them."""
    able = np.flatnonzero(offer.steps_within(offer.window_s()))
    return able[np.argsort(offer.vehicles.step_s[able], kind="stable")]


def turn_s(offer: Offer, rows: Ints) -> Floats:
    """How long each would take for all the steps that it can safely give."""
    steps = offer.steps_within(offer.window_s())[rows]
    return np.clip(offer.transfer_s[rows] + steps * offer.vehicles.step_s[rows], 1e-3, LONGEST_S)


def time_scale_s(offer: Offer, rows: Ints) -> float:
    return float(np.median(turn_s(offer, rows)))


def usual_steps(offer: Offer, rows: Ints) -> Ints:
    """What each could give in a round of ordinary length, if it stayed."""
    round_s = min(offer.deadline_window_s, 1.5 * time_scale_s(offer, rows))
    return offer.steps_within(np.full(len(offer.vehicles), round_s))[rows]


def to_plan(offer: Offer, rows: Ints, action: Action) -> Plan:
    wishes = np.zeros((len(offer.vehicles), PER_VEHICLE))
    wishes[rows] = np.nan_to_num(action.vehicles)
    window_s = offer.window_s(wishes[:, BOLDNESS].clip(0, 1))
    if offer.keeps_partial_work:
        horizon_s = time_scale_s(offer, rows) * np.exp(np.clip(action.horizon, -9, 9))
        # Never so soon that a vehicle could not do the least: the round would stall.
        least_s = 1.5 * offer.transfer_s + offer.required_steps * offer.vehicles.step_s + 1e-6
        window_s = np.minimum(window_s, np.maximum(horizon_s, least_s))
    order = rows[np.argsort(-wishes[rows, PRIORITY], kind="stable")]
    return Plan(order, window_s, wishes[:, BANDWIDTH].clip(0.1, 1), wishes[:, AMPLIFICATION])


def planned(offer: Offer, act: Callable[[Offer, Ints], Action]) -> Plan:
    """The plan of a policy, which is not asked unless there are candidates."""
    rows = candidates(offer)
    return to_plan(offer, rows, act(offer, rows)) if len(rows) else Plan(rows, offer.window_s())
