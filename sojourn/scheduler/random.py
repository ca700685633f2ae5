"""Uniform choice, as FedAvg makes it."""

import numpy as np

from sojourn.scheduler.offer import Choice, Offer


class Random:
    over_selects = False

    def __init__(self, seed: int | np.random.Generator | None = None) -> None:
        self._random = np.random.default_rng(seed)

    def schedule(self, offer: Offer) -> list[Choice]:
        # Where work is all or nothing, mobility plays no part: a vehicle starts, and may leave.
        window_s = offer.window_s(mind_sojourn=offer.keeps_partial_work)
        able = np.flatnonzero(offer.steps_within(window_s))
        return offer.fill(self._random.permutation(able), window_s)
