"""A run on a simulated road, whose vehicles' work is done by the nodes of any Grid."""

import contextlib
import shlex

import numpy as np
from flwr.serverapp import Grid

from sojourn.client.supervised import Supervised
from sojourn.client.workload import Workload
from sojourn.config import Config
from sojourn.config.recipes import RADIO_TASK
from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.privacy.keys import Roster
from sojourn.report.records import COLLECTED_MAP
from sojourn.rounds.dispatch import log
from sojourn.server.factory import LONGEST_S
from sojourn.server.run import OnRound, Run
from sojourn.server.summary import Summary
from sojourn.simulation.backends.builtin import BuiltInBackend, Enrolment
from sojourn.simulation.drives import Past, follow
from sojourn.simulation.grid import MobileGrid
from sojourn.simulation.traffic import sources
from sojourn.simulation.traffic.programs import SumoLostError
from sojourn.storage.state import State

BEST_SNR = 1e9  # 90 dB, more than any vehicle has beside a unit


def load_workload(
    config: Config, noised_counts: Floats | None = None, past: Past | None = None
) -> Workload:
    if config.task.name != RADIO_TASK:
        return Supervised(config, noised_counts, past or Past(config))
    from sojourn.client.radio import RadioUnits
    from sojourn.simulation.radio_scenario import load_scenario

    return RadioUnits(config, load_scenario(config))


class SimulatedRun(Run):
    IS_SIMULATED = True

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

    def _load_workload(self, config: Config, noised_counts: Floats | None) -> Workload:
        self._past = Past(config)
        return load_workload(config, noised_counts, self._past)

    def _traffic_digest(self) -> str:
        return sources.digest(self.config)

    def _enrol(self) -> tuple[Config, Roster | None]:
        self._enrolment = Enrolment(self.workload)
        return self.workload.fleet_config, self._enrolment.roster

    def _open(self, workers: Grid, stack: contextlib.ExitStack) -> MobileGrid:
        self._backend = BuiltInBackend(workers, self.workload, self._enrolment)
        stack.callback(self._past.close)
        traffic = self._past.rest
        grid = stack.enter_context(
            MobileGrid(workers, self._world, min_vehicles=0, backend=self._backend, traffic=traffic)
        )
        if self.workload.collection:
            grid.show_road(follow(self.config.seed, grid.beacon_s, self._backend.collect))
        if not self._resumes:
            self._check_that_an_update_fits(grid)
        return grid

    def _check_that_an_update_fits(self, grid: MobileGrid) -> None:
        """Raise if no vehicle could deliver in time, even alone and right beside a unit."""
        workload, hardware, rule = self.workload, grid.hardware, self._rule
        steps = workload.full_steps
        if rule.keeps_partial_work:
            steps = np.minimum(steps, self.config.scheduler.least_steps)
        train_s = steps * workload.step_cost * hardware.sample_s
        model_bytes = self._arrays.count_bytes()
        best_bps = hardware.bandwidth_hz * hardware.modem.bits_per_hz(np.array(BEST_SNR))
        upload_s = 8 * model_bytes * rule.upload_factor / best_bps
        quickest = np.argmin(needed_s := 2 * grid.overhead_s + train_s + upload_s)
        limit_s = (
            self._deadline_s if self.config.round.deadline else max(self._deadline_s, LONGEST_S)
        )
        if needed_s[quickest] > limit_s:
            raise InputError(
                f"No vehicle could finish an update within the deadline of {limit_s:g} s. The "
                f"quickest needs {needed_s[quickest]:.3g} s: {train_s[quickest]:.3g} s to train, "
                f"and {upload_s[quickest]:.3g} s to upload {model_bytes / 1e6:.3g} MB. "
                "Try a longer round.deadline, a smaller model or radio.preset=cellular."
            )

    def _finish(self, stop_reason: str) -> Summary:
        if collection := self.workload.collection:
            self._folder.write_json(COLLECTED_MAP, collection.on_map())
            if collection.repeats and not self.workload.has_secret_noise:
                log.warning(
                    "%d collected records were left out, since a vehicle held them already.",
                    collection.repeats,
                )
        return super()._finish(stop_reason)

    def state_dict(self) -> State:
        return super().state_dict() | {"backend": self._backend.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._backend.load_state_dict(state["backend"])
