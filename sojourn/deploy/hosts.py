"""Make each host's folder, and change the helpers that a node pins when its owner agrees.

A node's private keys are made in its folder, and never leave it.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from sojourn.config import settings
from sojourn.deploy import certificates, compose, terms
from sojourn.deploy.beacons import Role
from sojourn.deploy.documents import REQUEST, ROSTER, SETTINGS, TRAINER, Request, TrainerSettings
from sojourn.deploy.positions import check_source
from sojourn.deploy.terms import HELPERS, MIN_COHORT, Terms, choose_helpers
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.vault import FileVault

VAULT = "node.vault"
_TRAINER_NOTE = """\
# This node's own configuration. A run may ask for other training settings and for more privacy.
# position: "parked", "gpsd://host.docker.internal:2947", or a feed's address.
# declared-examples: the size of this vehicle's data, as it is made public.
# headroom: how many times as long as on public data of that size a step may take.
# min-cohort, helpers: the node refuses a roster with less. Masks hide nothing from an operator
#   who made all helpers' keys; `sojourn deploy agree` shows who made them.
# The budget is fixed for life when the trainer first starts.

"""


def check_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and keys are never overwritten. Name a new folder.")


def make_node(
    folder: Path, terms: Terms, role: Role, share: int, position: str, trusted: Sequence[str] = ()
) -> Request:
    """Write a node's folder with new keys. `trusted` names helpers to pin, by fingerprint."""
    check_unused(folder)
    check_source(position)
    invitation, pinned = terms.invitation, choose_helpers(terms.roster, trusted)
    private_key, public_key = certificates.node_key()
    own: dict[str, Any] = {"format": 1, "role": role, "server": invitation.server}
    if role == "vehicle":
        own |= {"position": position, "share": share}
        own["settings"] = settings.nest(terms.values)
    else:
        own["settings"] = settings.nest({key: terms.values[key] for key in (MIN_COHORT, HELPERS)})
    files = {
        "supernode/node.key": private_key,
        "supernode/ca.pem": invitation.certificate_authority.encode(),
        "trainer/ca.pem": invitation.certificate_authority.encode(),
        f"trainer/{TRAINER}": (_TRAINER_NOTE + tomli_w.dumps(own)).encode(),
    }
    _lay_out(folder, files, "vault", "data")
    vault = FileVault.create(folder / "vault" / VAULT)
    keys.pin(vault, bytes.fromhex(invitation.authority))
    keys.set_floor(vault, terms.values[MIN_COHORT], terms.values[HELPERS])
    if terms.roster:
        keys.note_roster(vault, terms.roster)
        keys.pin_helpers(vault, pinned)
    request = Request(
        role=role,
        node_key=public_key,
        signing_key=keys.vehicle_key(vault).hex(),
        helper_key=keys.helper_key(vault).hex() if role == "helper" else "",
    )
    request.write(folder / REQUEST)
    compose.write(folder / "compose.yaml", compose.node(invitation.server))
    _hand_over(folder)
    return request


def make_server(folder: Path, host: str, port: int, values: Mapping[str, Any]) -> str:
    """Write the server's folder, and return the certificate that the nodes are to trust."""
    authority, certificate, key = certificates.server_certificates([host, "127.0.0.1"])
    files = {
        "tls/server.pem": certificate,
        "tls/server.key": key,
        "public/ca.pem": authority,
        "public/nginx.conf": compose.proxy_configuration(port).encode(),
        f"public/{SETTINGS}": tomli_w.dumps(
            {"format": settings.FORMAT} | settings.nest(values)
        ).encode(),
    }
    _lay_out(folder, files, "state", "results", "data")
    compose.write(folder / "compose.yaml", compose.server(port))
    _hand_over(folder)
    return authority.decode()


def _lay_out(folder: Path, files: Mapping[str, bytes], *private_folders: str) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o600 if name.endswith(".key") else 0o644, exist_ok=False)
        (folder / name).write_bytes(content)
    for name in private_folders:
        (folder / name).mkdir(0o700)


def _hand_over(folder: Path) -> None:
    """Give the folder's files to the user that the containers run as."""
    for path in folder.rglob("*"):
        os.chown(path, *compose.owner())


class Proposal:
    """The helpers that a node would pin under the newest roster that it has heard of."""

    def __init__(self, folder: Path, trusted: Sequence[str]) -> None:
        TrainerSettings.read(folder / "trainer" / TRAINER)  # raises unless it is a node's folder
        self._vault = FileVault(folder / "vault" / VAULT)
        if (copied := folder / "trainer" / ROSTER).exists():
            with contextlib.suppress(RefusedError):  # an older one changes nothing
                keys.note_roster(self._vault, keys.Roster.from_json(copied.read_text()))
        if (roster := keys.newest_roster(self._vault)) is None:
            raise InputError(
                f"The node has heard of no roster. Start it, or copy the fleet's to {copied}."
            )
        self._roster, self._floor = roster, keys.floor_of(self._vault)
        self._before = [bytes.fromhex(key) for key in self._floor.pinned]
        self._after = terms.choose_helpers(roster, trusted)

    @property
    def changes_pins(self) -> bool:
        return set(self._before) != set(self._after)

    def describe(self) -> list[str]:
        before, after, roster = self._before, self._after, self._roster
        lines = [
            f"Roster {roster.serial} has a minimum cohort of {roster.min_cohort}, and the helpers:",
            *terms.describe_helpers(roster, before),
        ]
        for key in (key for key in before if key not in after):
            gone = "" if key in roster.helpers else ", which has left the roster"
            lines.append(f"Agreeing unpins {keys.fingerprint(key)}{gone}.")
        lines += [f"Agreeing pins {keys.fingerprint(key)}." for key in after if key not in before]
        lines += terms.describe_shortfall(self._floor, roster)
        return [*lines, terms.describe_protection(roster)]

    def agree(self) -> None:
        keys.pin_helpers(self._vault, self._after)
