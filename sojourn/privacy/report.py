"""Masked reports, on their way from a vehicle through the server's batch to the helpers.

A vehicle adds a mask for each helper, and seals each mask's seed to its helper (`mask`). The server
sums the masked vectors (`Batch`). Each helper gives it the sum of its own masks, for a whole batch
and never for a part of one (`open_batch`).

This is additive sharing with seed-expanded shares, in the style of DAP and Prio3 but without their
validity proofs. It has not been audited.
"""

import contextlib
import math
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cryptography
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.encoding import Decoded, Encoding, Width, Words
from sojourn.privacy.keys import KEY_BYTES, SIGNATURE_BYTES, Roster, is_signed
from sojourn.privacy.ledger import keystream
from sojourn.privacy.vault import Vault

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.hpke import Suite

SEED_BYTES = 32
SEALED_BYTES = 32 + SEED_BYTES + 16  # the encapsulated key, the seed and its tag
_MAGIC = b"SJR1"
_FIXED = struct.Struct("4s32s32s64s32s")
_TRAINING = struct.Struct("<32sdd??")
MAX_DOMINANCE = 2.0  # see `check_batch`
MAX_SLOTS = 2**30
_BLOCK_WORDS = 1 << 15
_ZEROS = memoryview(bytes(4 * _BLOCK_WORDS))


@cache
def hpke_suite() -> "Suite":
    """Return the scheme that seals a seed for a helper."""
    try:
        from cryptography.hazmat.primitives import hpke
    except ImportError:
        raise InputError(
            f"Secure aggregation needs cryptography 47 or later, but {cryptography.__version__} is "
            "installed. Upgrade to Flower 1.40 or later, which brings it, or go without masks."
        ) from None
    return hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def digest(*parts: bytes | memoryview) -> bytes:
    """Hash the parts with SHA-256, each with its length, so that no two lists collide."""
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
    """Return what binds a sealed seed to one round, one model, one vehicle and one roster.

    A helper cannot read the context, and could otherwise be shown a roster with a lower minimum.
    """
    return _MAGIC + context + vehicle + (digest(roster.to_json().encode()) if roster else b"")


class Training(NamedTuple):
    """The facts about a local update that the server could influence."""

    settings: bytes = bytes(32)  # the digest of all that it was told, except its assignment
    steps: float = 1.0  # under FedNova, divided by their work as the update is
    alpha: float = 1.0
    finished: bool = True  # its assignment did not cut it short
    capped: bool = False  # it applied less α than the round's rule asks for


@dataclass(frozen=True)
class Header:
    """The signed part of a report, which is all that a helper gets to see."""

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
    """Refuse a batch in which the server's instructions let a few vehicles stand out of the sum.

    All must have had the same settings. And with work measured as steps·α, for each k up to half
    the minimum cohort, the mean of the k largest must be less than `MAX_DOMINANCE` times the sum
    of all the others. A vehicle that finished was not held back by the server, so a batch also
    passes if this holds with each such vehicle counted at the batch's most steps.
    """
    if simulated and not all(header.raw_training for header in headers):
        return  # the reports come from an old checkpoint, and do not say how they were trained
    trainings = [header.training for header in headers]
    if len({each.settings for each in trainings}) > 1:
        raise RefusedError("its vehicles were given different settings")

    def is_even(works: Iterable[float]) -> bool:
        ranked, few = sorted(works, reverse=True), range(1, min_cohort // 2 + 1)
        return all(sum(ranked[:k]) / k < MAX_DOMINANCE * sum(ranked[k:]) for k in few)

    max_steps = max(each.steps for each in trainings)
    done = (each.alpha * each.steps for each in trainings)
    allowed = (each.alpha * (max_steps if each.finished else each.steps) for each in trainings)
    if not (is_even(done) or is_even(allowed)):
        raise RefusedError("the steps and α of a few vehicles would make them stand out of the sum")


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
        sealed.append(hpke_suite().encrypt(seed, recipient, seal_info(context, vehicle, roster)))
    masked, how = digest(vector.data.cast("B")), _TRAINING.pack(*training)
    unsigned = Header(context, vehicle, certificate, masked, tuple(sealed), how)
    return replace(unsigned, signature=key.sign(unsigned.to_bytes()))


@dataclass
class Batch:
    """The server's running sum of reports, each of which is checked as it arrives."""

    context: bytes
    encoding: Encoding
    roster: Roster
    headers: list[bytes] = field(default_factory=list)
    total: Words = field(default_factory=lambda: np.zeros(0, np.uint32))
    vehicles: set[bytes] = field(default_factory=set)  # including those already opened

    def __post_init__(self) -> None:
        if not len(self.total):
            self.total = np.zeros(self.encoding.slots, np.uint32)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"encoding": asdict(self.encoding), "roster": vars(self.roster)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        width = Width(**state["encoding"].get("width", {}))
        encoding = Encoding(**state["encoding"] | {"width": width})
        state = state | {"encoding": encoding, "roster": Roster(**state["roster"])}
        return cls(**state)

    def add(self, raw_header: object, vector: Words) -> None:
        """Add a report, or raise RefusedError and leave the batch as it was."""
        header = Header.parse(raw_header, len(self.roster.helpers))
        header.check(self.context, self.roster)
        if vector.dtype != np.uint32 or vector.shape != self.total.shape:
            raise RefusedError("its masked vector has the wrong shape")
        if digest(vector.data.cast("B")) != header.vector_digest:
            raise RefusedError("its masked vector is not the one that it signed")
        if header.vehicle in self.vehicles:
            raise RefusedError("its vehicle has already reported")
        if len(self.headers) == self.encoding.largest_batch:
            raise RefusedError("the batch is full")
        self.vehicles.add(header.vehicle)
        self.headers.append(header.to_bytes())
        self.total += vector

    def check(self) -> None:
        """Refuse the batch if the helpers would, because a few reports stand out."""
        headers = [Header.parse(raw, len(self.roster.helpers)) for raw in self.headers]
        check_batch(headers, self.roster.min_cohort, simulated=True)

    def open(self, mask_sums: Iterable[Words]) -> Decoded:
        """Unmask the sum and empty the batch. Later reports make a batch of their own."""
        total, self.total, self.headers = self.total, np.zeros_like(self.total), []
        for mask_sum in mask_sums:
            if mask_sum.dtype != np.uint32 or mask_sum.shape != total.shape:
                raise RefusedError("a helper's answer has the wrong shape")
            total -= mask_sum
        return self.encoding.decode(total)


def open_batch(
    vault: Vault, roster: Roster, context: bytes, raw_headers: Sequence[object], slots: int
) -> Words:
    """Check a batch as a helper, record it, and return the sum of this helper's masks."""
    with vault.transaction() as entries:
        secret = entries.get(keys.HELPER_KEY)
    keys.accept(vault, roster)
    key = X25519PrivateKey.from_private_bytes(secret) if secret else None
    if key is None or (public := key.public_key().public_bytes_raw()) not in roster.helpers:
        raise RefusedError("the node is not a helper on this roster")
    if not 0 < slots <= MAX_SLOTS:
        raise RefusedError("the vector's length is out of range")

    headers = [Header.parse(raw, len(roster.helpers)) for raw in raw_headers]
    if len({header.vehicle for header in headers}) < max(len(headers), roster.min_cohort):
        raise RefusedError("the batch repeats a vehicle, or has too few")
    for header in headers:
        header.check(context, roster)
    seeds = [_unseal(key, roster.helpers.index(public), header, roster) for header in headers]

    check_batch(headers, roster.min_cohort, simulated=not vault.durable)
    _record_opened(vault, context, headers)
    total = np.zeros(slots, np.uint32)
    for seed in seeds:
        add_mask(total, seed)
    return total


def _unseal(key: X25519PrivateKey, index: int, header: Header, roster: Roster) -> bytes:
    suite = hpke_suite()
    # A checkpoint with a roster of format 1 may hold reports whose seals name no roster.
    for named in (roster,) if roster.serial else (roster, None):
        with contextlib.suppress(InvalidTag, ValueError):
            info = seal_info(header.context, header.vehicle, named)
            return suite.decrypt(header.sealed_seeds[index], key, info)
    raise RefusedError("a seed does not open")


def _record_opened(vault: Vault, context: bytes, headers: list[Header]) -> None:
    """Refuse a batch that overlaps another, whose difference it would reveal. A repeat is fine."""
    batch = digest(*sorted(header.to_bytes() for header in headers))
    name = f"opened/{context.hex()}"
    with vault.transaction() as entries:
        journal = entries.get(name) or b""  # pairs of a vehicle and the batch that it was in
        opened = {
            journal[at : at + KEY_BYTES]: journal[at + KEY_BYTES : at + 2 * KEY_BYTES]
            for at in range(0, len(journal), 2 * KEY_BYTES)
        }
        if any(opened.setdefault(header.vehicle, batch) != batch for header in headers):
            raise RefusedError("the batch overlaps one that was opened before")
        entries[name] = b"".join(vehicle + its_batch for vehicle, its_batch in opened.items())
