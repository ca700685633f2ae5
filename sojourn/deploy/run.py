"""A run on real nodes. Their ledgers are their own, so resuming refunds nothing."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from flwr.serverapp import Grid

from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload
from sojourn.config import Config, settings
from sojourn.deploy.beacons import BEACON_S
from sojourn.deploy.live_fleet import LiveFleet, Members
from sojourn.deploy.terms import check_no_plugins
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats, Ints
from sojourn.privacy.keys import Roster
from sojourn.protocol.fleet import UNLIMITED_STEPS, Outcome
from sojourn.rounds.round import RoundStrategy
from sojourn.server.factory import LONGEST_S
from sojourn.server.folder import ALIVE
from sojourn.server.run import OnRound, Run
from sojourn.server.summary import Summary
from sojourn.simulation.drives import Past
from sojourn.storage.state import State

MESSAGE_SLACK_S = 15.0  # past the deadline, after which a node that never answered is free again


def run_deployed(config: Config, grid: Grid, registry_url: str, on_round: OnRound) -> Summary:
    check_no_plugins(config)
    if not config.out:
        raise InputError("A run on real nodes needs a folder that is kept: set out=/results/NAME.")
    with FileLock(Path(config.out).parent / ALIVE):
        if finished := Summary.of_finished(Path(config.out)):
            return finished
        members = Members(
            grid, registry_url, (config.round.deadline or LONGEST_S) + MESSAGE_SLACK_S
        )
        every_round = settings.load(config, {"checkpoint-every-s": 0})
        return DeployedRun(every_round, members).execute(grid, on_round)


class DeployedRun(Run):
    IS_SIMULATED = False
    WEIGHT_HEADROOM = 10

    _fleet: LiveFleet

    def __init__(self, config: Config, members: Members) -> None:
        self._members = members
        super().__init__(config, resume=True)

    def _load_workload(self, config: Config, noised_counts: Floats | None) -> Workload:
        with contextlib.closing(Past(config)) as past:
            return Supervised(config, history=past)

    def _enrol(self) -> tuple[Config, Roster | None]:
        config, roster = self.config, Roster.from_json(self._members.overview.roster)
        size = max(len(self._members.vehicles()), config.round.vehicles)
        # Real traffic is not simulated, and a real round always has a deadline.
        self._roster, real = self._members.overview.roster, {"traffic.source": settings.AUTO}
        world = settings.load(config, real | {"fleet.size": size})
        return world, roster if config.secure_aggregation.enabled else None

    def _open(self, workers: Grid, stack: contextlib.ExitStack) -> LiveFleet:
        return LiveFleet(self._members, self._world)

    def _round(self) -> tuple[dict[str, Any], str | None]:
        """Wait until enough vehicles are there to open a batch, since budgets are for life."""
        masks, rule = self.config.secure_aggregation, self._rule
        if masks.enabled:
            rule.min_cohort = max(rule.min_cohort, Roster.from_json(self._roster).min_cohort)
        while True:
            able = np.count_nonzero(self._fleet.statuses().steps_left) + len(
                rule.dispatcher.unsettled
            )
            if self._members.overview.roster != self._roster:
                raise RunFailedError(
                    "The roster has changed, so the run starts again from its checkpoint."
                )
            if able >= rule.min_cohort or self._is_spent():
                return super()._round()
            self._fleet.sleep(BEACON_S)

    @property
    def _saved_strategy(self) -> RoundStrategy:
        """The masks are not saved, since a round that was cut short starts afresh."""
        return self._rule

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        dispatcher = self._rule.dispatcher
        dispatcher.cancel()
        dispatcher.release(list(dispatcher.held), Outcome.BELOW_COHORT)

    def _steps_left(self) -> Ints:
        """Count the vehicles that have yet to join as having any number of steps left."""
        awaited = max(0, self._rule.min_cohort - self._fleet.size)
        return np.append(self._fleet.steps_left(), np.full(awaited, UNLIMITED_STEPS))

    def _epsilon(self) -> float | None:
        self._fleet.sleep(2 * BEACON_S)  # for what the last round cost
        return max((spent for _, spent in self._fleet.budgets.values()), default=None)
