from dataclasses import replace

import numpy as np

from sojourn.protocol.fleet import VehicleStatus
from sojourn.scheduler import Offer
from sojourn.scheduler.offer import Experience


def offer(step_s, sojourn_s, steps_left=99, attempts=0, deliveries=0, loss=0.0, **changes):
    """A 40-step task. Downloads are instant; an upload takes 1 s on 30 of the 50 MHz."""
    count = len(step_s)
    vehicles = replace(
        VehicleStatus.alike(range(count)),
        step_s=np.array(step_s, float),
        full_steps=np.full(count, 40),
        steps_left=np.full(count, steps_left),
        bandwidth_hz=np.full(count, 30e6),
        upload_bps=np.full(count, 30e6),
    )
    zeros, sojourn_s = np.zeros(count, int), np.array(sojourn_s, float)
    plain = Offer(
        server_round=1,
        now_s=0.0,
        deadline_s=100.0,
        slots=count,
        vehicles=vehicles,
        sojourn_s=sojourn_s,
        typical_sojourn_s=sojourn_s,
        past=Experience(zeros + attempts, zeros + deliveries, zeros, zeros + loss),
        cell=zeros,
        in_flight=[],
        model_bits=30e6,
        band_hz=50e6,
        overhead_s=0.0,
        keeps_partial_work=True,
        margin=0.0,
    )
    return replace(plain, **changes)
