"""A Flower strategy whose rounds end on events, and not when everyone has answered."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from sojourn.fleet import Fleet
from sojourn.strategies.dispatcher import Dispatcher, log
from sojourn.strategies.early_stopping import EarlyStopping
from sojourn.strategies.plain_fleet import PlainFleet

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class EventStrategy(Strategy):
    dispatcher: Dispatcher
    early_stopping: EarlyStopping | None = None
    timeout_s = math.inf
    _grid: Grid | None = None

    @abstractmethod
    def gather(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Send what `configure_train` made, and yield replies until the round's barrier."""

    @property
    def window_s(self) -> float:
        """The longest that a round waits for a node."""
        return self.timeout_s

    def bind(self, grid: Grid, timeout_s: float | None = None) -> None:
        if grid is not self._grid:
            self._grid = grid
            self.dispatcher = Dispatcher(grid if isinstance(grid, Fleet) else PlainFleet(grid))
        if timeout_s is not None:
            self.timeout_s = timeout_s

    def train_round(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Aggregate:
        messages = self.configure_train(server_round, arrays, config, grid)
        return self.aggregate_train(server_round, self.gather(messages))

    def finish(self) -> None:
        """Give up on whatever is still under way when the run ends."""
        self.dispatcher.recall()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As Flower's `Strategy.start`, with `timeout` on the grid's own clock."""
        log.info("Starting %s strategy:", type(self).__name__)
        self.summary()
        self.bind(grid, timeout)
        if isinstance(fleet := self.dispatcher.fleet, PlainFleet):
            fleet.max_wait_s = timeout + self.window_s  # asynchronous rounds recall nobody
        train_config = train_config or ConfigRecord()
        evaluate_config = evaluate_config or ConfigRecord()
        result = Result(initial_arrays)
        if evaluate_fn and (metrics := evaluate_fn(0, initial_arrays)) is not None:
            result.evaluate_metrics_serverapp[0] = metrics

        for number in range(1, num_rounds + 1):
            arrays, trained = self.train_round(number, result.arrays, train_config, grid)
            result.arrays = result.arrays if arrays is None else arrays
            log.info("[ROUND %d/%d] so far: %s", number, num_rounds, self.dispatcher.tally())
            asked = list(self.configure_evaluate(number, result.arrays, evaluate_config, grid))
            answers = self._exchange(grid, asked, timeout) if asked else []
            on_nodes = self.aggregate_evaluate(number, answers)
            on_server = evaluate_fn(number, result.arrays) if evaluate_fn else None
            for history, metrics in (
                (result.train_metrics_clientapp, trained),
                (result.evaluate_metrics_clientapp, on_nodes),
                (result.evaluate_metrics_serverapp, on_server),
            ):
                if metrics is not None:
                    history[number] = metrics
            if reason := self._stop_reason(arrays is not None, on_server or on_nodes):
                log.info("Stopped after round %d: %s", number, reason)
                break
        self.finish()
        log.info("Final results:\n%s", result)
        return result

    def _exchange(self, grid: Grid, asked: list[Message], timeout_s: float) -> Iterable[Message]:
        """Where a link can be cut, evaluation waits for a node no longer than training does."""
        fleet = self.dispatcher.fleet
        if isinstance(fleet, PlainFleet) and fleet.lossy:
            return fleet.ask(asked, self.window_s)
        return grid.send_and_receive(asked, timeout=timeout_s)

    def _stop_reason(self, model_changed: bool, metrics: MetricRecord | None) -> str | None:
        stopping = self.early_stopping
        if stopping and model_changed and metrics and stopping.should_stop(metrics):
            return "early-stopping"
        return self.dispatcher.fleet.ended
