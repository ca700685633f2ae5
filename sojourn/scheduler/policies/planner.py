"""A slow planner that tries many plans on sampled futures. It knows only what a policy knows."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from sojourn.numerics import Floats, Ints
from sojourn.scheduler.objective import BEST_ALPHA_EXPONENT, round_worth
from sojourn.scheduler.offer import Choice, Offer, Plan
from sojourn.scheduler.policies import learned
from sojourn.scheduler.policies.learned import Action
from sojourn.storage.state import State

ROLLOUTS = 48
HORIZONS = np.log(2) * np.arange(-2, 3.1, 0.25)
BOLDNESS, SHARES = (0.0, 0.5), (1.0, 0.3)
SAFE_DEVIATIONS = 1.645  # the safe sojourn is the 5% quantile of a log-normal one
LOSS_PRICE = 2.0  # of the share of a cohort that is lost


@dataclass
class Planner:
    attempt_price: float = 0.3  # taken off a vehicle's worth for each attempt above the mean
    handicap: float = 0.7  # the share of its usual steps that is taken off that worth
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def state_dict(self) -> State:
        return {"random": self.random}

    def load_state_dict(self, state: State) -> None:
        self.random = state["random"]

    def schedule(self, offer: Offer) -> Plan:
        return learned.planned(offer, self.act)

    def act(self, offer: Offer, rows: Ints) -> Action:
        futures = _Futures(offer, rows, self.random)

        def worth(option: tuple[float, float, float]) -> float:
            action = self._action(offer, rows, *option)
            return futures.worth(offer.fill(learned.to_plan(offer, rows, action)), action)

        # The horizon matters most, so it is searched first and then held.
        horizon = max(HORIZONS, key=lambda horizon: worth((horizon, BOLDNESS[0], SHARES[0])))
        return self._action(
            offer, rows, *max(itertools.product([horizon], BOLDNESS, SHARES), key=worth)
        )

    def _action(
        self, offer: Offer, rows: Ints, horizon: float, boldness: float, share: float
    ) -> Action:
        outputs = np.tile([0.0, boldness, share, BEST_ALPHA_EXPONENT], (len(rows), 1))
        window_s = learned.to_plan(offer, rows, Action(horizon, outputs)).window_s
        steps = offer.steps_within(window_s)[rows]
        typical = max(1.0, float(np.sort(steps)[-offer.slots :].mean()))
        ahead = offer.past.attempts[rows] - offer.mean_attempts
        # All get about as many attempts, so it pays to take a vehicle when it beats its usual.
        usual = learned.usual_steps(offer, rows)
        worth = (steps - self.handicap * usual) / typical - self.attempt_price * ahead
        outputs[:, learned.PRIORITY] = np.clip(worth, -4, 4)
        return Action(horizon, outputs)


class _Futures:
    """Sampled departures and arrivals, the same for every plan that is tried."""

    def __init__(self, offer: Offer, rows: Ints, random: np.random.Generator) -> None:
        self._offer, self._rows = offer, rows
        safe_s, typical_s = (
            np.clip(s, 1e-3, learned.MAX_UPDATE_S)
            for s in (offer.sojourn_s, offer.typical_sojourn_s)
        )
        spread = np.log(np.maximum(typical_s / safe_s, 1.01)) / SAFE_DEVIATIONS
        self._stay_s = typical_s * np.exp(spread * random.normal(size=(ROLLOUTS, len(safe_s))))
        gaps_s = random.exponential(size=(ROLLOUTS, offer.slots)) / max(offer.arrivals_per_s, 1e-3)
        self._arrival_s = gaps_s.cumsum(axis=1)
        self._newcomer = rows[random.integers(len(rows), size=gaps_s.shape)]
        self._scale_s = learned.time_scale_s(offer, rows)

    def worth(self, choices: list[Choice], action: Action) -> float:
        offer, vehicles = self._offer, self._offer.vehicles
        chosen = np.array([choice.row for choice in choices], np.int64)
        end_s = np.array([choice.upload_end_s - offer.now_s for choice in choices])
        kept = self._stay_s[:, chosen] >= end_s
        steps = offer.round_steps + kept @ np.array([c.assignment.steps for c in choices], float)
        booked_s = max((c.upload_end_s - offer.now_s for c in offer.in_flight), default=0.0)
        close_s = np.where(kept, end_s, self._stay_s[:, chosen]).max(axis=1, initial=booked_s)

        # Slots left open go to spare vehicles when a loss shows, and then to newcomers.
        open_slots = (offer.slots - kept.sum(axis=1))[:, None]
        slot, spares = np.arange(offer.slots), len(self._rows) - len(chosen)
        lost_s = np.where(kept, 0, self._stay_s[:, chosen]).max(axis=1, initial=0)[:, None]
        waited_s = self._arrival_s[:, np.maximum(slot - spares, 0)]
        start_s = np.where(slot < spares, lost_s, waited_s)
        start_s = np.where(slot < open_slots, start_s, np.nan)
        row = self._newcomer
        soonest_s = start_s + offer.transfer_s[row] + vehicles.step_s[row]
        if offer.slots > len(chosen):  # they will be given until the horizon too
            close_s = np.maximum(close_s, self._scale_s * np.exp(action.horizon))
        close_s = np.fmax(close_s, np.fmax.reduce(soonest_s, axis=1))
        close_s = np.minimum(close_s, offer.deadline_s - offer.now_s)
        spare_s = close_s[:, None] - start_s - offer.transfer_s[row]
        late_steps: Floats = np.clip(
            spare_s / np.maximum(vehicles.step_s[row], 1e-9), 0, vehicles.full_steps[row]
        )
        steps = steps + np.nansum(late_steps, axis=1)

        lost_share = (~kept).sum(axis=1) / (offer.slots + len(offer.in_flight))
        return float(
            (round_worth(steps, offer.elapsed_s + close_s) - LOSS_PRICE * lost_share).mean()
        )
