"""The round loop on a simulated road, whose vehicles are hosted on whichever Grid is given."""

import contextlib
import shlex

from flwr.serverapp import Grid

from sojourn.config import Config
from sojourn.privacy.keys import Roster
from sojourn.radio.cells import Ints
from sojourn.server.run import OnRound, Run
from sojourn.server.summary import Summary
from sojourn.simulation import MobileGrid
from sojourn.simulation.enrolment import Enrolment
from sojourn.simulation.hosted import HostedOwners
from sojourn.simulation.traffic.programs import SumoLostError


class SimulatedRun(Run):
    SAVED = (*Run.PROGRESS, "_enrolment", "_owners", "_grid", "_strategy", "_journal", "_folder")
    IS_SIMULATED = True

    _grid: MobileGrid

    def execute(self, workers: Grid, on_round: OnRound | None = None) -> Summary:
        try:
            return super().execute(workers, on_round)
        except SumoLostError as error:
            if not hasattr(self, "_folder"):  # the run had not begun
                raise
            raise SumoLostError(
                f"{error} What was saved is intact. "
                f"Go on with: sojourn run --resume --out {shlex.quote(str(self._folder.path))}"
            ) from None

    def _enrol(self) -> tuple[Config, Roster | None]:
        self._enrolment = Enrolment(self.workload)
        return self.workload.fleet_config, self._enrolment.roster

    def _open(self, workers: Grid, stack: contextlib.ExitStack) -> MobileGrid:
        self._owners = HostedOwners(workers, self.workload, self._enrolment)
        return stack.enter_context(
            MobileGrid(workers, self._world, min_vehicles=0, owners=self._owners)
        )

    def _catch_up(self) -> None:
        self._grid.catch_up()

    def _steps_left(self) -> Ints:
        return self._owners.steps_left

    def _epsilon(self) -> float | None:
        return self._budget.epsilon_after(self._private_steps()) if self._budget else None
