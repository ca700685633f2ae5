"""Client selection: read the beacons, predict sojourns, and let the scheduler choose.

These are steps 1 to 4 of MR-VFL's round.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from sojourn.numerics import Ints
from sojourn.protocol.fleet import UNLIMITED_STEPS, Beacons, Fleet, VehicleStatus
from sojourn.rounds.dispatch import Attempt, History
from sojourn.scheduler import Choice, Offer, Random, Scheduler
from sojourn.scheduler.offer import Experience, ask, over_selection_of
from sojourn.scheduler.prediction.predictor import Kinematic, Predictor, Tracks
from sojourn.storage.state import State, restore, state_of

MAX_LOSS_TO_COVER = 0.5
NO_HISTORY = History()


@dataclass(frozen=True)
class Growth:
    """A cohort that starts at `first` vehicles and grows to `most` (MR-VFL, Eq. 31)."""

    first: int
    most: int
    rounds: int
    shape: Literal["sigmoid", "linear", "constant"] = "sigmoid"
    slope: float | None = None  # κ1
    midpoint: float | None = None  # κ2

    def __call__(self, server_round: int) -> int:
        share = 1.0
        if self.shape == "linear" and self.rounds > 1:
            share = min(1.0, (server_round - 1) / (self.rounds - 1))
        elif self.shape == "sigmoid":
            slope = 10 / self.rounds if self.slope is None else self.slope
            midpoint = self.rounds / 3 if self.midpoint is None else self.midpoint
            share = (1 + math.tanh(slope * (server_round - midpoint) / 2)) / 2
        return round(self.first + (self.most - self.first) * share)


@dataclass(frozen=True)
class Request:
    """What a round needs, and all that the selector is told about the run."""

    server_round: int
    slots: int
    barred: Collection[int]
    start_s: float  # of the round
    deadline_s: float
    model_bits: float
    keeps_partial_work: bool
    full_steps: int | None  # for vehicles whose beacons do not say
    in_flight: Sequence[Choice]
    round_steps: float  # assigned in this round, and not known to be lost
    histories: Mapping[int, History]
    dispatched: int  # in the whole run


@dataclass
class ClientSelector:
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

    def with_spares(self, needed: int, loss_rate: float) -> int:
        """Return how many vehicles to have at work, so that `needed` of them deliver."""
        if (factor := over_selection_of(self.scheduler)) is None:
            factor = 1 / (1 - min(loss_rate, MAX_LOSS_TO_COVER))
        return round(needed * factor)

    def select(self, fleet: Fleet, request: Request) -> list[Attempt]:
        """Plan the attempts of up to `request.slots` free vehicles."""
        if request.slots <= 0:
            return []
        everyone = fleet.statuses()
        if not (free := ~np.isin(everyone.node_id, np.array([*request.barred], np.uint64))).any():
            return []
        offer = self._offer(fleet, request, everyone, np.flatnonzero(free))
        vehicles, attempts = offer.vehicles, []
        for choice in offer.fill(ask(self.scheduler, offer)):
            row = choice.row
            if request.keeps_partial_work and not fleet.virtual:
                train_s = float((offer.window_s() - offer.transfer_s)[row])
                choice = replace(choice, assignment=replace(choice.assignment, train_s=train_s))
            attempts.append(
                Attempt(
                    round=request.server_round,
                    vehicle=int(vehicles.node_id[row]),
                    start_s=offer.now_s,
                    choice=choice,
                    position_m=tuple(vehicles.position_m[row].tolist()),
                    speed_mps=math.hypot(*vehicles.velocity_mps[row]),
                    predicted_sojourn_s=float(offer.sojourn_s[row]),
                    examples=int(vehicles.examples[row]),
                    steps=choice.assignment.steps,
                )
            )
        return attempts

    def _offer(self, fleet: Fleet, request: Request, everyone: VehicleStatus, free: Ints) -> Offer:
        vehicles = everyone.take(free)
        if request.full_steps:
            unknown = vehicles.full_steps == UNLIMITED_STEPS
            full_steps = np.where(unknown, request.full_steps, vehicles.full_steps)
            vehicles = replace(vehicles, full_steps=full_steps)
        sojourn_s = typical_s = np.full(len(free), np.inf)
        if fleet.cells.radius_m < np.inf:
            beacons = Beacons(
                fleet.now(), everyone.node_id, everyone.position_m, everyone.velocity_mps
            )
            moments = self.tracks.moments(beacons).take(free)
            sojourn_s, typical_s = self.predictor.predict(moments, fleet.cells)
        known = (request.histories.get(node, NO_HISTORY) for node in vehicles.node_id.tolist())
        past = np.fromiter(itertools.chain.from_iterable(known), float).reshape(len(free), -1).T
        attempts, deliveries, last_round = past[:3].astype(np.int64)
        return Offer(
            server_round=request.server_round,
            now_s=fleet.now(),
            deadline_s=request.deadline_s,
            slots=request.slots,
            vehicles=vehicles,
            sojourn_s=sojourn_s,
            typical_sojourn_s=typical_s,
            past=Experience(attempts, deliveries, last_round, past[3]),
            cell=fleet.cells.distances_m(vehicles.position_m).argmin(axis=1),
            in_flight=request.in_flight,
            model_bits=request.model_bits,
            band_hz=fleet.band_hz,
            overhead_s=fleet.overhead_s,
            keeps_partial_work=request.keeps_partial_work,
            least_steps=self.least_steps,
            margin=self.margin,
            elapsed_s=fleet.now() - request.start_s,
            round_steps=request.round_steps,
            mean_attempts=request.dispatched / max(fleet.size, 1),
            arrivals_per_s=self.tracks.arrivals_per_s,
            measure=lambda: fleet.uplinks(vehicles),
            modem=fleet.modem,
        ).on_present_links()

    def state_dict(self) -> State:
        return {
            "scheduler": state_of(self.scheduler),
            "predictor": state_of(self.predictor),
            "tracks": self.tracks.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        restore(self.scheduler, state["scheduler"])
        restore(self.predictor, state["predictor"])
        self.tracks.load_state_dict(state["tracks"])
