"""An asynchronous rule that trusts fast vehicles and stale updates less.

sojourn run --set strategy.name=examples/extending/speed_rule.py:SlowAndFresh \
    --set secure-aggregation.enabled=false --set traffic.source=highway
"""

from collections.abc import Sequence

import numpy as np
from sojourn.strategies import Rule, Update

HALF_WEIGHT_MPS = 30.0  # a camera this fast blurs, so its update counts half


class SlowAndFresh(Rule):
    default_buffer_size = 10  # the model changes on every tenth update, while others work on

    def change(self, updates: Sequence[Update]) -> np.ndarray:
        weights = [
            update.examples / (1 + update.speed_mps / HALF_WEIGHT_MPS) / (1 + update.staleness)
            for update in updates
        ]
        return np.average([update.delta for update in updates], axis=0, weights=weights)
