"""The seam between the road and the real work: whose ClientApp answers, and at what cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from sojourn.radio.cells import Floats, Ints


@dataclass(frozen=True)
class Work:
    samples: float  # trained on, in LeNet's equivalent
    reply_bits: float
    steps: int | None = None  # given if the work can be cut short after any of them


class Owners(Protocol):
    """The data owners. Arrays have a row per owner, and are what their beacons declare."""

    node_ids: NDArray[np.uint64]
    examples: Ints
    step_samples: Floats  # in LeNet's equivalent
    full_steps: Ints
    steps_left: Ints
    quality: Floats

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]: ...

    def shorten(self, message_id: str, steps: int) -> None: ...

    def replies(self, message_ids: Sequence[str]) -> list[Message]: ...

    def abandon(self, message_id: str, began_training: bool) -> None: ...


def bits(content: RecordDict) -> int:
    return 8 * sum(record.count_bytes() for record in content.values())
