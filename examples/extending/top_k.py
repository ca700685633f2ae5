# Top-k uploads with error feedback (Stich et al., 2018): a vehicle sends the largest twentieth of
# its change, and adds the rest to its next one. This also runs under differential privacy.
#
#   sojourn run --set compression.name=examples/extending/top_k.py:TopK \
#     --set secure-aggregation.enabled=false

import math

import numpy as np


class TopK:
    share = 0.05

    def encode(self, change, state):
        change = change + state.get("unsent", 0)
        count = math.ceil(self.share * len(change))
        indices = np.argpartition(np.abs(change), -count)[-count:]
        values = change[indices]
        change[indices] = 0
        state["unsent"] = change
        return {"indices": indices.astype(np.uint32), "values": values}

    def decode(self, arrays, size):
        change = np.zeros(size, arrays["values"].dtype)
        change[arrays["indices"]] = arrays["values"]
        return change
