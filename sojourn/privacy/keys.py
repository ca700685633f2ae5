"""The keys of secure aggregation.

An offline authority certifies vehicles and signs a roster of helpers. Each node keeps its own keys
in its vault, with a floor: the weakest roster that it accepts.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Self, get_args

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sojourn.errors import InputError, RefusedError
from sojourn.privacy.vault import Entries, Vault

FORMAT = 2  # a roster without a serial is written in format 1
MIN_HELPERS, MAX_HELPERS = 2, 16
MIN_COHORT, DEFAULT_COHORT = 3, 5
KEY_BYTES, SIGNATURE_BYTES = 32, 64
UNSIGNED = bytes(SIGNATURE_BYTES)
_CERTIFICATE_TAG, _ROSTER_TAG = b"sojourn vehicle 1:", b"sojourn roster 1:"
_REVOKING_TAG, _SERIAL_TAG = b"sojourn revoking 1:", b"sojourn roster 2:"

# The names of a vault's entries.
VEHICLE_KEY, HELPER_KEY, AUTHORITY_KEY = "vehicle-key", "helper-key", "authority-key"
PINNED_AUTHORITY, CERTIFICATE = "pinned-authority", "certificate"
_REVOCATIONS, _NEWEST_ROSTER, _LAST_SERIAL = "revocations", "newest-roster", "last-serial"
_FLOOR = "floor"

# Who made a helper's keys. This is the authority's word, which no node can verify.
Maker = Literal["operator", "owner", "unknown"]


def is_signed(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


# Certificates and rosters come again in every round.
_is_signed_again = lru_cache(maxsize=4096)(is_signed)


def fingerprint(public_key: bytes) -> str:
    """Return a short form of a key, which two people can compare."""
    return hashlib.sha256(public_key).digest()[:16].hex("-", 4)


@dataclass(frozen=True)
class Roster:
    """The helpers' public keys and the minimum cohort. One that the server relays is unsigned."""

    helpers: tuple[bytes, ...]
    min_cohort: int = DEFAULT_COHORT
    authority: bytes = b""
    signature: bytes = UNSIGNED
    revoked: tuple[bytes, ...] = ()  # the signing keys of revoked nodes; the list only grows
    serial: int = 0  # rises with each roster that the authority signs
    makers: tuple[Maker, ...] = ()  # one for each helper, or none

    def __post_init__(self) -> None:
        distinct = {key for key in self.helpers if len(key) == KEY_BYTES}
        if not MIN_HELPERS <= len(distinct) == len(self.helpers) <= MAX_HELPERS:
            raise RefusedError(f"a roster needs {MIN_HELPERS} to {MAX_HELPERS} distinct helpers")
        if any(len(key) != KEY_BYTES for key in self.revoked):
            raise RefusedError("a revoked key has the wrong length")
        if self.min_cohort < MIN_COHORT:
            raise RefusedError(f"the minimum cohort is never below {MIN_COHORT}")
        if self.makers and not (
            self.serial
            and len(self.makers) == len(self.helpers)
            and set(self.makers) <= set(get_args(Maker))
        ):
            raise RefusedError("the roster's makers do not match its helpers")

    @property
    def made_by(self) -> dict[bytes, Maker]:
        unknown: list[Maker] = ["unknown"] * len(self.helpers)
        return dict(zip(self.helpers, self.makers or unknown, strict=True))

    @property
    def independent_helpers(self) -> tuple[bytes, ...]:
        """The helpers whose keys the operator is not known to have made."""
        return tuple(key for key, maker in self.made_by.items() if maker != "operator")

    @property
    def signed_part(self) -> bytes:
        part = _ROSTER_TAG + self.min_cohort.to_bytes(4) + b"".join(self.helpers)
        if self.revoked:
            part = _REVOKING_TAG + len(self.revoked).to_bytes(4) + b"".join(self.revoked) + part
        if self.serial:
            part = _SERIAL_TAG + json.dumps([self.serial, self.makers]).encode() + part
        return part

    def check(self, pinned_authority: bytes | None) -> None:
        """Refuse a roster that the authority did not sign. A node that pins none accepts any."""
        if pinned_authority is not None and not (
            self.authority == pinned_authority
            and _is_signed_again(pinned_authority, self.signature, self.signed_part)
        ):
            raise RefusedError("the roster is not signed by the authority that the node pins")

    def admits(self, vehicle: bytes, certificate: bytes) -> bool:
        message = _CERTIFICATE_TAG + vehicle
        if vehicle in self.revoked:
            return False
        return not self.authority or _is_signed_again(self.authority, certificate, message)

    def to_json(self) -> str:
        fields: dict[str, Any] = {
            "format": FORMAT if self.serial else 1,
            "helpers": [key.hex() for key in self.helpers],
            "min_cohort": self.min_cohort,
            "authority": self.authority.hex(),
            "signature": self.signature.hex(),
        }
        if self.revoked:
            fields["revoked"] = [key.hex() for key in self.revoked]
        if self.serial:
            fields |= {"serial": self.serial, "makers": self.makers}
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            fields = json.loads(text)
            counts = fields["min_cohort"], fields["serial"] if fields["format"] == FORMAT else 0
            if fields["format"] not in (1, FORMAT) or not all(0 <= n < 2**32 for n in counts):
                raise ValueError
            helpers = tuple(map(bytes.fromhex, fields["helpers"]))
            authority, signature = map(bytes.fromhex, (fields["authority"], fields["signature"]))
            revoked = tuple(map(bytes.fromhex, fields.get("revoked", ())))
            (min_cohort, serial), makers = map(int, counts), tuple(fields.get("makers", ()))
            return cls(helpers, min_cohort, authority, signature, revoked, serial, makers)
        except (ValueError, KeyError, TypeError):
            raise RefusedError("the roster cannot be read") from None


@dataclass(frozen=True)
class Floor:
    """The weakest roster that a node accepts, whoever has signed it."""

    min_cohort: int = 0  # 0 until the node's owner or its first roster sets it
    min_helpers: int = 0  # likewise
    pinned: list[str] = field(default_factory=list)  # helpers' keys in hex, of which one must stay

    def check_sizes(self, roster: Roster) -> None:
        if roster.min_cohort < self.min_cohort:
            raise RefusedError(
                f"the roster's minimum cohort is {roster.min_cohort}, "
                f"and the node asks for at least {self.min_cohort}"
            )
        if len(roster.helpers) < self.min_helpers:
            raise RefusedError(
                f"the roster has {len(roster.helpers)} helpers, "
                f"and the node asks for at least {self.min_helpers}"
            )


class Authority:
    """The signer of certificates and rosters. Its key is made in `vault` on first use."""

    def __init__(self, vault: Vault) -> None:
        self._vault, self._key = vault, _signing_key(vault, AUTHORITY_KEY)
        self.public_key = self._key.public_key().public_bytes_raw()

    def certify(self, vehicle: bytes) -> bytes:
        return self._key.sign(_CERTIFICATE_TAG + vehicle)

    def sign_roster(
        self,
        helpers: Sequence[bytes],
        min_cohort: int = DEFAULT_COHORT,
        revoked: Sequence[bytes] = (),
        makers: Sequence[Maker] = (),
        after: int = 0,
    ) -> Roster:
        """Sign a roster that supersedes all earlier ones.

        after: the serial of the roster in use, in case the vault was restored from a backup.
        """
        with self._vault.transaction() as entries:
            serial = 1 + max(after, int.from_bytes(entries.get(_LAST_SERIAL) or b""))
            entries[_LAST_SERIAL] = serial.to_bytes(4)
        roster = Roster(tuple(helpers), min_cohort, self.public_key, serial=serial)
        roster = replace(roster, revoked=tuple(revoked), makers=tuple(makers))
        return replace(roster, signature=self._key.sign(roster.signed_part))


def vehicle_key(vault: Vault) -> bytes:
    """Return the public signing key. The private one is made on first use, and never leaves."""
    return _signing_key(vault, VEHICLE_KEY).public_key().public_bytes_raw()


def signer(vault: Vault) -> Callable[[bytes], bytes]:
    return _signing_key(vault, VEHICLE_KEY).sign


def helper_key(vault: Vault) -> bytes:
    with vault.transaction() as entries:
        return _public_helper_key(_secret(entries, HELPER_KEY))


def pin(vault: Vault, authority: bytes, certificate: bytes = UNSIGNED) -> None:
    """Accept only this authority's rosters, and forget what was known of another's."""
    with vault.transaction() as entries:
        if entries.get(PINNED_AUTHORITY) not in (None, authority):
            entries[_NEWEST_ROSTER] = entries[_REVOCATIONS] = b""
            _write_floor(entries, replace(_read_floor(entries), pinned=[]))
        entries[PINNED_AUTHORITY], entries[CERTIFICATE] = authority, certificate


def set_floor(vault: Vault, min_cohort: int | None = None, min_helpers: int | None = None) -> None:
    """Refuse rosters with a smaller minimum cohort, or with fewer helpers.

    A number that is never set is that of the first roster which the node accepts.
    """
    if min_cohort is not None and min_cohort < MIN_COHORT:
        raise InputError(f"min_cohort is {min_cohort}, but must be at least {MIN_COHORT}.")
    if min_helpers is not None and not MIN_HELPERS <= min_helpers <= MAX_HELPERS:
        raise InputError(
            f"min_helpers is {min_helpers}, but must be {MIN_HELPERS} to {MAX_HELPERS}."
        )
    with vault.transaction() as entries:
        old = _read_floor(entries)
        new = Floor(min_cohort or old.min_cohort, min_helpers or old.min_helpers, old.pinned)
        if new != old:
            _write_floor(entries, new)


def pin_helpers(vault: Vault, helpers: Sequence[bytes]) -> None:
    """Refuse rosters that keep none of these helpers, which replace those pinned before."""
    if not helpers or any(len(key) != KEY_BYTES for key in helpers):
        raise InputError("pin_helpers needs at least one public key, as in `roster.helpers`.")
    with vault.transaction() as entries:
        _write_floor(entries, replace(_read_floor(entries), pinned=[k.hex() for k in helpers]))


def helpers_to_pin(roster: Roster) -> tuple[bytes, ...]:
    """Leave out the operator's own helpers, or it could keep one and drop all the others."""
    return roster.independent_helpers or roster.helpers


def floor_of(vault: Vault) -> Floor:
    with vault.transaction() as entries:
        return _read_floor(entries)


def newest_roster(vault: Vault) -> Roster | None:
    """Return the newest signed roster that the node has seen, whether it accepted it or not."""
    with vault.transaction() as entries:
        stored = entries.get(_NEWEST_ROSTER)
    return Roster.from_json(stored.decode()) if stored else None


def take_certificate(vault: Vault, certificate: bytes) -> None:
    """Store the certificate, if the pinned authority has signed it for this node's key."""
    message = _CERTIFICATE_TAG + vehicle_key(vault)
    with vault.transaction() as entries:
        if is_signed(entries.get(PINNED_AUTHORITY) or b"", certificate, message):
            entries[CERTIFICATE] = certificate


def accept(vault: Vault, roster: Roster) -> None:
    """Refuse a roster unless it is signed, is the newest that the node knows, and meets its floor.

    The first roster that a node accepts fills in whatever its owner has left open of the floor.
    """
    note_roster(vault, roster)  # stored even if it is refused below: older ones are void anyway
    with vault.transaction() as entries:
        floor = _read_floor(entries)
        floor.check_sizes(roster)
        trusted = set(map(bytes.fromhex, floor.pinned))
        if (secret := entries.get(HELPER_KEY)) is not None:  # a helper also trusts itself
            trusted.add(_public_helper_key(secret))
        if floor.pinned and trusted.isdisjoint(roster.helpers):
            raise RefusedError("the roster keeps no helper that the node's owner has agreed to")
        # Relayed helpers are appointed anew for each run, so there are none to pin.
        first = helpers_to_pin(roster) if entries.get(PINNED_AUTHORITY) is not None else ()
        filled = Floor(
            floor.min_cohort or roster.min_cohort,
            floor.min_helpers or len(roster.helpers),
            floor.pinned or [key.hex() for key in first],
        )
        if filled != floor:
            _write_floor(entries, filled)


def note_roster(vault: Vault, roster: Roster) -> None:
    """Remember the roster as the newest. Raises if it is not signed, or is not the newest."""
    text = roster.to_json().encode()
    with vault.transaction() as entries:
        roster.check(authority := entries.get(PINNED_AUTHORITY))
        stored = entries.get(_NEWEST_ROSTER)
        if authority is None or stored == text:  # anyone could give a relayed roster any serial
            return
        if len(roster.revoked) < int.from_bytes(entries.get(_REVOCATIONS) or b""):
            raise RefusedError("the roster is older than a revocation that the node knows of")
        newest = Roster.from_json(stored.decode()) if stored else roster
        # Rosters of format 1 all have serial 0, so among them the minimum may only rise.
        if (roster.serial, roster.min_cohort) < (newest.serial, newest.min_cohort):
            raise RefusedError("the roster is older than one that the node has seen")
        entries[_NEWEST_ROSTER], entries[_REVOCATIONS] = text, len(roster.revoked).to_bytes(4)


def _signing_key(vault: Vault, name: str) -> Ed25519PrivateKey:
    with vault.transaction() as entries:
        return Ed25519PrivateKey.from_private_bytes(_secret(entries, name))


def _public_helper_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def _read_floor(entries: Entries) -> Floor:
    return Floor(**json.loads(entries.get(_FLOOR) or "{}"))


def _write_floor(entries: Entries, floor: Floor) -> None:
    entries[_FLOOR] = json.dumps(asdict(floor)).encode()


def _secret(entries: Entries, name: str) -> bytes:
    if (secret := entries.get(name)) is None:
        secret = entries[name] = os.urandom(KEY_BYTES)  # any 32 bytes are a key on either curve
    return secret
