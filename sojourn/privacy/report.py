"""A vehicle's single upload: its masked vector, and a signed header with a seed per helper.

Additive sharing with seed-expanded shares, in the style of DAP and Prio3 without their validity
proofs. It has not been audited.
"""

import math
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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
_TRAINING = struct.Struct("<32sdd??")
MAX_DOMINANCE = 2.0  # see `check_alike`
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


class Training(NamedTuple):
    """How a vehicle came by its update, as far as the server had a say in it."""

    settings: bytes = bytes(32)  # the digest of all that it was given, but for its assignment
    steps: float = 1.0  # under FedNova, divided by their work as the update is
    alpha: float = 1.0
    finished: bool = True  # its assignment did not cut it short
    capped: bool = False  # it applied less α than the round's rule asks for


def check_alike(trainings: Sequence[Training], min_cohort: int) -> None:
    """Raises RefusedError if what the server gave these vehicles lets a few stand out of the sum.

    All must have had the same settings. And with work measured as steps·α, for each k up to half
    the minimum cohort, the mean of the k largest must be less than `MAX_DOMINANCE` times the sum
    of all the others. A vehicle that finished was not held back by the server, so a batch also
    passes if this holds with each such vehicle counted at the batch's most steps.
    """
    if len({each.settings for each in trainings}) > 1:
        raise RefusedError("its vehicles were given different settings")

    def is_even(works: Iterable[float]) -> bool:
        ranked, few = sorted(works, reverse=True), range(1, min_cohort // 2 + 1)
        return all(sum(ranked[:k]) / k < MAX_DOMINANCE * sum(ranked[k:]) for k in few)

    most = max(each.steps for each in trainings)
    done = (each.alpha * each.steps for each in trainings)
    allowed = (each.alpha * (most if each.finished else each.steps) for each in trainings)
    if not (is_even(done) or is_even(allowed)):
        raise RefusedError("the steps and α of a few vehicles would make them stand out of the sum")


@dataclass(frozen=True)
class Header:
    context: bytes  # the digest of all that a batch's reports must have in common
    vehicle: bytes
    certificate: bytes
    vector_digest: bytes
    sealed_seeds: tuple[bytes, ...]  # in the roster's order
    raw_training: bytes  # empty in the reports that a checkpoint of version 0.2 holds
    signature: bytes = b""

    @staticmethod
    def size(helpers: int) -> int:
        return _FIXED.size + helpers * SEALED_BYTES + _TRAINING.size + SIGNATURE_BYTES

    @classmethod
    def parse(cls, raw: object, helpers: int) -> Self:
        sizes = cls.size(helpers), cls.size(helpers) - _TRAINING.size
        if not (isinstance(raw, bytes) and len(raw) in sizes and raw[:4] == _MAGIC):
            raise RefusedError("its report is malformed")
        _, context, vehicle, certificate, vector_digest = _FIXED.unpack_from(raw)
        starts = range(_FIXED.size, _FIXED.size + helpers * SEALED_BYTES, SEALED_BYTES)
        seeds = tuple(raw[start : start + SEALED_BYTES] for start in starts)
        training, signature = raw[starts.stop : -SIGNATURE_BYTES], raw[-SIGNATURE_BYTES:]
        return cls(context, vehicle, certificate, vector_digest, seeds, training, signature)

    @property
    def training(self) -> Training:
        if not self.raw_training:
            raise RefusedError("its report does not say how it was trained: upgrade the vehicle")
        training = Training(*_TRAINING.unpack(self.raw_training))
        if not (0 < training.steps < math.inf and 1 <= training.alpha < math.inf):
            raise RefusedError("its report's steps or α are out of range")
        return training

    def to_bytes(self) -> bytes:
        fixed = _FIXED.pack(
            _MAGIC, self.context, self.vehicle, self.certificate, self.vector_digest
        )
        return fixed + b"".join(self.sealed_seeds) + self.raw_training + self.signature

    def check(self, context: bytes, roster: Roster) -> None:
        if self.context != context:
            raise RefusedError("its report is for another run, round or model")
        if not roster.admits(self.vehicle, self.certificate):
            raise RefusedError("its key is not certified, or is revoked")
        if not is_signed(self.vehicle, self.signature, self.to_bytes()[:-SIGNATURE_BYTES]):
            raise RefusedError("its report's signature is wrong")


def check_batch(headers: Sequence[Header], min_cohort: int, simulated: bool) -> None:
    """As `check_alike`. Only a simulation may hold reports that do not say how they trained."""
    if not simulated or all(header.raw_training for header in headers):
        check_alike([header.training for header in headers], min_cohort)


def mask(
    vector: Words,
    context: bytes,
    roster: Roster,
    secret: bytes,
    certificate: bytes,
    training: Training = Training(),  # noqa: B008
) -> Header:
    """Mask the vector in place, and return the header that goes with it."""
    key = Ed25519PrivateKey.from_private_bytes(secret)
    vehicle, sealed = key.public_key().public_bytes_raw(), []
    for helper in roster.helpers:
        seed = os.urandom(SEED_BYTES)
        add_mask(vector, seed)
        recipient = X25519PublicKey.from_public_bytes(helper)
        sealed.append(SUITE.encrypt(seed, recipient, seal_info(context, vehicle, roster)))
    masked, how = digest(vector.data.cast("B")), _TRAINING.pack(*training)
    unsigned = Header(context, vehicle, certificate, masked, tuple(sealed), how)
    return replace(unsigned, signature=key.sign(unsigned.to_bytes()))
