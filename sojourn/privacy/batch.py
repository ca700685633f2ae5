"""The server's side: reports are checked one by one, and summed as they come."""

from collections.abc import Iterable

import numpy as np

from sojourn.errors import RefusedError
from sojourn.privacy.encoding import Decoded, Encoding, Words
from sojourn.privacy.keys import Roster
from sojourn.privacy.report import Header, digest


class Batch:
    def __init__(self, context: bytes, encoding: Encoding, roster: Roster) -> None:
        self.context, self.encoding, self._roster = context, encoding, roster
        self.headers: list[bytes] = []
        self._total = np.zeros(encoding.slots, np.uint32)
        self._vehicles: set[bytes] = set()  # also of the reports that were opened before

    def add(self, raw_header: object, vector: Words) -> None:
        """Raises RefusedError, and then the batch is as it was."""
        header = Header.parse(raw_header, len(self._roster.helpers))
        header.check(self.context, self._roster)
        if vector.dtype != np.uint32 or vector.shape != self._total.shape:
            raise RefusedError("its masked vector has the wrong shape")
        if digest(vector.data.cast("B")) != header.vector_digest:
            raise RefusedError("its masked vector is not the one that it signed")
        if header.vehicle in self._vehicles:
            raise RefusedError("its vehicle has already reported")
        if len(self.headers) == self.encoding.largest_batch:
            raise RefusedError("the batch is full")
        self._vehicles.add(header.vehicle)
        self.headers.append(header.to_bytes())
        self._total += vector

    def open(self, mask_sums: Iterable[Words]) -> Decoded:
        """Take out what has been added. Later reports make a batch of their own."""
        total, self._total, self.headers = self._total, np.zeros_like(self._total), []
        for mask_sum in mask_sums:
            if mask_sum.dtype != np.uint32 or mask_sum.shape != total.shape:
                raise RefusedError("a helper's answer has the wrong shape")
            total -= mask_sum
        return self.encoding.decode(total)
