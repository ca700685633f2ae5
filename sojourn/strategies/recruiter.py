"""MR-VFL's steps 1 to 4: read the beacons, predict sojourns, and let the scheduler choose."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from sojourn.fleet import UNLIMITED_STEPS, Beacons, Fleet, Outcome, VehicleStatus
from sojourn.radio.cells import Ints
from sojourn.scheduler import Offer, Random, Scheduler
from sojourn.scheduler.offer import Experience
from sojourn.scheduler.prediction import Kinematic, Predictor
from sojourn.scheduler.tracks import Tracks
from sojourn.strategies.dispatcher import Attempt, Dispatcher, Record

MOST_LOSS_TO_COVER = 0.5
PRIOR_DELIVERIES = 20  # so that one early loss does not double the cohort
NO_RECORD = Record()
_LOSSES = (Outcome.LEFT_COVERAGE, Outcome.LINK_LOST, Outcome.FAILED)


@dataclass(frozen=True)
class Call:
    """What a strategy asks of the vehicles that it recruits."""

    server_round: int
    start_s: float
    deadline_s: float
    model_bits: float
    keeps_partial_work: bool
    full_steps: int | None = None  # for vehicles whose beacons do not say


@dataclass
class Recruiter:
    SAVED = ("scheduler", "predictor", "tracks")

    scheduler: Scheduler = field(default_factory=Random)
    predictor: Predictor = field(default_factory=Kinematic)
    margin: float = 0.1
    least_steps: int = 1
    tracks: Tracks = field(default_factory=Tracks)

    def listen_to(self, fleet: Fleet) -> None:
        def hear(beacons: Beacons) -> None:
            self.tracks.hear(beacons)
            self.predictor.learn(self.tracks, cells)

        cells = fleet.cells
        fleet.listen(hear)

    def with_spares(self, needed: int, dispatcher: Dispatcher) -> int:
        """How many to have at work for `needed` to deliver."""
        if (factor := self.scheduler.over_selection) is None:
            lost = sum(dispatcher.outcomes[outcome] for outcome in _LOSSES)
            loss_rate = lost / (lost + dispatcher.outcomes[Outcome.DELIVERED] + PRIOR_DELIVERIES)
            factor = 1 / (1 - min(loss_rate, MOST_LOSS_TO_COVER))
        return round(needed * factor)

    def choose(
        self, dispatcher: Dispatcher, call: Call, places: int, barred: Collection[int] = ()
    ) -> list[Attempt]:
        """Plan turns for up to `places` free vehicles. Nothing counts until they are enlisted."""
        if places <= 0:
            return []
        everyone = dispatcher.fleet.statuses()
        taken = np.array([*barred, *(a.vehicle for a in dispatcher.unsettled)], np.uint64)
        if not (free := ~np.isin(everyone.node_id, taken)).any():
            return []
        offer = self._offer(dispatcher, call, places, everyone, np.flatnonzero(free))
        attempts = []
        for choice in offer.fill(self.scheduler.schedule(offer)):
            if call.keeps_partial_work and not dispatcher.fleet.virtual:
                train_s = float((offer.window_s() - offer.transfer_s)[choice.row])
                choice = replace(choice, assignment=replace(choice.assignment, train_s=train_s))
            attempts.append(
                Attempt(
                    round=call.server_round,
                    vehicle=int(offer.vehicles.node_id[choice.row]),
                    start_s=offer.now_s,
                    choice=choice,
                    predicted_sojourn_s=float(offer.sojourn_s[choice.row]),
                    examples=int(offer.vehicles.examples[choice.row]),
                    steps=choice.assignment.steps,
                )
            )
        return attempts

    def _offer(
        self, dispatcher: Dispatcher, call: Call, places: int, everyone: VehicleStatus, free: Ints
    ) -> Offer:
        fleet, vehicles, records = dispatcher.fleet, everyone.take(free), dispatcher.records
        if call.full_steps:
            unknown = vehicles.full_steps == UNLIMITED_STEPS
            full_steps = np.where(unknown, call.full_steps, vehicles.full_steps)
            vehicles = replace(vehicles, full_steps=full_steps)
        sojourn_s = typical_s = np.full(len(free), np.inf)
        if fleet.cells.radius_m < np.inf:
            beacons = Beacons(
                fleet.now(), everyone.node_id, everyone.position_m, everyone.velocity_mps
            )
            moments = self.tracks.moments(beacons).take(free)
            sojourn_s, typical_s = self.predictor.predict(moments, fleet.cells)
        known = (records.get(node, NO_RECORD) for node in vehicles.node_id.tolist())
        past = np.fromiter(itertools.chain.from_iterable(known), float).reshape(len(free), -1).T
        turns, deliveries, last_round = past[:3].astype(np.int64)
        alive = (a.steps for a in dispatcher.enlisted if a.outcome in (None, Outcome.DELIVERED))
        return Offer(
            server_round=call.server_round,
            now_s=fleet.now(),
            deadline_s=call.deadline_s,
            places=places,
            vehicles=vehicles,
            sojourn_s=sojourn_s,
            typical_sojourn_s=typical_s,
            past=Experience(turns, deliveries, last_round, past[3]),
            cell=fleet.cells.distances_m(vehicles.position_m).argmin(axis=1),
            in_flight=[attempt.choice for attempt in dispatcher.flying.values()],
            model_bits=call.model_bits,
            band_hz=fleet.band_hz,
            overhead_s=fleet.overhead_s,
            keeps_partial_work=call.keeps_partial_work,
            least_steps=self.least_steps,
            margin=self.margin,
            elapsed_s=fleet.now() - call.start_s,
            round_steps=float(sum(alive)),
            mean_turns=dispatcher.turns / max(fleet.size, 1),
            arrivals_per_s=self.tracks.arrivals_per_s,
        )
