"""Compares schedulers on identical traffic."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sojourn.client.supervised import Supervised
from sojourn.config import Config, settings
from sojourn.errors import RunFailedError
from sojourn.lab.dry_run import DryRun, RoundRecord, TaskCost
from sojourn.lab.worlds import slowed
from sojourn.protocol.fleet import Beacons
from sojourn.scheduler import Offer, Plan, Scheduler
from sojourn.scheduler.factory import build_scheduler, is_service
from sojourn.scheduler.objective import jain_index, round_worth
from sojourn.scheduler.offer import ask, over_selection_of
from sojourn.scheduler.policies.clairvoyant import shortest_round_s
from sojourn.scheduler.prediction.predictor import Tracks
from sojourn.scheduler.prediction.wdr import LearnedPredictor
from sojourn.server.factory import with_deadline
from sojourn.simulation.drives import Past

CLAIRVOYANT = "clairvoyant"
YARDSTICKS = ("planner", CLAIRVOYANT)
SHIFTS = (0.2, 0.3, 0.5)
STRESSES = ("mobility", "connectivity", "resources")

Figures = dict[str, float]


@dataclass
class _Timed:
    scheduler: Scheduler
    seconds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.over_selection = over_selection_of(self.scheduler)

    def schedule(self, offer: Offer) -> Plan:
        began_s = time.perf_counter()
        plan = ask(self.scheduler, offer)
        self.seconds.append(time.perf_counter() - began_s)
        return plan


def measure(config: Config, cost: TaskCost, scheduler: Scheduler) -> Figures:
    timed = _Timed(scheduler)
    run = DryRun(config, cost, timed)
    figures = summarise(list(run.rounds()), config.fleet.size)
    figures["decision_ms"] = 1000 * float(np.mean(timed.seconds))
    predictor = run.strategy.selector.predictor
    if isinstance(predictor, LearnedPredictor) and predictor.samples:
        figures["mape"] = predictor.learned_error / predictor.samples
        figures["kinematic_mape"] = predictor.kinematic_error / predictor.samples
        figures["overestimated"] = predictor.overestimates / predictor.samples
    return figures


def summarise(rounds: Sequence[RoundRecord], vehicles: int) -> Figures:
    delivered = [vehicle for record in rounds for vehicle in record.delivered]
    if not delivered:
        raise RunFailedError("No round delivered anything before the traffic ended.")
    seconds, steps, effective, wasted_j = (
        np.array([getattr(record, name) for record in rounds], float)
        for name in ("round_s", "useful_steps", "effective_steps", "wasted_j")
    )
    return {
        "round_s": seconds.mean(),
        "delivery": len(delivered) / sum(record.scheduled for record in rounds),
        "useful_steps": steps.mean(),
        "wasted_j": wasted_j.mean(),
        "jain": jain_index(np.bincount(delivered, minlength=vehicles)),
        "reward": float(round_worth(effective, seconds).mean()),
    }


def clairvoyant(config: Config, cost: TaskCost) -> Figures:
    """Return the shortest time in which greedy's rounds could have delivered as much."""
    greedy = build_scheduler(settings.load(config, {"scheduler.name": "greedy"}))
    run, tracks = DryRun(config, cost, greedy), Tracks()
    visits: dict[int, list[float]] = {}  # its node, when it was first heard, and when last

    def hear(beacons: Beacons) -> None:
        tracks.hear(beacons)
        for visit, node in zip(tracks.visit.tolist(), beacons.node_id.tolist(), strict=True):
            visits.setdefault(visit, [node, beacons.time_s, 0])[2] = beacons.time_s

    run.grid.listen(hear)
    step_s = cost.step_samples * run.grid.hardware.sample_s
    rounds = [record for record in run.rounds() if record.delivered]
    node, first_s, last_s = np.array(list(visits.values())).T
    last_s = np.where(last_s == tracks.now_s, np.inf, last_s + run.grid.beacon_s)
    seconds = []
    for record in rounds:
        near = (last_s > record.start_s) & (first_s < record.start_s + record.round_s)
        ready_s = np.maximum(first_s[near] - record.start_s, 0) + 2 * config.radio.overhead_s
        rows = node[near].astype(int)
        able = ready_s, last_s[near] - record.start_s, step_s[rows], cost.full_steps[rows]
        seconds.append(shortest_round_s(*able, len(record.delivered), record.useful_steps))
    steps = np.mean([record.useful_steps for record in rounds])
    return {"round_s": float(np.nanmean(seconds)), "useful_steps": float(steps)}


def worlds(config: Config, seeds: int) -> Iterator[tuple[Config, TaskCost]]:
    for seed in range(config.seed, config.seed + seeds):
        seeded = settings.load(config, {"seed": seed})
        workload = Supervised(seeded, history=Past(seeded))
        yield with_deadline(workload.config, workload), TaskCost.of(workload)


def compare(
    cases: Sequence[tuple[Config, TaskCost]], names: Sequence[str]
) -> Iterator[tuple[str, list[Figures]]]:
    """Yield each scheduler's name with its figures for each case."""
    for name in names:  # so that a wrong name does not show only after the others have run
        if name != CLAIRVOYANT and not is_service(name):
            build_scheduler(settings.load(cases[0][0], {"scheduler.name": name}))
    for name in names:
        if name == CLAIRVOYANT:
            yield name, [clairvoyant(*case) for case in cases]
            continue
        chosen = [(settings.load(c, {"scheduler.name": name}), cost) for c, cost in cases]
        yield name, [measure(c, cost, build_scheduler(c)) for c, cost in chosen]


def mean_of(runs: list[Figures]) -> Figures:
    return {name: float(np.mean([run[name] for run in runs if name in run])) for name in runs[0]}


def adaptability(
    cases: Sequence[tuple[Config, TaskCost]], name: str, calm: Figures
) -> Iterator[tuple[str, list[float]]]:
    """Yield, for each stress and shift, the useful steps a second as a share of `calm`'s."""
    for stress in STRESSES:
        kept = []
        for shift in SHIFTS:
            ((_, runs),) = compare(
                [(stressed(c, stress, shift), cost) for c, cost in cases], [name]
            )
            kept.append(_steps_per_s(mean_of(runs)) / _steps_per_s(calm))
        yield stress, kept


def _steps_per_s(figures: Figures) -> float:
    return figures["useful_steps"] / figures["round_s"]


def stressed(config: Config, stress: str, shift: float) -> Config:
    """Apply one of the paper's stresses: faster traffic, a narrower band, or slower computers."""
    changes: dict[str, Mapping[str, Any]] = {
        "mobility": {"traffic.tempo": config.traffic.tempo * (1 + shift)},
        "connectivity": {
            "radio.bandwidth-mhz": config.radio.bandwidth_mhz * (1 - shift),
            "radio.packet-loss": 1 - (1 - config.radio.packet_loss) * (1 - shift),
        },
        "resources": slowed(config, 1 / (1 - shift)),
    }
    return settings.load(config, changes[stress])
