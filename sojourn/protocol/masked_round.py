"""What server, vehicles and helpers agree on in a masked round, and how it rides in messages."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from sojourn.errors import RefusedError
from sojourn.privacy.encoding import Encoding, Width, Words
from sojourn.privacy.keys import Roster
from sojourn.privacy.report import digest
from sojourn.protocol.fleet import Assignment, config_of
from sojourn.protocol.records import STOP_AT, UPLOAD_AT, arrays_of, of_kind
from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Layout, Vector, Weights, pack, view

CONFIG_KEY = "secure-aggregation"
# Requests to helpers go as training messages: a ClientApp runs its mods only for the message
# types that it has a function for, and that is the one type which every app has.
REQUEST, HELLO, OPEN = "request", "hello", "open"
FIELDS, WORDS = "sojourn.fields", "sojourn.words"  # the two records of a report or an answer

# Statistics and step counts move further than weights, so they are scaled down into their range.
MOMENT_SCALE, COUNTER_SCALE = 16.0, 1024.0
# These need less precision than weights, so `detail` takes them for this much larger.
_COUNT_DETAIL, _VARIANCE_DETAIL = 64.0, 8.0

# What a run decides for a node that has a configuration of its own.
A_RUN_MAY_SET = (
    *("train.learning-rate", "train.momentum", "train.logit-adjustment", "privacy.clip"),
    *("privacy.enabled", "privacy.epsilon", "privacy.delta", "secure-aggregation.enabled"),
)
_PER_VEHICLE = {*Assignment().to_config(), STOP_AT, UPLOAD_AT}
# Terms that go without saying. Stored batches are bound to a text that does not have them.
_IMPLIED = (("width", asdict(Width())), ("full_steps", None))


@dataclass(frozen=True)
class MaskedRound:
    run: str
    number: int
    roster: Roster
    encoding: Encoding
    weighting: Weighting
    buffers: tuple[str, ...] = ()  # see `Layout`

    def to_config(self) -> dict[str, str]:
        rules = (
            dict(term for term in asdict(rule).items() if term not in _IMPLIED)
            for rule in (self.encoding, self.weighting)
        )
        parts = [self.run, self.number, self.roster.to_json(), *rules, *self.buffers]
        return {CONFIG_KEY: json.dumps(parts)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "MaskedRound":
        if not isinstance(text := config.get(CONFIG_KEY), str):
            raise RefusedError("the node sends only masked updates, and the strategy does not mask")
        return cls._parse(text)

    @classmethod
    @lru_cache(maxsize=8)
    def _parse(cls, text: str) -> Self:
        try:
            run, number, roster, encoding, weighting, *buffers = json.loads(text)
            encoding["width"] = Width(**encoding.pop("width", {}))
            parts = Roster.from_json(roster), Encoding(**encoding), Weighting(**weighting)
        except (ValueError, TypeError, AttributeError):
            raise RefusedError("the round's terms cannot be read") from None
        return cls(run, number, *parts, tuple(buffers))

    def context(self, model: ArrayRecord) -> bytes:
        """Hash these terms and this model. Only reports with the same hash are summed."""
        arrays = [part for name, array in model.items() for part in (name.encode(), array.data)]
        return digest(self.to_config()[CONFIG_KEY].encode(), *arrays)


def settings_digest(message: Message, run_settings: Mapping[str, Any]) -> bytes:
    """Hash all that a vehicle is told, except its model's values and its own assignment.

    With a rate of 1e-30 for all vehicles but one, a sum would be that one's update.
    """
    told = [(name, _told_by(record)) for name, record in message.content.items()]
    everything = [message.metadata.message_type, told, sorted(run_settings.items())]
    text = json.dumps(everything, default=lambda raw: {"bytes": raw.hex()})
    model, sent = arrays_of(message), of_kind(message.content, ArrayRecord).values()
    extras = [array.data for record in sent if record is not model for array in record.values()]
    return digest(text.encode(), *extras)


def _told_by(record: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    if isinstance(record, ArrayRecord):  # an array's labels decide how it is scaled in a mask
        return [(name, array.dtype, array.shape, array.stype) for name, array in record.items()]
    return sorted((key, value) for key, value in record.items() if key not in _PER_VEHICLE)


def upload_factor(message: Message) -> int:
    """Return the size of the answer to this message, as a multiple of the model's."""
    config = config_of(message)
    return MaskedRound.from_config(config).encoding.width.words if CONFIG_KEY in config else 1


def vector_size(layout: Layout) -> int:
    return layout.parameter_count + layout.statistic_count + 1


def to_vector(layout: Layout, change: Weights, gain: float, work: float) -> Vector:
    """Lay out an update for masking. Its `work` is averaged too, and then scales the mean."""
    rest = np.append(change.statistics, work) / _scales(layout)
    vector = np.empty(vector_size(layout), change.parameters.dtype)
    np.multiply(change.parameters, gain, out=vector[: layout.parameter_count])
    vector[layout.parameter_count :] = rest
    return vector


def detail(layout: Layout, vector: Vector, base: Weights, scale_by_work: bool) -> float:
    """Return the size of the faintest part of this vector that has moved, or 0 if none has.

    The parts are the weights' changes, FedNova's work, the moments, the counters, and each
    layer's variances, since those are divided by.
    """
    parameters, statistics = vector[: layout.parameter_count], vector[layout.parameter_count : -1]
    sizes = [_largest(parameters), abs(float(vector[-1])) * scale_by_work]
    if (moments := statistics[~layout.is_counter]).any():
        before = base.statistics[~layout.is_counter] / MOMENT_SCALE
        sizes.append(max(_largest(before), _largest(moments)))
    if statistics[layout.is_counter].any():
        sizes.append(_COUNT_DETAIL / COUNTER_SCALE)
    for span in layout.variance_spans:
        if statistics[span].any():
            after = base.statistics[span] / MOMENT_SCALE + statistics[span]
            sizes.append(_VARIANCE_DETAIL * _largest(after))
    return min(filter(None, sizes), default=0.0)


def _largest(values: Vector) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


def from_vector(layout: Layout, mean: Vector, scale_by_work: bool) -> Weights:
    parameters, rest = mean[: layout.parameter_count], mean[layout.parameter_count :]
    rest = rest * _scales(layout)
    return Weights(parameters * rest[-1] if scale_by_work else parameters, rest[:-1])


def _scales(layout: Layout) -> Vector:
    return np.where(np.append(layout.is_counter, True), COUNTER_SCALE, MOMENT_SCALE)


def content(fields: dict[str, Any], words: Words | None = None) -> RecordDict:
    records = RecordDict({FIELDS: ConfigRecord(fields)})
    if words is not None:
        records[WORDS] = ArrayRecord({"words": pack(words)})
    return records


def fields_of(message: Message) -> Mapping[str, Any]:
    return {} if message.has_error() else of_kind(message.content, ConfigRecord).get(FIELDS, {})


def words_of(message: Message) -> Words:
    try:
        return view(of_kind(message.content, ArrayRecord)[WORDS]["words"])
    except (KeyError, ValueError, TypeError, EOFError):
        raise RefusedError("it holds no masked vector; is its ClientApp missing the mod?") from None
