"""Who is who: an offline authority, its roster of helpers, and each node's own key."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sojourn.errors import RefusedError
from sojourn.privacy.vault import Entries, Vault

FORMAT = 1
LEAST_HELPERS, MOST_HELPERS = 2, 16
LEAST_COHORT, DEFAULT_COHORT = 3, 5
KEY_BYTES, SIGNATURE_BYTES = 32, 64
UNSIGNED = bytes(SIGNATURE_BYTES)
_CERTIFICATE_TAG, _ROSTER_TAG = b"sojourn vehicle 1:", b"sojourn roster 1:"
_REVOKING_TAG = b"sojourn revoking 1:"

# The names of a vault's entries.
VEHICLE_KEY, HELPER_KEY, AUTHORITY_KEY = "vehicle-key", "helper-key", "authority-key"
PINNED_AUTHORITY, CERTIFICATE = "pinned-authority", "certificate"
_REVOCATIONS = "revocations"


def is_signed(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


# Certificates and rosters come again in every round.
_is_signed_again = lru_cache(maxsize=4096)(is_signed)


@dataclass(frozen=True)
class Roster:
    """The helpers' public keys and the minimum cohort. Without an authority it is only relayed."""

    helpers: tuple[bytes, ...]
    min_cohort: int = DEFAULT_COHORT
    authority: bytes = b""
    signature: bytes = UNSIGNED
    revoked: tuple[bytes, ...] = ()  # signing keys. The list only grows, so it also dates a roster

    def __post_init__(self) -> None:
        distinct = {key for key in self.helpers if len(key) == KEY_BYTES}
        if not LEAST_HELPERS <= len(distinct) == len(self.helpers) <= MOST_HELPERS:
            raise RefusedError(f"a roster needs {LEAST_HELPERS} to {MOST_HELPERS} distinct helpers")
        if any(len(key) != KEY_BYTES for key in self.revoked):
            raise RefusedError("a revoked key has the wrong length")
        if self.min_cohort < LEAST_COHORT:
            raise RefusedError(f"the minimum cohort is never below {LEAST_COHORT}")

    @property
    def signed_part(self) -> bytes:
        part = _ROSTER_TAG + self.min_cohort.to_bytes(4) + b"".join(self.helpers)
        if self.revoked:
            return _REVOKING_TAG + len(self.revoked).to_bytes(4) + b"".join(self.revoked) + part
        return part

    def check(self, pinned_authority: bytes | None) -> None:
        """A node that pins no authority has opted in to relayed keys."""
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
        fields = {
            "format": FORMAT,
            "helpers": [key.hex() for key in self.helpers],
            "min_cohort": self.min_cohort,
            "authority": self.authority.hex(),
            "signature": self.signature.hex(),
        }
        revoked = {"revoked": [key.hex() for key in self.revoked]} if self.revoked else {}
        return json.dumps(fields | revoked)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] != FORMAT or not 0 <= fields["min_cohort"] < 2**32:
                raise ValueError
            helpers = tuple(map(bytes.fromhex, fields["helpers"]))
            authority, signature = map(bytes.fromhex, (fields["authority"], fields["signature"]))
            revoked = tuple(map(bytes.fromhex, fields.get("revoked", ())))
            return cls(helpers, int(fields["min_cohort"]), authority, signature, revoked)
        except (ValueError, KeyError, TypeError):
            raise RefusedError("the roster cannot be read") from None


class Authority:
    """It sees only public keys. Its own is made in `vault` on first use."""

    def __init__(self, vault: Vault) -> None:
        with vault.transaction() as entries:
            self._key = Ed25519PrivateKey.from_private_bytes(_secret(entries, AUTHORITY_KEY))
        self.public_key = self._key.public_key().public_bytes_raw()

    def certify(self, vehicle: bytes) -> bytes:
        return self._key.sign(_CERTIFICATE_TAG + vehicle)

    def sign_roster(
        self,
        helpers: Sequence[bytes],
        min_cohort: int = DEFAULT_COHORT,
        revoked: Sequence[bytes] = (),
    ) -> Roster:
        roster = Roster(tuple(helpers), min_cohort, self.public_key, revoked=tuple(revoked))
        return replace(roster, signature=self._key.sign(roster.signed_part))


def vehicle_key(vault: Vault) -> bytes:
    """The vehicle's public key. The private one is made on first use, and stays in the vault."""
    with vault.transaction() as entries:
        key = Ed25519PrivateKey.from_private_bytes(_secret(entries, VEHICLE_KEY))
    return key.public_key().public_bytes_raw()


def helper_key(vault: Vault) -> bytes:
    with vault.transaction() as entries:
        key = X25519PrivateKey.from_private_bytes(_secret(entries, HELPER_KEY))
    return key.public_key().public_bytes_raw()


def pin(vault: Vault, authority: bytes, certificate: bytes = UNSIGNED) -> None:
    with vault.transaction() as entries:
        entries[PINNED_AUTHORITY], entries[CERTIFICATE] = authority, certificate


def signer(vault: Vault) -> Callable[[bytes], bytes]:
    with vault.transaction() as entries:
        return Ed25519PrivateKey.from_private_bytes(_secret(entries, VEHICLE_KEY)).sign


def take_certificate(vault: Vault, certificate: bytes) -> None:
    """Keep it, if the pinned authority has signed it for this node's key."""
    message = _CERTIFICATE_TAG + vehicle_key(vault)
    with vault.transaction() as entries:
        if is_signed(entries.get(PINNED_AUTHORITY) or b"", certificate, message):
            entries[CERTIFICATE] = certificate


def accept(vault: Vault, roster: Roster) -> None:
    """Raises unless the roster is signed, and no older than any that the node has seen."""
    with vault.transaction() as entries:
        roster.check(entries.get(PINNED_AUTHORITY))
        seen = int.from_bytes(entries.get(_REVOCATIONS) or b"")
        if len(roster.revoked) < seen:
            raise RefusedError("the roster is older than a revocation that the node knows of")
        if len(roster.revoked) > seen:
            entries[_REVOCATIONS] = len(roster.revoked).to_bytes(4)


def _secret(entries: Entries, name: str) -> bytes:
    if (secret := entries.get(name)) is None:
        secret = entries[name] = os.urandom(KEY_BYTES)  # any 32 bytes are a key on either curve
    return secret
