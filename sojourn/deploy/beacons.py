"""The beacon that a real node sends the registry each second, and the registry's answers."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

SIGNED_AS = b"sojourn beacon 1:"
BEACON_S = 1.0  # the time between two beacons
SILENCE_S = 5.0  # a node that is silent for this long counts as gone

Role = Literal["vehicle", "helper"]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Bounded = Annotated[float, Field(ge=-1e8, le=1e8)]


class Wire(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Fix(Wire):
    """A vehicle's position and velocity at one moment."""

    position: tuple[Bounded, Bounded]  # metres east and north, or longitude and latitude
    velocity_mps: tuple[Bounded, Bounded] = (0.0, 0.0)
    in_degrees: bool = False


class Status(Wire):
    """What a vehicle tells the scheduler. Each field is public, or was paid for in its ledger."""

    fix: Fix | None  # None while the vehicle does not know where it is
    step_s: float = Field(gt=0, le=1e6)  # measured on public data of the declared size
    examples: int = Field(ge=1, lt=2**31)
    full_steps: int = Field(ge=1, lt=2**31)
    steps_left: Count
    lifetime_steps: Count
    quality: float = Field(ge=0, le=1)
    epsilon_spent: float = Field(ge=0)
    epsilon: float = Field(gt=0)
    delta: float | None = Field(None, gt=0, lt=1)  # None from a node of an earlier release


class Beacon(Wire):
    time_s: float  # on the registry's clock, so that an old beacon cannot be replayed
    status: Status | None = None  # a helper has none, nor has a vehicle that would not train
    refuses_roster: bool = False


class Receipt(Wire):
    """The registry's answer to a beacon."""

    time_s: float
    roster: str
    certificate: str  # hex


class Node(Wire):
    """What the registry knows of one member of the fleet."""

    name: str
    number: int
    role: Role
    revoked: bool
    flower_id: int | None
    online: bool  # as the SuperLink sees it
    heard_s: float | None
    status: Status | None
    refuses_roster: bool = False


class Overview(Wire):
    """What the registry knows of the fleet and the run. It is also stored as status.json."""

    time_s: float
    roster: str
    nodes: list[Node]
    run_folder: str
    run_state: str

    def hears(self, node: Node) -> bool:
        return not node.revoked and self.time_s - (node.heard_s or 0) < SILENCE_S
