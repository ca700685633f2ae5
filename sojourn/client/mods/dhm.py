"""The mod that scores an update for the DHM strategy."""

import contextlib
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from sojourn.errors import BadReplyError
from sojourn.protocol import records
from sojourn.protocol.fleet import config_of
from sojourn.protocol.records import is_training, metrics_of
from sojourn.protocol.weighting import HeterogeneityMeasure
from sojourn.protocol.weights import Received


def dhm_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Turn the reply's `label-counts` and `performance` (0 to 1), if any, into a `dhm-score`.

    Neither of the two leaves the node.
    """
    measure = HeterogeneityMeasure.from_config(config_of(message))
    received = Received.of(message) if measure and is_training(message) else None
    reply = call_next(message, context)
    if reply.has_error() or not is_training(message):
        return reply
    metrics: Any = metrics_of(reply)
    counts, performance = (
        metrics.pop(key, None) for key in (records.LABEL_COUNTS, records.PERFORMANCE)
    )
    if measure and received:
        with contextlib.suppress(BadReplyError):  # whoever reads the update next says what is wrong
            norm = float(np.linalg.norm(received.change_in(reply).parameters))
            metrics[records.DHM_SCORE] = measure.score(norm, counts, performance)
    return reply
