"""The loop of rounds in someone else's ServerApp, in place of Flower's `Strategy.start`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from sojourn.errors import InputError
from sojourn.rounds.dispatch import log
from sojourn.rounds.grid_fleet import GridFleet
from sojourn.storage.state import State

if TYPE_CHECKING:
    from sojourn.rounds.round import RoundStrategy


@dataclass
class EarlyStopping:
    """Stop after `patience` evaluations that beat the best by no more than `min_improvement`.

    This is MR-VFL's Eq. 18.
    """

    patience: int
    min_improvement: float = 0.0
    metric: str = "loss"
    lower_is_better: bool = True
    _best: float = field(default=math.inf, init=False)
    _misses: int = field(default=0, init=False)

    def should_stop(self, metrics: Mapping[str, Any]) -> bool:
        if self.metric not in metrics:
            raise InputError(f"Early stopping watches {self.metric!r}, but got {sorted(metrics)}.")
        value = metrics[self.metric] * (1 if self.lower_is_better else -1)
        if self._best - value > self.min_improvement:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
        return self._misses >= self.patience

    def state_dict(self) -> State:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: State) -> None:
        self._best, self._misses = state["best"], state["misses"]


def run_rounds(
    self: "RoundStrategy",
    grid: Grid,
    initial_arrays: ArrayRecord,
    num_rounds: int = 3,
    timeout: float = 3600,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
) -> Result:
    """Do as Flower's `Strategy.start` does, with `timeout` on the grid's own clock."""
    log.info("Starting %s strategy:", type(self).__name__)
    self.summary()
    self.bind(grid, timeout)
    fleet, stopping = self.dispatcher.fleet, self.early_stopping
    if isinstance(fleet, GridFleet):
        fleet.max_wait_s = timeout + self.window_s  # asynchronous rounds cancel nobody

    def evaluate_on_nodes(asked: list[Message]) -> Iterable[Message]:
        """Where a link can be cut, evaluation waits for a node no longer than training does."""
        if isinstance(fleet, GridFleet) and fleet.lossy:
            return fleet.ask(asked, self.window_s)
        return grid.send_and_receive(asked, timeout=timeout)

    train_config = train_config or ConfigRecord()
    evaluate_config = evaluate_config or ConfigRecord()
    result = Result(initial_arrays)
    recorder = getattr(fleet, "recorder", None)  # a MobileGrid has one, for its run folder
    if evaluate_fn and (metrics := evaluate_fn(0, initial_arrays)) is not None:
        result.evaluate_metrics_serverapp[0] = metrics

    for number in range(1, num_rounds + 1):
        if recorder:
            recorder.begin_round(number, fleet.now())
        arrays, trained = self.train_round(number, result.arrays, train_config, grid)
        result.arrays = result.arrays if arrays is None else arrays
        log.info("[ROUND %d/%d] so far: %s", number, num_rounds, self.dispatcher.tally())
        asked = list(self.configure_evaluate(number, result.arrays, evaluate_config, grid))
        on_nodes = self.aggregate_evaluate(number, evaluate_on_nodes(asked) if asked else [])
        on_server = evaluate_fn(number, result.arrays) if evaluate_fn else None
        for history, metrics in (
            (result.train_metrics_clientapp, trained),
            (result.evaluate_metrics_clientapp, on_nodes),
            (result.evaluate_metrics_serverapp, on_server),
        ):
            if metrics is not None:
                history[number] = metrics
        scores = None if arrays is None else on_server or on_nodes
        stops_early = stopping and scores and stopping.should_stop(scores)
        reason = "early-stopping" if stops_early else fleet.ended
        if reason or number == num_rounds:
            self.finish()
        if recorder:
            scheduled, finished = len(self.dispatcher.selected), self.dispatcher.finished
            recorder.end_round(scheduled, finished, on_nodes, on_server, fleet.now())
            recorder.stop_reason = reason or ("completed" if number == num_rounds else None)
        if reason:
            log.info("Stopped after round %d: %s", number, reason)
            break
    log.info("Final results:\n%s", result)
    return result
