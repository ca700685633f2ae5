"""The client backend for someone else's ClientApp, in which each node is one vehicle.

Its work cannot be known in advance. So it is run first, and timed from what its reply says.
"""

import logging
import math
import re
import time
from collections.abc import Sequence

import numpy as np
from flwr.app import Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.protocol import records
from sojourn.protocol.fleet import UNLIMITED_STEPS
from sojourn.protocol.flower_internals import error_reply, nodes_by_registration
from sojourn.protocol.records import bits
from sojourn.simulation.backends.backend import Work, wait_for_nodes

EVALUATION_COST = 1 / 3  # of training: a forward pass without the backward one
SETTLE_S = 0.25
# Names of the data size, in order of trust. The first is Flower's, in both of its APIs.
_EXAMPLES_NAMES = (
    re.compile(records.EXAMPLES),
    re.compile(r"((num|n|number|of|total|train|training|local)-?)*(examples|samples)"),
    re.compile(r"(.*-)?(examples|samples|(data|dataset)-?(size|len))"),
)
_NO_DATA_SIZE = re.compile(r"(.*-)?(id|round|epoch|step|batch|batche|batch-size|seed|correct)s?")


class ExternalBackend:
    def __init__(self, grid: Grid, config: Config, stationary: int) -> None:
        self._grid = grid
        self._epochs = config.train.epochs if config.is_given("train.epochs") else 1
        size = config.fleet.size + stationary if config.is_given("fleet.size") else None
        count, seen = len(wait_for_nodes(grid, size or 1)), 0
        while size is None and seen != count:  # until no more are registering
            time.sleep(SETTLE_S)
            seen, count = count, len(list(grid.get_node_ids()))
        nodes = nodes_by_registration(grid)[:size]
        if (count := len(nodes) - stationary) < 1:
            raise InputError(f"stationary={stationary} leaves none of {len(nodes)} nodes to drive.")
        self.stationary = nodes[count:]
        self.prepare_samples = 0.0
        self._assumed_examples = config.fleet.assumed_examples
        self.node_ids = np.array(nodes[:count], np.uint64)
        self.examples = np.zeros(count, np.int64)
        self._batch_size = config.train.batch_size
        self._fixed_samples = config.fleet.step_ms / config.fleet.sample_ms
        self.step_samples = np.full(count, self._batch_size + self._fixed_samples)
        self.full_steps = np.full(count, UNLIMITED_STEPS)
        self.steps_left = np.full(count, UNLIMITED_STEPS)
        self.quality = np.ones(count)
        self._replies: dict[str, Message] = {}
        self._has_warned = False

    def begin(self, vehicles: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        waiting = list(messages)
        while waiting:
            # A simulated node that gets two messages at once loses an update of its state.
            wave = {m.metadata.dst_node_id: m for m in reversed(waiting)}
            self._run(wave)
            waiting = [m for m in waiting if m.metadata.message_id not in self._replies]
        return [self._work(*pair) for pair in zip(vehicles, messages, strict=True)]

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        return list(self._grid.send_and_receive(messages))

    def shorten(self, message_id: str, steps: int) -> Work:
        raise NotImplementedError("this work has no steps to stop after")

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def abandon(self, message_id: str, began_training: bool) -> None:
        del self._replies[message_id]

    def _run(self, wave: dict[int, Message]) -> None:
        copies = [
            Message(m.content, node, m.metadata.message_type, group_id=m.metadata.group_id)
            for node, m in wave.items()
        ]
        answers = list(self._grid.send_and_receive(copies))
        asked = {copy.metadata.message_id: copy.metadata.dst_node_id for copy in copies}
        for message in wave.values():
            self._replies[message.metadata.message_id] = error_reply(message, "it did not answer")
        for answer in answers:
            node = answer.metadata.src_node_id
            if answer.has_error():  # these may come in the SuperLink's name
                message = wave[asked.get(answer.metadata.reply_to_message_id, node)]
                reply = Message(answer.error, reply_to=message)
            else:
                message = wave[node]
                reply = Message(answer.content, reply_to=message)
            self._replies[message.metadata.message_id] = reply

    def _work(self, vehicle: int, message: Message) -> Work:
        reply = self._replies[message.metadata.message_id]
        if reply.has_error():
            return Work(samples=0, reply_bits=0)
        said = _numbers(reply.content)
        examples = _examples(said)
        if not message.metadata.message_type.startswith(MessageType.TRAIN):
            return Work(self._epoch_samples(examples) * EVALUATION_COST, bits(reply.content))
        self.examples[vehicle] = examples
        if records.FULL_STEPS in said and examples:
            self.full_steps[vehicle] = max(1, said[records.FULL_STEPS])
        if records.STEPS in said:
            return Work(said[records.STEPS] * self.step_samples[vehicle], bits(reply.content))
        if not examples and len(counts := _counts(said)) > 1 and not self._has_warned:
            self._has_warned = True
            logging.getLogger("flwr.sojourn").warning(
                "Any of %s could be a node's data size, so its time follows "
                "fleet.assumed-examples. Add num-examples to its reply.",
                ", ".join(counts),
            )
        epoch_samples = self._epoch_samples(examples or self._assumed_examples)
        return Work(epoch_samples * self._epochs, bits(reply.content))

    def _epoch_samples(self, examples: float) -> float:
        return examples + math.ceil(examples / self._batch_size) * self._fixed_samples


def _numbers(content: RecordDict) -> dict[str, float]:
    """Return a reply's positive metrics by names like `num-steps`, the largest of each name."""
    said: dict[str, float] = {}
    for name, record in content.items():
        # A NumPyClient's or a Client's own metrics travel in a ConfigRecord.
        if isinstance(record, MetricRecord) or name in ("fitres.metrics", "evaluateres.metrics"):
            for key, value in record.items():
                if (
                    type(value) is not bool
                    and isinstance(value, int | float)
                    and 0 < value < UNLIMITED_STEPS
                ):
                    key = re.sub(r"[\W_]+", "-", key.lower())
                    said[key] = max(value, said.get(key, 0))
    return said


def _examples(said: dict[str, float]) -> float:
    """Return the data size that a reply gives, or 0."""
    for pattern in _EXAMPLES_NAMES:
        if sizes := [value for key, value in said.items() if pattern.fullmatch(key)]:
            return max(sizes)
    # A strategy's `weighted_by_key` may be any name, but every reply must hold it.
    counts = _counts(said)
    return said[counts[0]] if len(counts) == 1 else 0


def _counts(said: dict[str, float]) -> list[str]:
    """Return the names of the whole numbers that could be a data size."""
    return [k for k, v in said.items() if isinstance(v, int) and not _NO_DATA_SIZE.fullmatch(k)]
