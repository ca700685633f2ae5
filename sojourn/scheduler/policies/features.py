"""The state of MR-VFL's Eq. 32 as a row of numbers per candidate, free of any task's scale."""

import numpy as np
from numpy.typing import NDArray

from sojourn.numerics import Floats, Ints
from sojourn.scheduler.offer import Offer
from sojourn.scheduler.policies.action import time_scale_s, turn_s, usual_steps

FEATURES = 32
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
