# A fifth of the fleet sends its change reversed and ten times as large. That ruins the mean, while
# the coordinate-wise median (Yin et al., 2018) still learns. Leave out strategy.name to see it.
#
#   sojourn run --set client.mods=examples/extending/poisoning.py:poison \
#     --set strategy.name=examples/extending/poisoning.py:Median \
#     --set privacy.enabled=false --set secure-aggregation.enabled=false

import numpy as np
from flwr.app import Array
from sojourn.strategies import Rule

BOOST = 10


def poison(message, context, call_next):
    """A Flower mod, which makes every fifth vehicle an attacker."""
    received = {name: array.numpy() for name, array in message.content["arrays"].items()}
    reply = call_next(message, context)
    if context.node_id % 5 == 0 and not reply.has_error():
        model = reply.content["arrays"]
        for name, before in received.items():
            poisoned = before - BOOST * (model[name].numpy() - before)
            model[name] = Array(np.asarray(poisoned))
    return reply


class Median(Rule):
    def change(self, updates):
        return np.median([update.delta for update in updates], axis=0)
