"""A helper's one duty: the sum of its masks for a whole batch, and never for a part of one."""

import contextlib
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sojourn.errors import RefusedError
from sojourn.privacy import keys
from sojourn.privacy.encoding import Words
from sojourn.privacy.keys import KEY_BYTES, Roster
from sojourn.privacy.report import SUITE, Header, add_mask, check_batch, digest, seal_info
from sojourn.privacy.vault import Vault

MAX_SLOTS = 2**30


def open_batch(
    vault: Vault, roster: Roster, context: bytes, raw_headers: Sequence[object], slots: int
) -> Words:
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
    _record(vault, context, headers)
    total = np.zeros(slots, np.uint32)
    for seed in seeds:
        add_mask(total, seed)
    return total


def _unseal(key: X25519PrivateKey, index: int, header: Header, roster: Roster) -> bytes:
    # A checkpoint with a roster of format 1 may hold reports whose seals name no roster.
    for named in (roster,) if roster.serial else (roster, None):
        with contextlib.suppress(InvalidTag, ValueError):
            info = seal_info(header.context, header.vehicle, named)
            return SUITE.decrypt(header.sealed_seeds[index], key, info)
    raise RefusedError("a seed does not open")


def _record(vault: Vault, context: bytes, headers: list[Header]) -> None:
    """Batches that overlap would give away their difference. The same one may be asked again."""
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
