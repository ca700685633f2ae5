"""The user's own choice of nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sojourn.scheduler.offer import Choice, Offer


@dataclass
class Chosen:
    """`choose(server_round, free_node_ids)` names the nodes to train, the most wanted first."""

    choose: Callable[[int, list[int]], Iterable[int]]
    over_selects: bool = False

    def schedule(self, offer: Offer) -> list[Choice]:
        rows = {node: row for row, node in enumerate(offer.vehicles.node_id.tolist())}
        wanted = dict.fromkeys(self.choose(offer.server_round, list(rows)))
        return offer.fill((rows[node] for node in wanted if node in rows), offer.window_s())
