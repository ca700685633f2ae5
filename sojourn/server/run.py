"""The round loop, on whichever Grid does the real work."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from sojourn import settings
from sojourn.client.workload import Workload, forget_workload, workload_of
from sojourn.config import Config
from sojourn.errors import RunFailedError
from sojourn.fleet import Outcome
from sojourn.server import assembly
from sojourn.server.folder import RunFolder, check_free
from sojourn.server.summary import STOP_REASONS, Summary
from sojourn.simulation import MobileGrid
from sojourn.simulation.hosted import HostedOwners
from sojourn.tasks.evaluation import evaluate
from sojourn.tasks.examples import Data, as_examples
from sojourn.tasks.state import load_arrays, to_arrays

OnRound = Callable[[Mapping[str, Any]], None]


class Run:
    """Making one checks every setting and loads the task, before anything is started."""

    def __init__(self, config: Config) -> None:
        self._began_s = time.perf_counter()
        check_free(config.out)
        self._strategy = assembly.build_strategy(config)
        forget_workload()  # its files may have changed since an earlier run in this process
        self.workload: Workload = workload_of(settings.dump(config))
        self.config = self.workload.config
        self._arrays = to_arrays(self.workload.model)
        self._scores: dict[str, float] | None = None  # of the current arrays, once tested
        self._rounds = self._scheduled = 0
        self._last_failure = ""

    def execute(self, workers: Grid, on_round: OnRound | None = None) -> Summary:
        owners = HostedOwners(workers, self.workload)
        with MobileGrid(workers, self.config, owners=owners) as grid:
            self._strategy.bind(grid)
            folder, stop_reason = RunFolder(self.config), "error"
            try:
                stop_reason = self._loop(grid, folder, on_round)
            except KeyboardInterrupt:
                stop_reason = "interrupted"
                raise
            finally:
                summary = self._summary(grid, folder, stop_reason)
                folder.finish(self._arrays, summary.to_json())
                forget_workload()
        if not summary.delivered:
            raise RunFailedError(f"No update was delivered. {self._diagnosis(summary)}")
        return summary

    def _loop(self, grid: MobileGrid, folder: RunFolder, on_round: OnRound | None) -> str:
        config, strategy, dispatcher = self.config, self._strategy, self._strategy.dispatcher
        for number in range(1, config.rounds + 1):
            arrays, _ = strategy.train_round(number, self._arrays, ConfigRecord(), grid)
            if arrays is not None:
                self._arrays, self._scores = arrays, None
            stop_reason = grid.ended or ("completed" if number == config.rounds else None)
            if stop_reason:
                strategy.finish()

            self._rounds = number
            self._scheduled += len(dispatcher.enlisted)
            for attempt in dispatcher.finished:
                if attempt.outcome is Outcome.FAILED:
                    self._last_failure = f"vehicle {attempt.vehicle}: {attempt.reason}"
            due = stop_reason or (config.evaluate_every and number % config.evaluate_every == 0)
            row = {
                **(self._test() if due else {}),
                "round": number,
                "virtual_s": grid.now(),
                "wall_s": time.perf_counter() - self._began_s,
                "scheduled": len(dispatcher.enlisted),
                "delivered": sum(a.outcome is Outcome.DELIVERED for a in dispatcher.finished),
            }
            folder.add_attempts(dispatcher.finished)
            folder.add_round(row)
            if on_round:
                on_round(row)
            if stop_reason:
                return stop_reason
        raise AssertionError("the last round always gives a reason to stop")

    def _test(self) -> dict[str, float]:
        if self._scores is None:
            self._scores = self._evaluate(self.workload.task.test)
        return self._scores

    def _evaluate(self, data: Data) -> dict[str, float]:
        workload = self.workload
        load_arrays(workload.model, self._arrays)
        return evaluate(workload.task, workload.model, as_examples(data), workload.device)

    def _summary(self, grid: MobileGrid, folder: RunFolder, stop_reason: str) -> Summary:
        outcomes, scores = +self._strategy.dispatcher.outcomes, self._scores or {}
        return Summary(
            folder=folder.path,
            rounds=self._rounds,
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            virtual_s=grid.now(),
            wall_s=time.perf_counter() - self._began_s,
            scheduled=self._scheduled,
            delivered=outcomes[Outcome.DELIVERED],
            outcomes={str(outcome): count for outcome, count in outcomes.most_common()},
            epsilon=None,
            stop_reason=stop_reason,
        )

    def _diagnosis(self, summary: Summary) -> str:
        if self._last_failure:
            cause = f"The last failure was {self._last_failure}"
        elif summary.scheduled:
            cause = f"All were lost: {self._strategy.dispatcher.tally()}"
        elif summary.stop_reason != "completed":
            cause = f"Nobody was scheduled before {STOP_REASONS[summary.stop_reason]}"
        else:
            cause = (
                "No vehicle could do its steps before it left or the round closed. "
                "Try a longer round.deadline, a wider roadside.radius-m or a smaller model"
            )
        return f"{cause}. See {summary.folder}"
