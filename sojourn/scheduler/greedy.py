"""The vehicles that give the most steps per second until delivery, within a fairness limit."""

from dataclasses import dataclass

import numpy as np

from sojourn.scheduler.offer import Choice, Offer


@dataclass
class Greedy:
    fairness_limit: int = 3
    over_selects: bool = True

    def schedule(self, offer: Offer) -> list[Choice]:
        window_s = offer.window_s()
        steps = offer.steps_within(window_s)
        able = np.flatnonzero(steps)
        if not len(able):
            return []
        seconds_per_step = offer.transfer_s[able] / steps[able] + offer.vehicles.step_s[able]
        turns = offer.turns[able]
        over_limit = np.maximum(turns - turns.min() - self.fairness_limit, 0)
        return offer.fill(able[np.lexsort((turns, seconds_per_step, over_limit))], window_s)
