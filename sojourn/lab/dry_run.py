"""Rounds that take their time on the road, and compute nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from sojourn.client.workload import Workload
from sojourn.config import Config
from sojourn.numerics import Floats, Ints
from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, Outcome
from sojourn.protocol.weights import pack
from sojourn.rounds.round import Rule
from sojourn.rounds.updates import Update
from sojourn.scheduler import Scheduler
from sojourn.scheduler.objective import alpha_efficiency
from sojourn.server import factory
from sojourn.simulation import MobileGrid
from sojourn.simulation.backends.backend import Work


@dataclass
class TaskCost:
    """All that timing needs to know of a task. Arrays have a row per vehicle."""

    examples: Ints
    step_samples: Floats
    full_steps: Ints
    quality: Floats
    model_bytes: int
    lifetime_steps: int = UNLIMITED_STEPS

    @classmethod
    def of(cls, workload: Workload) -> Self:
        model_bytes = sum(tensor.nbytes for tensor in workload.model.state_dict().values())
        lifetime = workload.budget.steps if workload.budget else UNLIMITED_STEPS
        return cls(
            workload.examples,
            workload.step_cost,
            workload.full_steps,
            workload.quality,
            model_bytes,
            lifetime,
        )


@dataclass(frozen=True)
class RoundRecord:
    start_s: float
    round_s: float
    scheduled: int
    delivered: list[int]  # the vehicles
    useful_steps: int
    effective_steps: float  # the stand-in for what was learned
    wasted_j: float


class DryBackend(TaskCost):
    """A client backend whose vehicles take the time of a task, and send empty replies."""

    prepare_samples = 0.0

    def __init__(self, cost: TaskCost) -> None:
        super().__init__(**vars(cost))
        self.node_ids = np.arange(len(self.examples), dtype=np.uint64)
        self.stationary: list[int] = []
        self.steps_left = np.full(len(self.node_ids), self.lifetime_steps)
        self._pending: dict[str, tuple[Message, int]] = {}

    def begin(self, vehicles: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        works = []
        for vehicle, message in zip(vehicles, messages, strict=True):
            steps = Assignment.of(message).steps
            self._pending[message.metadata.message_id] = message, steps
            works.append(Work(steps * self.step_samples[vehicle], 8 * self.model_bytes))
        return works

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        return []

    def shorten(self, message_id: str, steps: int) -> Work:
        raise NotImplementedError("dry rounds are synchronous")

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        replies = [Message(RecordDict(), reply_to=self._pending[i][0]) for i in message_ids]
        for message_id in message_ids:
            self.abandon(message_id, began_training=True)
        return replies

    def abandon(self, message_id: str, began_training: bool) -> None:
        message, steps = self._pending.pop(message_id)
        self.steps_left[message.metadata.dst_node_id] -= steps * began_training


class _CountOnly(Rule):
    def read(self, replies: Iterable[Message]) -> list[Update]:
        return []


class DryRun:
    def __init__(self, config: Config, cost: TaskCost, scheduler: Scheduler | None = None) -> None:
        self.config = config
        arguments = factory.shared_arguments(config, scheduler)
        self.strategy = _CountOnly(**arguments)
        self.grid = MobileGrid(None, config, min_vehicles=0, backend=DryBackend(cost))
        self.strategy.bind(self.grid)
        self._model = ArrayRecord({"w": pack(np.zeros(cost.model_bytes // 4, np.float32))})

    def rounds(self) -> Iterable[RoundRecord]:
        with self.grid as grid:
            for number in range(1, self.config.rounds + 1):
                self.strategy.train_round(number, self._model, ConfigRecord(), grid)
                if grid.ended:
                    return
                yield self._record()

    def _record(self) -> RoundRecord:
        attempts = self.strategy.dispatcher.finished
        useful = [a for a in attempts if a.outcome is Outcome.DELIVERED]
        steps = np.array([attempt.steps for attempt in useful], float)
        beta = np.array([attempt.assignment.full_steps for attempt in useful]) / steps
        alpha = np.array([attempt.assignment.alpha_cap for attempt in useful])
        cut = beta > 1
        efficiency = np.ones(len(useful))
        efficiency[cut] = alpha_efficiency(np.log(alpha[cut]) / np.log(beta[cut]))
        lost = [a.timing for a in attempts if a.timing and a not in useful]
        return RoundRecord(
            start_s=self.strategy.round.start_s,
            round_s=self.grid.now() - self.strategy.round.start_s,
            scheduled=len(attempts),
            delivered=[attempt.vehicle for attempt in useful],
            useful_steps=int(steps.sum()),
            effective_steps=float(steps @ efficiency),
            wasted_j=sum(timing.energy_j(self.config.fleet.compute_w) for timing in lost),
        )
