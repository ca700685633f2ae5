"""The trained scheduler (MR-VFL, Algorithm 2): its features, its action, and the plan they make."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.scheduler import SHIPPED
from sojourn.scheduler.offer import Offer, Plan
from sojourn.scheduler.policies.networks import PER_VEHICLE, Network, Shape, one_thread
from sojourn.storage import weight_files

PRIORITY, BOLDNESS, BANDWIDTH, AMPLIFICATION = range(4)  # columns; all but the first in [0, 1]
MAX_UPDATE_S = 1e4


@dataclass(frozen=True)
class Action:
    """A policy's answer to an offer, as plain numbers."""

    horizon: float  # the latest upload, as the logarithm of a multiple of `time_scale_s`
    vehicles: Floats  # (candidates, PER_VEHICLE)


def candidates(offer: Offer) -> Ints:
    """Return the rows that could deliver at all, the fastest first, as the actor reads them."""
    able = np.flatnonzero(offer.steps_within(offer.window_s()))
    return able[np.argsort(offer.vehicles.step_s[able], kind="stable")]


def update_s(offer: Offer, rows: Ints) -> Floats:
    """Return how long each local update would take with all the steps that safely fit."""
    steps = offer.steps_within(offer.window_s())[rows]
    return np.clip(offer.transfer_s[rows] + steps * offer.vehicles.step_s[rows], 1e-3, MAX_UPDATE_S)


def time_scale_s(offer: Offer, rows: Ints) -> float:
    return float(np.median(update_s(offer, rows)))


def usual_steps(offer: Offer, rows: Ints) -> Ints:
    """Return the steps that each vehicle could make in a round of usual length, if it stayed."""
    round_s = min(offer.deadline_window_s, 1.5 * time_scale_s(offer, rows))
    return offer.steps_within(np.full(len(offer.vehicles), round_s))[rows]


def to_plan(offer: Offer, rows: Ints, action: Action) -> Plan:
    """Turn an action on the candidates in `rows` into a plan for the whole offer."""
    outputs = np.zeros((len(offer.vehicles), PER_VEHICLE))
    outputs[rows] = np.nan_to_num(action.vehicles)
    window_s = offer.window_s(outputs[:, BOLDNESS].clip(0, 1))
    if offer.keeps_partial_work:
        horizon_s = time_scale_s(offer, rows) * np.exp(np.clip(action.horizon, -9, 9))
        # Never so soon that a vehicle could not make its required steps, or the round would stall.
        min_s = 1.5 * offer.transfer_s + offer.required_steps * offer.vehicles.step_s + 1e-6
        window_s = np.minimum(window_s, np.maximum(horizon_s, min_s))
    order = rows[np.argsort(-outputs[rows, PRIORITY], kind="stable")]
    return Plan(order, window_s, outputs[:, BANDWIDTH].clip(0.1, 1), outputs[:, AMPLIFICATION])


def planned(offer: Offer, act: Callable[[Offer, Ints], Action]) -> Plan:
    """Return the plan of a policy, which is asked only if there are candidates."""
    rows = candidates(offer)
    return to_plan(offer, rows, act(offer, rows)) if len(rows) else Plan(rows, offer.window_s())


HORIZONS = np.array([0.5, 1.0, 2.0, 4.0])  # in time scales


def _log(values: Floats | float) -> Floats:
    return np.asarray(np.log(np.clip(values, 1e-2, 1e2)) / 2)


def features(offer: Offer, rows: Ints) -> NDArray[np.float32]:
    """Return the state of Eq. 32 as a row for each candidate, free of any task's scale."""
    vehicles, scale_s = offer.vehicles, time_scale_s(offer, rows)
    window_s = offer.window_s()
    steps = np.array(
        [offer.steps_within(np.minimum(window_s, h * scale_s))[rows] for h in HORIZONS], float
    )
    taken = min(offer.slots, len(rows))
    best = -np.partition(-steps, taken - 1, axis=1)[:, :taken].sum(axis=1)
    unit = max(1.0, best[-1] / taken)  # a chosen vehicle's steps
    cohort = offer.slots + len(offer.in_flight)
    last_upload_s = max((c.upload_end_s for c in offer.in_flight), default=offer.now_s)
    own = [
        *(steps / unit).clip(max=5),
        np.minimum(usual_steps(offer, rows) / unit, 5),
        _log(update_s(offer, rows) / scale_s),
        _log(offer.transfer_s[rows] / scale_s),
        _log(vehicles.step_s[rows] * unit / scale_s),
        _log(offer.sojourn_s[rows] / scale_s),
        _log(offer.typical_sojourn_s[rows] / scale_s),
        _log(vehicles.full_steps[rows] / unit),
        np.minimum(vehicles.steps_left[rows] / vehicles.full_steps[rows], 4) / 4,
        _log(offer.model_bits / vehicles.upload_bps[rows] / scale_s),
        np.minimum(vehicles.bandwidth_hz[rows], 1e8) / min(offer.band_hz, 1e8),
        vehicles.quality[rows],
        np.clip((offer.past.attempts[rows] - offer.mean_attempts) / 3, -4, 4),
        np.minimum(offer.speed_mps[rows] / 30, 3),
    ]
    shared = [
        *(best / max(1.0, best[-1])),
        _log(len(rows) / offer.slots),
        _log(offer.slots / cohort),
        _log(cohort / 20),
        _log(offer.deadline_window_s / scale_s),
        _log(offer.elapsed_s / scale_s),
        _log((last_upload_s - offer.now_s) / scale_s),
        _log(offer.round_steps / (unit * taken)),
        _log(offer.arrivals_per_s * scale_s / max(1, offer.slots - len(rows))),
        float(offer.slots > len(rows)),
        float(offer.keeps_partial_work),
        np.log1p(offer.mean_attempts) / 3,
    ]
    return np.hstack(
        [np.transpose(own), np.tile(np.array(shared), (len(rows), 1))], dtype=np.float32
    )


def save_actor(actor: Network, path: Path) -> None:
    weight_files.save(path, "policy", actor, asdict(actor.shape))


def load_actor(path: Path | None = None) -> Network:
    path = path or SHIPPED / "policy.safetensors"
    tensors, shape = weight_files.load(path, "policy")
    try:
        with torch.device("meta"):
            actor = Network(Shape(**shape))
        actor.load_state_dict(tensors, assign=True)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path} does not fit its own label: {str(error)[:200]}") from None
    return actor.eval()


class Learned:
    """Asks the trained actor. A round's later offers continue from the state of its first."""

    def __init__(self, actor: Network | None = None) -> None:
        self._actor = actor or load_actor()
        self._opening: tuple[int, Any] | None = None

    def schedule(self, offer: Offer) -> Plan:
        return planned(offer, self.act)

    def act(self, offer: Offer, rows: Ints) -> Action:
        opening = (
            self._opening if self._opening and self._opening[0] == offer.server_round else None
        )
        inputs = torch.tensor(features(offer, rows)).to(next(self._actor.parameters()).device)
        with torch.inference_mode(), one_thread():
            votes, outputs, state = self._actor(inputs[None], opening and opening[1])
        self._opening = opening or (offer.server_round, state)
        return Action(float(votes.mean()), outputs[0].double().numpy(force=True))


def load_policy(policy_file: Path | None) -> Learned:
    """Return the scheduler with this file's weights, or with the shipped ones."""
    return Learned(load_actor(policy_file))
