"""The loop of rounds in someone else's ServerApp, in place of Flower's `Strategy.start`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from sojourn.rounds.dispatch import log
from sojourn.rounds.grid_fleet import GridFleet

if TYPE_CHECKING:
    from sojourn.rounds.round import RoundStrategy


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
