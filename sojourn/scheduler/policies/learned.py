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


HORIZONS = np.array([0.5, 1.0, 2.0, 4.0])  # in time scales


def _log(values: Floats | float) -> Floats:
    return np.asarray(np.log(np.clip(values, 1e-2, 1e2)) / 2)


def features(offer: Offer, rows: Ints) -> NDArray[np.float32]:
    vehicles, scale_s = offer.vehicles, time_scale_s(offer, rows)
    window_s = offer.window_s()
    steps = np.array(
        [offer.steps_within(np.minimum(window_s, h * scale_s))[rows] for h in HORIZONS], float
    )
    taken = min(offer.places, len(rows))
    best = -np.partition(-steps, taken - 1, axis=1)[:, :taken].sum(axis=1)
    unit = max(1.0, best[-1] / taken)  # a chosen vehicle's steps
    cohort = offer.places + len(offer.in_flight)
    last_upload_s = max((c.upload_end_s for c in offer.in_flight), default=offer.now_s)
    own = [
        *(steps / unit).clip(max=5),
        np.minimum(usual_steps(offer, rows) / unit, 5),
        _log(turn_s(offer, rows) / scale_s),
        _log(offer.transfer_s[rows] / scale_s),
        _log(vehicles.step_s[rows] * unit / scale_s),
        _log(offer.sojourn_s[rows] / scale_s),
        _log(offer.typical_sojourn_s[rows] / scale_s),
        _log(vehicles.full_steps[rows] / unit),
        np.minimum(vehicles.steps_left[rows] / vehicles.full_steps[rows], 4) / 4,
        _log(offer.model_bits / vehicles.upload_bps[rows] / scale_s),
        np.minimum(vehicles.bandwidth_hz[rows], 1e8) / min(offer.band_hz, 1e8),
        vehicles.quality[rows],
        np.clip((offer.past.turns[rows] - offer.mean_turns) / 3, -4, 4),
        np.minimum(np.hypot(*vehicles.velocity_mps[rows].T) / 30, 3),
    ]
    shared = [
        *(best / max(1.0, best[-1])),
        _log(len(rows) / offer.places),
        _log(offer.places / cohort),
        _log(cohort / 20),
        _log(offer.deadline_window_s / scale_s),
        _log(offer.elapsed_s / scale_s),
        _log((last_upload_s - offer.now_s) / scale_s),
        _log(offer.round_steps / (unit * taken)),
        _log(offer.arrivals_per_s * scale_s / max(1, offer.places - len(rows))),
        float(offer.places > len(rows)),
        float(offer.keeps_partial_work),
        np.log1p(offer.mean_turns) / 3,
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
    """A round's first offer is scanned whole. Later ones continue from the state that it left."""

    over_selection: float | None = 1.0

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
            votes, wishes, state = self._actor(inputs[None], opening and opening[1])
        self._opening = opening or (offer.server_round, state)
        return Action(float(votes.mean()), wishes[0].double().numpy(force=True))
