"""At random among the vehicles that are predicted to finish all their steps in time."""

import numpy as np

from sojourn.scheduler.offer import Offer, Plan
from sojourn.scheduler.policies.random import Random


class Filter(Random):
    def schedule(self, offer: Offer) -> Plan:
        window_s, vehicles = offer.window_s(), offer.vehicles
        steps = offer.steps_within(window_s)
        finishers = np.flatnonzero(steps >= np.clip(vehicles.steps_left, 1, vehicles.full_steps))
        equal_hz = offer.band_hz / (offer.places + len(offer.in_flight))
        share = equal_hz / vehicles.bandwidth_hz if np.isfinite(equal_hz) else 1.0
        return Plan(self.random.permutation(finishers), window_s, share)
