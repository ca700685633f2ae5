"""The schedulers that follow a fixed rule, and need no training."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sojourn.scheduler.offer import Offer, Plan
from sojourn.storage.state import State


class Random:
    """Chooses uniformly, as FedAvg does."""

    def __init__(self, seed: int | None = None, random: np.random.Generator | None = None) -> None:
        self.random = random or np.random.default_rng(seed)

    def state_dict(self) -> State:
        return {"random": self.random}

    def load_state_dict(self, state: State) -> None:
        self.random = state["random"]

    def schedule(self, offer: Offer) -> Plan:
        window_s = offer.window_s()
        if not offer.keeps_partial_work:  # mobility plays no part: a vehicle starts, and may leave
            window_s[:] = offer.deadline_window_s
        return Plan(self.random.permutation(np.flatnonzero(offer.steps_within(window_s))), window_s)


class Filter(Random):
    """Chooses uniformly among the vehicles that are predicted to finish all their steps."""

    def schedule(self, offer: Offer) -> Plan:
        window_s, vehicles = offer.window_s(), offer.vehicles
        steps = offer.steps_within(window_s)
        finishers = np.flatnonzero(steps >= np.clip(vehicles.steps_left, 1, vehicles.full_steps))
        equal_hz = offer.band_hz / (offer.slots + len(offer.in_flight))
        share = equal_hz / vehicles.bandwidth_hz if np.isfinite(equal_hz) else 1.0
        return Plan(self.random.permutation(finishers), window_s, share)


@dataclass
class Greedy:
    """Takes the vehicles with the most steps a second until delivery, within a fairness limit."""

    fairness_limit: int = 3
    over_selection: float | None = None

    def schedule(self, offer: Offer) -> Plan:
        window_s = offer.window_s()
        steps = offer.steps_within(window_s)
        able = np.flatnonzero(steps)
        seconds_per_step = offer.transfer_s[able] / steps[able] + offer.vehicles.step_s[able]
        attempts = offer.past.attempts[able]
        over_limit = np.maximum(attempts - attempts.min(initial=2**31) - self.fairness_limit, 0)
        return Plan(able[np.lexsort((attempts, seconds_per_step, over_limit))], window_s)


@dataclass
class Chosen:
    """`choose(server_round, free_node_ids)` names the nodes to train, the most wanted first."""

    choose: Callable[[int, list[int]], Iterable[int]]
    over_selection: float | None = 1.0

    def schedule(self, offer: Offer) -> Plan:
        rows = {node: row for row, node in enumerate(offer.vehicles.node_id.tolist())}
        wanted = [
            rows[node] for node in self.choose(offer.server_round, list(rows)) if node in rows
        ]
        return Plan(np.array(wanted, np.int64), offer.window_s())


FIRST_EXPLORATION, LAST_EXPLORATION, DECAY = 0.9, 0.2, 0.98
CLIP_QUANTILE, PACE_QUANTILE = 0.95, 0.3


class Oort(Random):
    """Oort (Lai et al., 2021) ranks by statistical utility, penalises the slow, and explores.

    Nodes report their mean loss, which stands in for Oort's root mean square.
    """

    over_selection: float | None = 1.1
    needs_loss = True

    def schedule(self, offer: Offer) -> Plan:
        window_s, vehicles, past = offer.window_s(), offer.vehicles, offer.past
        able = np.flatnonzero(offer.steps_within(window_s))
        if not len(able):
            return Plan(able, window_s)
        update_s = np.maximum(offer.transfer_s + vehicles.full_steps * vehicles.step_s, 1e-9)[able]
        pace = np.minimum(1, np.quantile(update_s, PACE_QUANTILE) / update_s) ** 2
        size, known = np.maximum(vehicles.examples[able], 1), past.deliveries[able] > 0

        utility = size * np.where(past.loss[able] > 0, past.loss[able], 1)
        utility = np.minimum(utility / np.quantile(utility, CLIP_QUANTILE), 1)
        bonus = np.sqrt(0.1 * np.log(offer.server_round) / np.maximum(past.last_round[able], 1))
        exploit = able[known][np.argsort(-((utility + bonus) * pace)[known], kind="stable")]
        # The unexplored are drawn in proportion to what their size and speed promise.
        lots = self.random.exponential(size=len(able)) / (size * pace)
        explore = able[~known][np.argsort(lots[~known])]

        share = max(LAST_EXPLORATION, FIRST_EXPLORATION * DECAY ** (offer.server_round - 1))
        count = self.random.binomial(offer.slots, share)
        return Plan(np.concatenate([explore[:count], exploit, explore[count:]]), window_s)


MAX_SURPLUS = 1.25
QUEUE_WEIGHT = 0.1


class FedDate:
    """A reconstruction of FEDDATE-CS from its description in MR-VFL, and not its authors' code.

    It ranks by an upper confidence bound on delivery in time, plus a Lyapunov queue of the local
    updates that are owed. It takes a surplus until the expected deliveries cover the need.
    """

    over_selection: float | None = MAX_SURPLUS

    def schedule(self, offer: Offer) -> Plan:
        window_s, past = offer.window_s(), offer.past
        able = np.flatnonzero(offer.steps_within(window_s))
        attempts = past.attempts[able]
        on_time = (past.deliveries[able] + 1) / (attempts + 1)
        bound = np.minimum(
            on_time + np.sqrt(1.5 * math.log(offer.server_round) / (attempts + 1)), 1
        )
        queue = np.maximum(offer.mean_attempts - attempts, 0)
        update_s = offer.vehicles.full_steps[able] * offer.vehicles.step_s[able]
        order = np.lexsort((update_s, -(bound + QUEUE_WEIGHT * queue)))

        at_work = len(offer.in_flight)
        needed = round((offer.slots + at_work) / MAX_SURPLUS) - at_work
        expected_before = np.cumsum(on_time[order]) - on_time[order]
        return Plan(able[order][expected_before < needed], window_s)
