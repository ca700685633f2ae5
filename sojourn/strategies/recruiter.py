"""MR-VFL's steps 1 to 4: read the beacons, predict sojourns, and let the scheduler choose."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from sojourn.fleet import UNLIMITED_STEPS, Outcome
from sojourn.radio.cells import Cells, Floats
from sojourn.scheduler import Offer, Random, Scheduler
from sojourn.scheduler.kinematic import kinematic_sojourn_s
from sojourn.strategies.dispatcher import Attempt, Dispatcher

MOST_LOSS_TO_COVER = 0.5
PRIOR_DELIVERIES = 20  # so that one early loss does not double the cohort
_LOSSES = (Outcome.LEFT_COVERAGE, Outcome.LINK_LOST, Outcome.FAILED)


@dataclass(frozen=True)
class Call:
    """What a strategy asks of the vehicles that it recruits."""

    server_round: int
    deadline_s: float
    model_bits: float
    keeps_partial_work: bool
    full_steps: int | None = None  # for vehicles whose beacons do not say


@dataclass
class Recruiter:
    scheduler: Scheduler = field(default_factory=Random)
    margin: float = 0.1
    least_steps: int = 1
    predict_sojourn_s: Callable[[Floats, Floats, Cells], Floats] = kinematic_sojourn_s
    turns: Counter[int] = field(default_factory=Counter)

    def with_spares(self, needed: int, dispatcher: Dispatcher) -> int:
        """How many to have at work for `needed` to deliver, at the loss rate seen so far."""
        lost = sum(dispatcher.outcomes[outcome] for outcome in _LOSSES)
        if not (self.scheduler.over_selects and lost):
            return needed
        loss_rate = lost / (lost + dispatcher.outcomes[Outcome.DELIVERED] + PRIOR_DELIVERIES)
        return round(needed / (1 - min(loss_rate, MOST_LOSS_TO_COVER)))

    def choose(
        self, dispatcher: Dispatcher, call: Call, places: int, barred: Collection[int] = ()
    ) -> list[Attempt]:
        """Plan turns for up to `places` free vehicles. Nothing counts until `enlist`."""
        if places <= 0:
            return []
        fleet, unsettled = dispatcher.fleet, dispatcher.unsettled
        taken = np.array([*barred, *(attempt.vehicle for attempt in unsettled)], np.uint64)
        vehicles = fleet.statuses()
        if len(taken):
            vehicles = vehicles.take(~np.isin(vehicles.node_id, taken))
        if not len(vehicles):
            return []
        if call.full_steps:
            unknown = vehicles.full_steps == UNLIMITED_STEPS
            full_steps = np.where(unknown, call.full_steps, vehicles.full_steps)
            vehicles = replace(vehicles, full_steps=full_steps)
        nodes = vehicles.node_id.tolist()
        offer = Offer(
            server_round=call.server_round,
            now_s=fleet.now(),
            deadline_s=call.deadline_s,
            places=places,
            vehicles=vehicles,
            sojourn_s=self.predict_sojourn_s(
                vehicles.position_m, vehicles.velocity_mps, fleet.cells
            ),
            turns=np.array([self.turns.get(node, 0) for node in nodes]),
            cell=fleet.cells.distances_m(vehicles.position_m).argmin(axis=1),
            in_flight=[attempt.choice for attempt in dispatcher.flying.values()],
            model_bits=call.model_bits,
            band_hz=fleet.band_hz,
            overhead_s=fleet.overhead_s,
            keeps_partial_work=call.keeps_partial_work,
            least_steps=self.least_steps,
            margin=self.margin,
        )
        attempts = []
        for choice in self.scheduler.schedule(offer):
            if call.keeps_partial_work and not fleet.virtual:
                train_s = float(offer.window_s()[choice.row] - offer.transfer_s[choice.row])
                choice = replace(choice, assignment=replace(choice.assignment, train_s=train_s))
            attempts.append(
                Attempt(
                    round=call.server_round,
                    vehicle=nodes[choice.row],
                    start_s=offer.now_s,
                    choice=choice,
                    predicted_sojourn_s=float(offer.sojourn_s[choice.row]),
                    examples=int(vehicles.examples[choice.row]),
                    steps=choice.assignment.steps,
                )
            )
        return attempts

    def enlist(self, dispatcher: Dispatcher, attempt: Attempt) -> None:
        self.turns[attempt.vehicle] += 1
        dispatcher.enlist(attempt)
