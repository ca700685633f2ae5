"""From a vehicle's reply to a checked and weighed update, and sums of such updates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from sojourn.errors import BadReplyError
from sojourn.protocol import records
from sojourn.protocol.weighting import MIN_SCORE, Weighting, wanted_steps
from sojourn.protocol.weights import Layout, Vector, Weights
from sojourn.rounds.dispatch import BATCH, Attempt
from sojourn.storage.state import State

MAX_COUNT = 1e15
average_metrics = FedAvg().train_metrics_aggr_fn


@dataclass(frozen=True)
class Round:
    """What a round sends out. It is kept for as long as a reply to it may come."""

    number: int
    arrays: ArrayRecord
    config: ConfigRecord
    start_s: float
    cohort: int
    weights: Weights
    version: int  # how often the model had changed before
    buffers: tuple[str, ...] = ()
    extras: RecordDict = field(default_factory=RecordDict)

    @property
    def model_bits(self) -> int:
        return 8 * self.arrays.count_bytes() + records.bits(self.extras)

    def state_dict(self) -> State:
        return vars(self) | {"weights": vars(self.weights)}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        state = state | {"weights": Weights(**state["weights"])}
        return cls(**state)


@dataclass(frozen=True)
class Update:
    """One vehicle's update, or the weighted mean of several that were trained from one model.

    A rule that needs only the mean may get the second kind, which belongs to no single vehicle.
    """

    delta: Vector  # the change to the parameters, as one flat vector
    base: Vector  # the parameters that it was trained from
    statistics: Vector  # the new values of what is no trained parameter
    staleness: int  # how often the model has changed since `base`
    examples: float
    weight: float  # by the rule's `weighting`
    gain: float  # scales `delta` but not `weight`, as MR-VFL's α does
    work: float  # FedNova's effective steps, and else 1
    reports: int  # how many vehicles it stands for
    steps: float | None
    full_steps: float | None
    vehicle: int
    position_m: tuple[float, float]  # when the vehicle was selected, as are its speed and cell
    speed_mps: float
    cell: int
    metrics: MetricRecord
    reply: Message  # with any further records that the vehicle sent
    summed: Vector | None = None  # `total`, where it was added up from several

    @property
    def total(self) -> Vector:
        """weight · gain · delta, in double precision."""
        if self.summed is not None:
            return self.summed
        return np.multiply(self.delta, self.weight * self.gain, dtype=np.float64)


def total_of(updates: Iterable[Update]) -> Vector:
    return np.asarray(sum(update.total for update in updates))


def weighted_mean(updates: Sequence[Update]) -> Vector:
    """Σ weight·gain·delta / Σ weight. The gains are not normalised away."""
    return total_of(updates) / sum(update.weight for update in updates)


def mean_statistics(current: Vector, values: Sequence[Vector], weights: Sequence[float]) -> Vector:
    """It averages the changes, so that frozen statistics stay exact."""
    return np.asarray(current + np.average(np.array(values) - current, axis=0, weights=weights))


def read_update(
    reply: Message, attempt: Attempt, origin: Round, layout: Layout, rule: Weighting, version: int
) -> Update:
    """Raise BadReplyError unless the message is a usable answer to a training request."""
    metrics, examples = read_metrics(reply, rule.examples_key)
    trained = layout.flatten(records.arrays_of(reply))
    delta = np.subtract(trained.parameters, origin.weights.parameters, out=trained.parameters)
    steps, own_steps = (positive(metrics, key, 1) for key in (records.STEPS, records.FULL_STEPS))
    full_steps = wanted_steps(own_steps, attempt.assignment.full_steps, rule.full_steps)
    weight, gain, work = examples, 1.0, 1.0  # a batch's vehicles have applied the rule themselves
    if attempt.vehicle != BATCH:
        if rule.by == "score":
            positive(metrics, records.DHM_SCORE, MIN_SCORE, 1)
        weight = rule.weight(metrics, delta)
        gain, work = rule.gain_and_work(steps, full_steps, attempt.assignment.alpha_cap)
    return Update(
        delta=delta,
        base=origin.weights.parameters,
        statistics=trained.statistics,
        staleness=version - origin.version,
        examples=examples,
        weight=weight,
        gain=gain,
        work=work,
        reports=attempt.reports,
        steps=steps,
        full_steps=full_steps,
        vehicle=attempt.vehicle,
        position_m=attempt.position_m,
        speed_mps=attempt.speed_mps,
        cell=attempt.choice.cell,
        metrics=metrics,
        reply=reply,
    )


def read_metrics(reply: Message, weighted_by_key: str) -> tuple[MetricRecord, float]:
    """Return a reply's metrics and its number of examples, or raise BadReplyError."""
    if reply.has_error():
        raise BadReplyError(reply.error.reason)
    if (examples := positive(metrics := records.metrics_of(reply), weighted_by_key)) is None:
        raise BadReplyError(f"it lacks the metric {weighted_by_key!r}")
    return metrics, examples


def positive(
    metrics: Mapping[str, Any], key: str, low: float = math.ulp(0), high: float = MAX_COUNT
) -> float | None:
    value = metrics.get(key)
    if value is None:
        return None
    if isinstance(value, list) or not low <= value <= high:
        raise BadReplyError(f"its metric {key!r} is {value}")
    return float(value)


def shared_metrics(metrics: Sequence[MetricRecord]) -> list[RecordDict]:
    """Keep only the metrics that every reply has in one shape, since no others can be averaged."""
    keys = [
        key
        for key, value in metrics[0].items()
        if all(key in other and np.shape(other[key]) == np.shape(value) for other in metrics)
    ]
    return [
        RecordDict({records.METRICS: MetricRecord({key: record[key] for key in keys})})
        for record in metrics
    ]


class Sum:
    """Adds up the updates of one base model as they come, as a mask would.

    It holds one vector however many are added.
    """

    def __init__(self, first: Update, examples_key: str) -> None:
        self._first, self._examples_key = first, examples_key
        self._total = np.zeros(len(first.delta))
        self._parts: list[tuple[float, float, float, Vector, MetricRecord]] = []

    def add(self, update: Update) -> None:
        self._total += update.total
        part = update.weight, update.examples, update.work, update.statistics, update.metrics
        self._parts.append(part)

    def as_update(self) -> Update:
        weights, examples, works, statistics, metrics = zip(*self._parts, strict=True)
        averaged = average_metrics(shared_metrics(metrics), self._examples_key)
        averaged[self._examples_key] = sum(examples)
        return replace(
            self._first,
            delta=self._total / sum(weights),
            summed=self._total,
            statistics=mean_statistics(self._first.statistics, statistics, weights),
            examples=sum(examples),
            weight=sum(weights),
            gain=1.0,
            work=sum(w * work for w, work in zip(weights, works, strict=True)) / sum(weights),
            reports=len(weights),
            vehicle=BATCH,
            metrics=averaged,
        )


def cosine(one: Vector, other: Vector) -> float:
    """Return the cosine of the angle between two changes, or 0 if either is zero."""
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return float(one @ other) / lengths if lengths else 0.0
