"""The Fleet: all that a server knows of time and vehicles, and how it reaches them."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any, Self

import numpy as np
from flwr.app import ConfigRecord, Message
from numpy.typing import NDArray

from sojourn.numerics import Floats, Ints
from sojourn.protocol import records
from sojourn.radio.channel import Cells
from sojourn.radio.modem import IDEAL, Modem
from sojourn.storage.state import State

UNLIMITED_STEPS = 2**31 - 1


class Clock(ABC):
    """A clock of the seconds since the run began. Virtual time moves only while one waits."""

    ended: str | None = None  # why waiting can bring nothing more

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def wait_until(self, time_s: float) -> None:
        """Wait until then, or return early on a reply, a loss or an arrival."""

    def sleep(self, seconds: float) -> None:
        until_s = self.now() + seconds
        while self.now() < until_s and not self.ended:
            self.wait_until(until_s)


@dataclass(frozen=True)
class VehicleStatus:
    """What beacons say, as a table with a row per vehicle."""

    node_id: NDArray[np.uint64]
    position_m: Floats  # (vehicles, 2)
    velocity_mps: Floats  # (vehicles, 2)
    step_s: Floats
    prepare_s: Floats  # between its last step and its upload, as for masking
    examples: Ints  # as declared; 0 where unknown
    full_steps: Ints  # S, the steps of all its epochs; UNLIMITED_STEPS where unknown
    steps_left: Ints  # in its privacy budget
    quality: Floats  # evenness of its labels, 0 to 1
    bandwidth_hz: Floats  # the most that its radio can use
    download_bps: Floats  # its own estimates, for the edge of the cell
    upload_bps: Floats

    @classmethod
    def alike(cls, node_ids: Iterable[int]) -> Self:
        """Describe nodes that send no beacons as standing still and taking no time."""
        ids = np.fromiter(node_ids, np.uint64)
        count = len(ids)
        unlimited, instant = np.full(count, UNLIMITED_STEPS), np.full(count, math.inf)
        return cls(
            node_id=ids,
            position_m=np.zeros((count, 2)),
            velocity_mps=np.zeros((count, 2)),
            step_s=np.zeros(count),
            prepare_s=np.zeros(count),
            examples=np.zeros(count, np.int64),
            full_steps=unlimited,
            steps_left=unlimited,
            quality=np.ones(count),
            bandwidth_hz=instant,
            download_bps=instant,
            upload_bps=instant,
        )

    def __len__(self) -> int:
        return len(self.node_id)

    def take(self, rows: NDArray[Any]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Beacons:
    """Where the vehicles in coverage say that they are."""

    time_s: float
    node_id: NDArray[np.uint64]
    position_m: Floats
    velocity_mps: Floats


@dataclass(frozen=True)
class Assignment:
    """The work that one vehicle is assigned. It is sent in the message's config."""

    steps: int = UNLIMITED_STEPS
    full_steps: int = UNLIMITED_STEPS
    alpha_cap: float = 1.0
    slot_s: float = 0.0  # the upload starts no earlier, on the fleet's clock
    bandwidth_hz: float = math.inf
    train_s: float = math.inf  # real seconds to train for; virtual time is counted in steps

    def to_config(self) -> dict[str, int | float]:
        return {key: getattr(self, name) for name, key in _CONFIG_KEYS.items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{name: config[key] for name, key in _CONFIG_KEYS.items() if key in config})

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls.from_config(config_of(message))


_CONFIG_KEYS = {f.name: "assigned-" + f.name.replace("_", "-") for f in fields(Assignment)}


def config_of(message: Message) -> Mapping[str, Any]:
    """Return a message's config, under whichever name the strategy gave that record."""
    found = records.of_kind(message.content, ConfigRecord).values()
    return dict(next(iter(found), {}).items())


def amend(message: Message, changes: Mapping[str, Any]) -> None:
    """Change the config that `config_of` reads."""
    for config in itertools.islice(records.of_kind(message.content, ConfigRecord).values(), 1):
        config.update(changes)


class Outcome(StrEnum):
    DELIVERED = "delivered"
    LEFT_COVERAGE = "left-coverage"
    DEADLINE = "deadline"
    LINK_LOST = "link-lost"
    BELOW_COHORT = "below-cohort"
    FAILED = "failed"


@dataclass(frozen=True)
class Timing:
    """When a vehicle got its message, ended its training and began its upload, and the cost."""

    downloaded_s: float | None
    trained_s: float | None
    upload_s: float | None
    bits: float  # moved in both directions
    radio_j: float

    def energy_j(self, compute_w: float) -> float:
        return compute_w * ((self.trained_s or 0.0) - (self.downloaded_s or 0.0)) + self.radio_j


@dataclass(frozen=True)
class Ending:
    """A message's reply has arrived, or will never come."""

    message_id: str
    outcome: Outcome
    time_s: float
    timing: Timing | None = None

    def state_dict(self) -> State:
        return asdict(self) | {"outcome": self.outcome.value}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        timing = state["timing"] and Timing(**state["timing"])
        return cls(state["message_id"], Outcome(state["outcome"]), state["time_s"], timing)


def split_off(endings: list[Ending], message_ids: Collection[str]) -> dict[str, Timing]:
    """Take these messages' endings out of the list, and return their timings."""
    timings = {e.message_id: e.timing for e in endings if e.timing and e.message_id in message_ids}
    endings[:] = [ending for ending in endings if ending.message_id not in message_ids]
    return timings


class Fleet(Clock):
    """Nodes that come and go on a clock: vehicles on a road, or a plain Grid seen as one."""

    virtual: bool
    cells: Cells
    band_hz: float
    overhead_s: float
    modem: Modem = IDEAL

    @property
    @abstractmethod
    def size(self) -> int:
        """How many nodes there are, in reach or not."""

    @abstractmethod
    def statuses(self) -> VehicleStatus:
        """Return the vehicles that can be given work now."""

    def uplinks(self, vehicles: VehicleStatus) -> tuple[Floats, Floats]:
        """Return the SNR in dB and the rate that these vehicles have where they are.

        Both are infinite for nodes without a radio.
        """
        return np.full(len(vehicles), math.inf), np.full(len(vehicles), math.inf)

    @abstractmethod
    def listen(self, hear: Callable[[Beacons], None]) -> None:
        """Have `hear` called with the latest beacons, and with each set from now on."""

    @abstractmethod
    def wait_for_vehicles(self, count: int) -> None:
        """Wait until this many are in reach, or until the fleet has ended."""

    @abstractmethod
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...

    @abstractmethod
    def endings(self) -> list[Ending]:
        """Return the messages that were answered or lost since the last call, oldest first."""

    @abstractmethod
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Fetch replies. A simulation computes them only now, so ask for many at once."""

    @abstractmethod
    def cancel(self, message_ids: Iterable[str]) -> dict[str, Timing]:
        """Give up on these messages, so that no ending of theirs is reported.

        Return how far those had got that were still under way, where the fleet knows.
        """

    @abstractmethod
    def hurry(self, message_ids: Iterable[str]) -> None:
        """Ask for what these nodes have so far, where they can be interrupted."""

    @abstractmethod
    def stationary(self) -> list[int]:
        """Return the nodes that do not drive off, and so can be helpers."""

    @abstractmethod
    def set_aside(self, node_ids: Iterable[int]) -> None:
        """Keep these stationary nodes from training."""

    @abstractmethod
    def ask(self, messages: list[Message], timeout_s: float) -> list[Message]:
        """Send to stationary nodes and wait for their replies, while the vehicles work on."""

    def steps_left(self) -> Ints:
        """Return what is left of every vehicle's privacy budget, in reach or not."""
        return np.full(self.size, UNLIMITED_STEPS)

    def streets(self) -> Iterable[Floats]:
        """Return the points of each street, for a map, where the fleet knows them."""
        return ()

    @abstractmethod
    def state_dict(self) -> State:
        """Return what a resumed run needs of the fleet, its clock above all."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...
