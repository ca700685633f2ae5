"""Oort (Lai et al., 2021): statistical utility, less a penalty for the slow, with exploration."""

import numpy as np

from sojourn.scheduler.offer import Offer, Plan
from sojourn.scheduler.policies.random import Random

FIRST_EXPLORATION, LAST_EXPLORATION, DECAY = 0.9, 0.2, 0.98
CLIP_QUANTILE, PACE_QUANTILE = 0.95, 0.3


class Oort(Random):
    """Nodes report their mean loss, which stands in for Oort's root mean square."""

    over_selection: float | None = 1.1

    def schedule(self, offer: Offer) -> Plan:
        window_s, vehicles, past = offer.window_s(), offer.vehicles, offer.past
        able = np.flatnonzero(offer.steps_within(window_s))
        if not len(able):
            return Plan(able, window_s)
        turn_s = np.maximum(offer.transfer_s + vehicles.full_steps * vehicles.step_s, 1e-9)[able]
        pace = np.minimum(1, np.quantile(turn_s, PACE_QUANTILE) / turn_s) ** 2
        size, known = np.maximum(vehicles.examples[able], 1), past.deliveries[able] > 0

        utility = size * np.where(past.loss[able] > 0, past.loss[able], 1)
        utility = np.minimum(utility / np.quantile(utility, CLIP_QUANTILE), 1)
        bonus = np.sqrt(0.1 * np.log(offer.server_round) / np.maximum(past.last_round[able], 1))
        exploit = able[known][np.argsort(-((utility + bonus) * pace)[known], kind="stable")]
        # The unexplored are drawn in proportion to what their size and speed promise.
        lots = self.random.exponential(size=len(able)) / (size * pace)
        explore = able[~known][np.argsort(lots[~known])]

        share = max(LAST_EXPLORATION, FIRST_EXPLORATION * DECAY ** (offer.server_round - 1))
        count = self.random.binomial(offer.places, share)
        return Plan(np.concatenate([explore[:count], exploit, explore[count:]]), window_s)
