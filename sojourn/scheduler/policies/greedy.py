"""The vehicles that give the most steps per second until delivery, within a fairness limit."""

from dataclasses import dataclass

import numpy as np

from sojourn.scheduler.offer import Offer, Plan


@dataclass
class Greedy:
    fairness_limit: int = 3
    over_selection: float | None = None

    def schedule(self, offer: Offer) -> Plan:
        window_s = offer.window_s()
        steps = offer.steps_within(window_s)
        able = np.flatnonzero(steps)
        seconds_per_step = offer.transfer_s[able] / steps[able] + offer.vehicles.step_s[able]
        turns = offer.past.turns[able]
        over_limit = np.maximum(turns - turns.min(initial=2**31) - self.fairness_limit, 0)
        return Plan(able[np.lexsort((turns, seconds_per_step, over_limit))], window_s)
