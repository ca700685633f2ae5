"""A checked reply, and the streaming sum that every strategy aggregates with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from sojourn import records
from sojourn.errors import BadReplyError
from sojourn.strategies.dispatcher import Attempt
from sojourn.weights import Layout, Vector, Weights

LARGEST_COUNT = 1e15


@dataclass(frozen=True)
class Reply:
    weights: Weights
    examples: float
    steps: float | None
    full_steps: float | None
    metrics: MetricRecord


@dataclass(frozen=True)
class Update:
    base: Vector  # the parameters that it was trained from
    delta: Vector
    examples: float
    steps: float | None
    full_steps: float | None
    staleness: int
    metrics: MetricRecord
    attempt: Attempt


def read_metrics(message: Message, weighted_by_key: str) -> tuple[MetricRecord, float]:
    """A reply's metrics and its weight. Raises BadReplyError."""
    if message.has_error():
        raise BadReplyError(message.error.reason)
    found = list(records.of_kind(message.content, MetricRecord).values())
    if len(found) != 1:
        raise BadReplyError(f"it holds {len(found)} MetricRecords, not one")
    examples = positive(found[0], weighted_by_key)
    if examples is None:
        raise BadReplyError(f"it lacks the metric {weighted_by_key!r}")
    return found[0], examples


def read_reply(message: Message, layout: Layout, weighted_by_key: str) -> Reply:
    """Raises BadReplyError unless the message is a usable answer to a training request."""
    metrics, examples = read_metrics(message, weighted_by_key)
    found = list(records.of_kind(message.content, ArrayRecord).values())
    if len(found) != 1:
        raise BadReplyError(f"it holds {len(found)} ArrayRecords, not one")
    steps, full_steps = (positive(metrics, key, 1) for key in (records.STEPS, records.FULL_STEPS))
    return Reply(layout.flatten(found[0]), examples, steps, full_steps, metrics)


def positive(
    metrics: Mapping[str, Any], key: str, least: float = math.ulp(0), most: float = LARGEST_COUNT
) -> float | None:
    value = metrics.get(key)
    if value is None:
        return None
    if isinstance(value, list) or not least <= value <= most:
        raise BadReplyError(f"its metric {key!r} is {value}")
    return float(value)


def shared_metrics(metrics: list[MetricRecord]) -> list[RecordDict]:
    """Only the metrics that every reply has, in one shape: no others can be averaged."""
    keys = [
        key
        for key, value in metrics[0].items()
        if all(key in other and np.shape(other[key]) == np.shape(value) for other in metrics)
    ]
    return [
        RecordDict({records.METRICS: MetricRecord({key: record[key] for key in keys})})
        for record in metrics
    ]


class WeightedSum:
    """Holds one vector in double precision, however many are added."""

    def __init__(self, size: int) -> None:
        self.total = np.zeros(size)
        self.weight = 0.0

    def add(self, vector: Vector, weight: float, gain: float = 1.0) -> None:
        """The gain scales the vector but not its weight, so the mean does not undo it."""
        self.total += np.multiply(vector, weight * gain, dtype=np.float64)
        self.weight += weight

    def mean(self) -> Vector:
        return self.total / self.weight
