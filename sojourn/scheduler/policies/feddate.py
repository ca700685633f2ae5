"""A reconstruction of FEDDATE-CS from its description in MR-VFL, and not its authors' code.

It ranks by an upper confidence bound on delivery in time, plus a Lyapunov queue of turns owed,
and takes a surplus until the expected deliveries cover the need.
"""

import math

import numpy as np

from sojourn.scheduler.offer import Offer, Plan

MAX_SURPLUS = 1.25
QUEUE_WEIGHT = 0.1


class FedDate:
    over_selection: float | None = MAX_SURPLUS

    def schedule(self, offer: Offer) -> Plan:
        window_s, past = offer.window_s(), offer.past
        able = np.flatnonzero(offer.steps_within(window_s))
        turns = past.turns[able]
        on_time = (past.deliveries[able] + 1) / (turns + 1)
        bound = np.minimum(on_time + np.sqrt(1.5 * math.log(offer.server_round) / (turns + 1)), 1)
        queue = np.maximum(offer.mean_turns - turns, 0)
        turn_s = offer.vehicles.full_steps[able] * offer.vehicles.step_s[able]
        order = np.lexsort((turn_s, -(bound + QUEUE_WEIGHT * queue)))

        at_work = len(offer.in_flight)
        needed = round((offer.places + at_work) / MAX_SURPLUS) - at_work
        expected_before = np.cumsum(on_time[order]) - on_time[order]
        return Plan(able[order][expected_before < needed], window_s)
