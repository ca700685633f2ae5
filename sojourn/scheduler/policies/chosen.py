"""The user's own choice of nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sojourn.scheduler.offer import Offer, Plan


@dataclass
class Chosen:
    """`choose(server_round, free_node_ids)` names the nodes to train, the most wanted first."""

    choose: Callable[[int, list[int]], Iterable[int]]
    over_selection: float | None = 1.0

    def schedule(self, offer: Offer) -> Plan:
        rows = {node: row for row, node in enumerate(offer.vehicles.node_id.tolist())}
        wanted = [
            rows[node] for node in self.choose(offer.server_round, list(rows)) if node in rows
        ]
        return Plan(np.array(wanted, np.int64), offer.window_s())
