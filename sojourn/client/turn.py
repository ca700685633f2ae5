"""One node's turn, whatever its task."""

import random as global_random

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client import process
from sojourn.client.loaded import workload_of
from sojourn.client.workload import needs_secret_noise
from sojourn.numerics import stream
from sojourn.protocol import records
from sojourn.protocol.fleet import config_of
from sojourn.protocol.records import arrays_of
from sojourn.tasks.prepared import load_arrays, to_arrays


def privacy_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    return workload_of(context.run_config).protect(message, context, call_next)


def train(message: Message, context: Context) -> Message:
    workload, node = workload_of(context.run_config), int(context.node_config["partition-id"])
    random = stream(workload.config.seed, "training", node, _next_turn(message, context))
    if needs_secret_noise(workload.config, context):
        # With known dropout or augmentation, one more record would shift every other's draw.
        random = np.random.default_rng()
        np.random.seed()  # noqa: NPY002
        global_random.seed()
    process.prepare(workload.device, int(random.integers(2**32)))
    load_arrays(workload.model, arrays_of(message))
    metrics = MetricRecord(workload.train(message, context, random))
    content = RecordDict({records.ARRAYS: to_arrays(workload.model), records.METRICS: metrics})
    return Message(content, reply_to=message)


def _next_turn(message: Message, context: Context) -> int:
    """An update that is asked for again keeps its number, so that it comes out the same."""
    config, last = config_of(message), context.state.get("turns", ConfigRecord({"count": 0}))
    server_round = config.get(records.SERVER_ROUND, 0)
    repeats = records.REPEATED in config and last.get("round") == server_round
    turn = int(str(last["count"])) + (not repeats)
    context.state["turns"] = ConfigRecord({"count": turn, "round": server_round})
    return turn
