"""The files that describe a deployment. None of them holds a secret."""

import json
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from sojourn.deploy.beacons import Role, Wire
from sojourn.errors import InputError
from sojourn.privacy.keys import Maker, fingerprint
from sojourn.storage.files import write_atomically

MEMBERS, ROSTER, SETTINGS = "members.json", "roster.json", "settings.toml"
INVITATION, REQUEST = "invitation.json", "request.json"
TRAINER, STATUS = "trainer.toml", "status.json"


class Document(Wire):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            text = path.read_text(encoding="utf-8-sig")
            return cls.model_validate((tomllib if path.suffix == ".toml" else json).loads(text))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}."
            ) from None
        except ValueError as error:
            raise InputError(f"Cannot read {path}: {error}.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n")


class Invitation(Document):
    """An invitation holds all that a node's owner needs in order to join."""

    server: str = Field(pattern="^[a-z0-9][a-z0-9.-]*:[0-9]{4,5}$")
    certificate_authority: str  # PEM, for TLS
    authority: str = Field(pattern="^[0-9a-f]{64}$")  # its key, which signs rosters
    settings: dict[str, Any]
    roster: str = ""  # as in roster.json


class Request(Document):
    """A node's public keys, which its owner sends to the operator in order to join."""

    role: Role
    node_key: str  # OpenSSH; the SuperNode's
    signing_key: str = Field(pattern="^[0-9a-f]{64}$")
    helper_key: str = Field("", pattern="^([0-9a-f]{64})?$")

    @property
    def fingerprint(self) -> str:
        return fingerprint(bytes.fromhex(self.helper_key))


class Member(Request):
    """A node that the operator has admitted."""

    name: str
    number: int  # a vehicle's, as in the run's tables; helpers count on from a million
    certificate: str = ""
    revoked: bool = False
    made_by: Maker = "unknown"


class Members(Document):
    members: list[Member]
    origin: tuple[float, float] | None = None  # the longitude and latitude of (0, 0)


class TrainerSettings(Document):
    """A node's own configuration, which no run can change."""

    role: Role
    server: str
    position: str = "parked"
    share: int = Field(0, ge=0)  # which of the task's vehicles this one is
    headroom: float = Field(1.25, ge=1, le=1000)  # a step's time over that on public data
    settings: dict[str, Any] = Field(default_factory=dict)
