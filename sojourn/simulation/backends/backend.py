"""The interface between the simulated road and the ClientApps that do the real work."""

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
    """What answering one message costs a vehicle."""

    samples: float  # trained on, in LeNet's equivalent
    reply_bits: float
    steps: int | None = None  # given if the work can be cut short after any of them


class ClientBackend(Protocol):
    """Answers the vehicles' messages. Its arrays have a row a vehicle, as beacons declare them."""

    node_ids: NDArray[np.uint64]
    examples: Ints
    step_samples: Floats  # in LeNet's equivalent
    full_steps: Ints
    steps_left: Ints
    quality: Floats
    prepare_samples: float  # the time of masking, in the same unit
    stationary: list[int]  # nodes beside the road, which are not among `node_ids`

    def begin(self, vehicles: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        """Take these messages for the vehicles in these rows, and return what each costs."""

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        """Return the replies of stationary nodes at once."""

    def shorten(self, message_id: str, steps: int) -> Work:
        """Let a local update end after fewer steps, and return what it costs now."""

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        """Return the replies that the road has delivered."""

    def abandon(self, message_id: str, began_training: bool) -> None:
        """Forget a message whose reply will never be fetched."""


def wait_for_nodes(grid: Grid, count: int) -> list[int]:
    """Return the nodes once there are this many. A ServerApp starts before they register."""
    give_up_s = time.monotonic() + NODE_TIMEOUT_S
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > give_up_s:
            raise RunFailedError(f"The Grid has {len(nodes)} nodes, but {count} are needed.")
        time.sleep(0.05)
    return nodes
