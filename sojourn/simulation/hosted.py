"""Owners that run our own ClientApp, multiplexed over however many nodes a Grid has.

Their work is known in advance, so it is computed only once a reply is asked for: a lost update
costs no real time. A vehicle's state travels with its message, and workers keep nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from sojourn import bundle, settings
from sojourn.client.workload import Workload
from sojourn.fleet import UNLIMITED_STEPS, Assignment
from sojourn.flower_internals import error_reply
from sojourn.simulation.owners import Work, bits, wait_for_nodes


class HostedOwners:
    def __init__(self, grid: Grid, workload: Workload) -> None:
        self._grid, self._run_config = grid, settings.dump(workload.config)
        count = workload.config.fleet.size
        self.node_ids = np.arange(count, dtype=np.uint64)
        self.examples = workload.examples
        self.step_samples = workload.step_samples * workload.relative_cost
        self.full_steps = workload.full_steps
        self.steps_left = np.full(count, UNLIMITED_STEPS)
        self.quality = workload.quality
        self._states: dict[int, RecordDict] = defaultdict(RecordDict)
        self._pending: dict[str, Message] = {}

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        self._pending |= {message.metadata.message_id: message for message in messages}
        return [
            Work(self._samples(message), bits(message.content), self._steps(message))
            for message in messages
        ]

    def shorten(self, message_id: str, steps: int) -> None:
        message = self._pending[message_id]
        config = next(iter(message.content.config_records.values()))
        config.update(replace(Assignment.of(message), steps=steps).to_config())

    def abandon(self, message_id: str, began_training: bool) -> None:
        del self._pending[message_id]

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        messages = [self._pending.pop(message_id) for message_id in message_ids]
        answers = self._compute(messages)
        for message in messages:
            # A worker that crashed took its whole bundle along. Alone, only the culprit fails.
            if len(messages) > 1 and isinstance(answers[message.metadata.message_id], str):
                answers |= self._compute([message])
        return [self._reply(message, answers[message.metadata.message_id]) for message in messages]

    def _reply(self, message: Message, answer: bundle.Parcel | str) -> Message:
        if isinstance(answer, str):
            return error_reply(message, answer)
        self._states[answer.node_id] = answer.state
        if answer.error:
            return error_reply(message, answer.error)
        return Message(answer.content, reply_to=message)

    def _compute(self, messages: list[Message]) -> dict[str, bundle.Parcel | str]:
        """Each message's answer, or the reason why its worker gave none."""
        shares = self._share_out(messages)
        bundles = [
            Message(
                bundle.pack([self._parcel(message) for message in share], self._run_config),
                node,
                MessageType.TRAIN,
            )
            for node, share in shares.items()
        ]
        answers: dict[str, bundle.Parcel | str] = {}
        reason = "its worker did not answer"
        for reply in self._grid.send_and_receive(bundles):
            if reply.has_error():
                reason = str(reply.error.reason)
            else:
                ids = [
                    message.metadata.message_id for message in shares[reply.metadata.src_node_id]
                ]
                answers |= zip(ids, bundle.unpack(reply.content)[0], strict=True)
        return {message.metadata.message_id: reason for message in messages} | answers

    def _share_out(self, messages: list[Message]) -> dict[int, list[Message]]:
        """Longest job first, each to the least loaded node."""
        loads = dict.fromkeys(wait_for_nodes(self._grid, 1), 0.0)
        shares = defaultdict(list)
        for message in sorted(messages, key=self._samples, reverse=True):
            node = min(loads, key=loads.__getitem__)
            loads[node] += self._samples(message)
            shares[node].append(message)
        return shares

    def _parcel(self, message: Message) -> bundle.Parcel:
        node = message.metadata.dst_node_id
        return bundle.Parcel(
            node, message.metadata.message_type, message.content, self._states[node]
        )

    def _steps(self, message: Message) -> int:
        return min(Assignment.of(message).steps, int(self.full_steps[message.metadata.dst_node_id]))

    def _samples(self, message: Message) -> float:
        return self._steps(message) * float(self.step_samples[message.metadata.dst_node_id])
