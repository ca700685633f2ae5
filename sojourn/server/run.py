"""The round loop, on whichever Grid does the real work."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from sojourn.client.workload import forget_workload, load_workload
from sojourn.config import Config
from sojourn.errors import InputError, RunFailedError
from sojourn.fleet import Outcome
from sojourn.server import assembly
from sojourn.server.folder import RunFolder, check_free
from sojourn.server.summary import STOP_REASONS, Summary
from sojourn.simulation import MobileGrid
from sojourn.simulation.enrolment import Enrolment
from sojourn.simulation.hosted import HostedOwners
from sojourn.strategies import EarlyStopping
from sojourn.strategies.dispatcher import log
from sojourn.tasks.examples import Examples
from sojourn.tasks.state import load_arrays, to_arrays

TIMEOUT_S = 3600.0  # for an asynchronous buffer to fill

OnRound = Callable[[Mapping[str, Any]], None]


class Run:
    """Making one checks every setting and loads the task, before anything is started."""

    def __init__(self, config: Config) -> None:
        self._began_s = time.perf_counter()
        check_free(config.out)
        self.workload = load_workload(config)
        config = self.config = self.workload.config
        self._enrolment, self._inner = Enrolment(self.workload), assembly.build_strategy(config)
        self._strategy = assembly.protect(self._inner, self.workload, self._enrolment.roster)
        self._budget = self.workload.budget  # calibrated before any worker is forked
        for replaced, count in Counter(self.workload.converted).items():
            log.warning("For DP-SGD, replaced the model's %s (%d layers).", replaced, count)
        stopping, self._early_stopping = config.early_stopping, None
        if stopping.patience:
            if self.workload.task.validation is None:
                raise InputError(
                    "early-stopping.patience needs validation data; this task has none."
                )
            self._early_stopping = EarlyStopping(stopping.patience, stopping.min_improvement)
        self._arrays = to_arrays(self.workload.model)
        self._scores: dict[str, float] | None = None  # of the current arrays, once tested
        self._rounds = self._scheduled = 0
        self._last_failure = ""

    def execute(self, workers: Grid, on_round: OnRound | None = None) -> Summary:
        owners = self._owners = HostedOwners(workers, self.workload, self._enrolment)
        with MobileGrid(workers, self.config, min_vehicles=0, owners=owners) as grid:
            self._strategy.bind(grid, max(TIMEOUT_S, assembly.deadline_s(self.config)))
            folder, stop_reason = RunFolder(self.config, self.workload.task.metrics), "error"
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
            if not stop_reason and arrays is not None and self._has_converged():
                stop_reason = "early-stopping"
            if not stop_reason and self._is_spent():
                stop_reason = "privacy-budget"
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

    def _is_spent(self) -> bool:
        """Whether too few vehicles have steps left to make a round."""
        if not self._budget or self._strategy.dispatcher.unsettled:
            return False
        needed = self._owners.full_steps
        if self._inner.keeps_partial_work:
            needed = needed.clip(max=self.config.scheduler.least_steps)
        return int((self._owners.steps_left >= needed).sum()) < self._inner.least_cohort

    def _epsilon(self) -> float | None:
        """The largest over the vehicles."""
        if (budget := self._budget) is None:
            return None
        return budget.epsilon_after(budget.steps - int(self._owners.steps_left.min()))

    def _has_converged(self) -> bool:
        validation, stopping = self.workload.task.validation, self._early_stopping
        return bool(stopping and validation and stopping.should_stop(self._evaluate(validation)))

    def _evaluate(self, data: Examples) -> dict[str, float]:
        load_arrays(self.workload.model, self._arrays)
        return self.workload.task.evaluate(data, self.workload.device)

    def _summary(self, grid: MobileGrid, folder: RunFolder, stop_reason: str) -> Summary:
        outcomes, scores = +self._strategy.dispatcher.outcomes, self._scores or {}
        return Summary(
            folder=folder.path,
            rounds=self._rounds,
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            metrics={name: scores.get(name) for name in self.workload.task.metrics},
            virtual_s=grid.now(),
            wall_s=time.perf_counter() - self._began_s,
            scheduled=self._scheduled,
            delivered=outcomes[Outcome.DELIVERED],
            outcomes={str(outcome): count for outcome, count in outcomes.most_common()},
            epsilon=self._epsilon(),
            scheduler_fallbacks=getattr(self._inner.recruiter.scheduler, "fallbacks", []),
            stop_reason=stop_reason,
        )

    def _diagnosis(self, summary: Summary) -> str:
        if self._last_failure:
            cause = f"The last failure was {self._last_failure}"
        elif Outcome.BELOW_COHORT in summary.outcomes:
            cause = "No round got as many updates as secure-aggregation.min-cohort"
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
