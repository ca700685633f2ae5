"""Owners that run someone else's ClientApp: a node each, with its own data and state.

Their work cannot be known in advance. So it is run first, and timed from what its reply says.
"""

import time
from collections.abc import Sequence

import numpy as np
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from sojourn import records
from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.fleet import UNLIMITED_STEPS
from sojourn.flower_internals import error_reply
from sojourn.simulation.owners import Work, bits, wait_for_nodes

EVALUATION_COST = 1 / 3  # of training: a forward pass without the backward one
SETTLE_S = 0.25


class ForeignOwners:
    def __init__(self, grid: Grid, config: Config, stationary: int) -> None:
        self._grid = grid
        self._epochs = config.train.epochs if "epochs" in config.train.model_fields_set else 1
        size = config.fleet.size + stationary if "size" in config.fleet.model_fields_set else None
        count, seen = len(wait_for_nodes(grid, size or 1)), 0
        while size is None and seen != count:  # until no more are registering
            time.sleep(SETTLE_S)
            seen, count = count, len(list(grid.get_node_ids()))
        # Node ids are random, but a simulation registers its nodes in the order of their data.
        nodes = sorted(grid.get_nodes(), key=lambda node: (node.registered_at, node.node_id))[:size]
        if (count := len(nodes) - stationary) < 1:
            raise InputError(f"stationary={stationary} leaves none of {len(nodes)} nodes to drive.")
        self.stationary = [node.node_id for node in nodes[count:]]
        self.prepare_samples = 0.0
        self._assumed_examples = config.fleet.assumed_examples
        self.node_ids = np.array([node.node_id for node in nodes[:count]], np.uint64)
        self.examples = np.zeros(count, np.int64)
        self.step_samples = np.full(count, float(config.train.batch_size))
        self.full_steps = np.full(count, UNLIMITED_STEPS)
        self.steps_left = np.full(count, UNLIMITED_STEPS)
        self.quality = np.ones(count)
        self._replies: dict[str, Message] = {}

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        waiting = list(messages)
        while waiting:
            # A simulated node that gets two messages at once loses an update of its state.
            wave = {m.metadata.dst_node_id: m for m in reversed(waiting)}
            self._run(wave)
            waiting = [m for m in waiting if m.metadata.message_id not in self._replies]
        return [self._work(owner, message) for owner, message in zip(owners, messages, strict=True)]

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        return list(self._grid.send_and_receive(messages))

    def shorten(self, message_id: str, steps: int) -> None:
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

    def _work(self, owner: int, message: Message) -> Work:
        reply = self._replies[message.metadata.message_id]
        if reply.has_error():
            return Work(samples=0, reply_bits=0)
        said = {
            key: value
            for metrics in reply.content.metric_records.values()
            for key, value in metrics.items()
            if not isinstance(value, list) and 0 < value < UNLIMITED_STEPS
        }
        examples = said.get(records.EXAMPLES, 0)
        if not message.metadata.message_type.startswith(MessageType.TRAIN):
            return Work(examples * EVALUATION_COST, bits(reply.content))
        self.examples[owner] = examples
        if records.FULL_STEPS in said and examples:
            self.full_steps[owner] = max(1, said[records.FULL_STEPS])
        if records.STEPS in said:
            return Work(said[records.STEPS] * self.step_samples[owner], bits(reply.content))
        return Work((examples or self._assumed_examples) * self._epochs, bits(reply.content))
