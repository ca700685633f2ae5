"""The server's side: reports are checked one by one, and summed as they come."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from sojourn.errors import RefusedError
from sojourn.privacy.encoding import Decoded, Encoding, Width, Words
from sojourn.privacy.keys import Roster
from sojourn.privacy.report import Header, check_batch, digest


@dataclass
class Batch:
    context: bytes
    encoding: Encoding
    roster: Roster
    headers: list[bytes] = field(default_factory=list)
    total: Words = field(default_factory=lambda: np.zeros(0, np.uint32))
    vehicles: set[bytes] = field(default_factory=set)  # also of the reports opened before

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
        """Raises RefusedError, and then the batch is as it was."""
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
        """Raises RefusedError where the helpers would, because a few reports stand out."""
        headers = [Header.parse(raw, len(self.roster.helpers)) for raw in self.headers]
        check_batch(headers, self.roster.min_cohort, simulated=True)

    def open(self, mask_sums: Iterable[Words]) -> Decoded:
        """Take out what has been added. Later reports make a batch of their own."""
        total, self.total, self.headers = self.total, np.zeros_like(self.total), []
        for mask_sum in mask_sums:
            if mask_sum.dtype != np.uint32 or mask_sum.shape != total.shape:
                raise RefusedError("a helper's answer has the wrong shape")
            total -= mask_sum
        return self.encoding.decode(total)
