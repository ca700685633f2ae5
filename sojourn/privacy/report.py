"""A vehicle's single upload: its masked vector, and a signed header with a seed per helper.

Additive sharing with seed-expanded shares, in the style of DAP and Prio3 without their validity
proofs. It has not been audited.
"""

import os
import struct
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from sojourn.errors import RefusedError
from sojourn.privacy.encoding import Words
from sojourn.privacy.keys import SIGNATURE_BYTES, Roster, is_signed
from sojourn.privacy.noise import keystream

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
SEED_BYTES = 32
SEALED_BYTES = 32 + SEED_BYTES + 16  # the encapsulated key, the seed and its tag
_MAGIC = b"SJR1"
_FIXED = struct.Struct("4s32s32s64s32s")
_BLOCK_WORDS = 1 << 15
_ZEROS = memoryview(bytes(4 * _BLOCK_WORDS))


def digest(*parts: bytes | memoryview) -> bytes:
    """SHA-256 over the parts, each with its length, so that no two lists collide."""
    state = hashes.Hash(hashes.SHA256())
    for part in parts:
        state.update(len(part).to_bytes(8))
        state.update(part)
    return state.finalize()


def add_mask(total: Words, seed: bytes) -> None:
    stream = keystream(seed)
    for start in range(0, len(total), _BLOCK_WORDS):
        block = total[start : start + _BLOCK_WORDS]
        block += np.frombuffer(stream.update(_ZEROS[: block.nbytes]), "<u4")


def seal_info(context: bytes, vehicle: bytes, roster: Roster | None) -> bytes:
    """A seed opens only for this round, this model, this vehicle and this roster.

    A helper cannot read the context, and could else be shown a roster with a lower minimum.
    """
    return _MAGIC + context + vehicle + (digest(roster.to_json().encode()) if roster else b"")


@dataclass(frozen=True)
class Header:
    context: bytes  # the digest of all that a batch's reports must have in common
    vehicle: bytes
    certificate: bytes
    vector_digest: bytes
    sealed_seeds: tuple[bytes, ...]  # in the roster's order
    signature: bytes = b""

    @staticmethod
    def size(helpers: int) -> int:
        return _FIXED.size + helpers * SEALED_BYTES + SIGNATURE_BYTES

    @classmethod
    def parse(cls, raw: object, helpers: int) -> Self:
        if not (isinstance(raw, bytes) and len(raw) == cls.size(helpers) and raw[:4] == _MAGIC):
            raise RefusedError("its report is malformed")
        _, context, vehicle, certificate, vector_digest = _FIXED.unpack_from(raw)
        starts = range(_FIXED.size, len(raw) - SIGNATURE_BYTES, SEALED_BYTES)
        seeds = tuple(raw[start : start + SEALED_BYTES] for start in starts)
        return cls(context, vehicle, certificate, vector_digest, seeds, raw[-SIGNATURE_BYTES:])

    def to_bytes(self) -> bytes:
        fixed = _FIXED.pack(
            _MAGIC, self.context, self.vehicle, self.certificate, self.vector_digest
        )
        return fixed + b"".join(self.sealed_seeds) + self.signature

    def check(self, context: bytes, roster: Roster) -> None:
        if self.context != context:
            raise RefusedError("its report is for another run, round or model")
        if not roster.admits(self.vehicle, self.certificate):
            raise RefusedError("its key is not certified, or is revoked")
        if not is_signed(self.vehicle, self.signature, self.to_bytes()[:-SIGNATURE_BYTES]):
            raise RefusedError("its report's signature is wrong")


def mask(
    vector: Words, context: bytes, roster: Roster, secret: bytes, certificate: bytes
) -> Header:
    """Mask the vector in place, and return the header that goes with it."""
    key = Ed25519PrivateKey.from_private_bytes(secret)
    vehicle, sealed = key.public_key().public_bytes_raw(), []
    for helper in roster.helpers:
        seed = os.urandom(SEED_BYTES)
        add_mask(vector, seed)
        recipient = X25519PublicKey.from_public_bytes(helper)
        sealed.append(SUITE.encrypt(seed, recipient, seal_info(context, vehicle, roster)))
    unsigned = Header(context, vehicle, certificate, digest(vector.data.cast("B")), tuple(sealed))
    return replace(unsigned, signature=key.sign(unsigned.to_bytes()))
