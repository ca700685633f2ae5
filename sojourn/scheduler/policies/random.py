"""Uniform choice, as FedAvg makes it."""

import numpy as np

from sojourn.scheduler.offer import Offer, Plan
from sojourn.storage.state import State

Seed = int | np.random.Generator | None


class Random:
    over_selection: float | None = 1.0

    def __init__(self, seed: Seed = None) -> None:
        self.random = np.random.default_rng(seed)

    def state_dict(self) -> State:
        return {"random": self.random}

    def load_state_dict(self, state: State) -> None:
        self.random = state["random"]

    def schedule(self, offer: Offer) -> Plan:
        window_s = offer.window_s()
        if not offer.keeps_partial_work:  # mobility plays no part: a vehicle starts, and may leave
            window_s[:] = offer.deadline_window_s
        return Plan(self.random.permutation(np.flatnonzero(offer.steps_within(window_s))), window_s)
