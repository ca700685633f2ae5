"""The seam between the road and the real work: whose ClientApp answers, and at what cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from sojourn.errors import RunFailedError
from sojourn.numerics import Floats, Ints

NODE_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Work:
    samples: float  # trained on, in LeNet's equivalent
    reply_bits: float
    steps: int | None = None  # given if the work can be cut short after any of them


class ClientBackend(Protocol):
    """The data owners. Arrays have a row per owner, and are what their beacons declare."""

    node_ids: NDArray[np.uint64]
    examples: Ints
    step_samples: Floats  # in LeNet's equivalent
    full_steps: Ints
    steps_left: Ints
    quality: Floats
    prepare_samples: float  # the time of masking, in the same unit
    stationary: list[int]  # nodes beside the road, which are not among `node_ids`

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]: ...

    def ask(self, messages: Sequence[Message]) -> list[Message]: ...

    def shorten(self, message_id: str, steps: int) -> None: ...

    def replies(self, message_ids: Sequence[str]) -> list[Message]: ...

    def abandon(self, message_id: str, began_training: bool) -> None: ...


def wait_for_nodes(grid: Grid, count: int) -> list[int]:
    """Flower starts the ServerApp while the nodes are still registering."""
    give_up_s = time.monotonic() + NODE_TIMEOUT_S
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > give_up_s:
            raise RunFailedError(f"The Grid has {len(nodes)} nodes, but {count} are needed.")
        time.sleep(0.05)
    return nodes
