"""What server, vehicles and helpers agree on in a masked round, and how it rides in messages."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from sojourn.errors import RefusedError
from sojourn.privacy.encoding import Encoding, Words
from sojourn.privacy.keys import Roster
from sojourn.privacy.report import digest
from sojourn.records import of_kind
from sojourn.weighting import Weighting
from sojourn.weights import Layout, Vector, Weights, pack, view

CONFIG_KEY = "secure-aggregation"
# Requests to helpers go as training messages: a ClientApp runs its mods only for the message
# types that it has a function for, and that is the one type which every app has.
REQUEST, HELLO, OPEN = "request", "hello", "open"
FIELDS, WORDS = "sojourn.fields", "sojourn.words"  # the two records of a report or an answer

# Statistics and step counts move further than weights, so they are scaled down into their range.
MOMENT_SCALE, COUNTER_SCALE = 16.0, 1024.0


@dataclass(frozen=True)
class MaskedRound:
    run: str
    number: int
    roster: Roster
    encoding: Encoding
    weighting: Weighting

    def to_config(self) -> dict[str, str]:
        parts = (self.roster.to_json(), asdict(self.encoding), asdict(self.weighting))
        return {CONFIG_KEY: json.dumps([self.run, self.number, *parts])}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "MaskedRound":
        if not isinstance(text := config.get(CONFIG_KEY), str):
            raise RefusedError("the node sends only masked updates, and the strategy does not mask")
        return cls._parse(text)

    @classmethod
    @lru_cache(maxsize=8)
    def _parse(cls, text: str) -> Self:
        try:
            run, number, roster, encoding, weighting = json.loads(text)
            parts = Roster.from_json(roster), Encoding(**encoding), Weighting(**weighting)
        except (ValueError, TypeError):
            raise RefusedError("the round's terms cannot be read") from None
        return cls(run, number, *parts)

    def context(self, model: ArrayRecord) -> bytes:
        """Reports are summed only with others that got these very terms and this very model."""
        arrays = [part for name, array in model.items() for part in (name.encode(), array.data)]
        return digest(self.to_config()[CONFIG_KEY].encode(), *arrays)


def vector_size(layout: Layout) -> int:
    return layout.parameter_count + layout.statistic_count + 1


def to_vector(layout: Layout, change: Weights, gain: float, work: float) -> Vector:
    """`work` is what the opened mean is multiplied by, once it too has been averaged."""
    rest = np.append(change.statistics, work) / _scales(layout)
    vector = np.empty(vector_size(layout), change.parameters.dtype)
    np.multiply(change.parameters, gain, out=vector[: layout.parameter_count])
    vector[layout.parameter_count :] = rest
    return vector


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
