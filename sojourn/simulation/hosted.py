"""Owners that run our own ClientApp, multiplexed over however many nodes a Grid has.

Their work is known in advance, so it is computed only once a reply is asked for: a lost update
costs no real time. A vehicle's state travels with its message, and workers keep nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from sojourn import bundle, settings
from sojourn.client.trained import arrays_of
from sojourn.client.workload import Workload
from sojourn.fleet import UNLIMITED_STEPS, Assignment
from sojourn.flower_internals import error_reply, set_message_id
from sojourn.privacy.report import Header
from sojourn.simulation.enrolment import Enrolment
from sojourn.simulation.owners import Work, wait_for_nodes

# An estimate: masking a weight takes as long as training LeNet on this share of a sample.
MASK_SAMPLES_PER_WEIGHT = 4e-4


class HostedOwners:
    SAVED = ("steps_left", "_pending")

    def __init__(self, grid: Grid, workload: Workload, enrolment: Enrolment) -> None:
        config, budget = workload.config, workload.budget
        self._grid, self._run_config, self._enrolment = grid, settings.dump(config), enrolment
        self.node_ids = np.arange(config.fleet.size, dtype=np.uint64)
        self.stationary = enrolment.helpers
        self.examples = workload.examples
        self.step_samples = workload.step_cost
        self.full_steps = workload.full_steps
        self.steps_left = np.full(config.fleet.size, budget.steps if budget else UNLIMITED_STEPS)
        self.quality = workload.quality
        self.prepare_samples, self._header_bits = 0.0, 0
        if enrolment.roster:
            weights = sum(tensor.numel() for tensor in workload.model.state_dict().values())
            self.prepare_samples = weights * MASK_SAMPLES_PER_WEIGHT
            self._header_bits = 8 * Header.size(len(enrolment.helpers))
        self._pending: dict[str, Message] = {}

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        self._pending |= {message.metadata.message_id: message for message in messages}
        return [
            Work(
                self._samples(m), 8 * arrays_of(m).count_bytes() + self._header_bits, self._steps(m)
            )
            for m in messages
        ]

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        for index, message in enumerate(messages):
            set_message_id(message, f"wired {index}")
        return self._answer(list(messages))

    def shorten(self, message_id: str, steps: int) -> None:
        message = self._pending[message_id]
        config = next(iter(message.content.config_records.values()))
        config.update(replace(Assignment.of(message), steps=steps).to_config())

    def abandon(self, message_id: str, began_training: bool) -> None:
        message = self._pending.pop(message_id)
        if began_training:
            self._charge(message)

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        return self._answer([self._pending.pop(message_id) for message_id in message_ids])

    def _answer(self, messages: list[Message]) -> list[Message]:
        answers = self._compute(messages)
        for message in messages:
            # A worker that crashed took its whole bundle along. Alone, only the culprit fails.
            if len(messages) > 1 and isinstance(answers[message.metadata.message_id], str):
                answers |= self._compute([message])
        return [self._reply(message, answers[message.metadata.message_id]) for message in messages]

    def _reply(self, message: Message, answer: bundle.Parcel | str) -> Message:
        if isinstance(answer, str):
            self._charge(message)
            return error_reply(message, answer)
        self._enrolment.states[answer.node_id] = answer.state
        if ledger := self._enrolment.ledger(answer.node_id):
            self.steps_left[answer.node_id] = ledger.account().steps_left
        if answer.error:
            return error_reply(message, answer.error)
        return Message(answer.content, reply_to=message)

    def _charge(self, message: Message) -> None:
        """For an update that was never computed: a real vehicle would have paid before training."""
        node = message.metadata.dst_node_id
        if (ledger := self._enrolment.ledger(node)) and self.steps_left[node]:
            self.steps_left[node] -= ledger.charge(self._steps(message))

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
            node, message.metadata.message_type, message.content, self._enrolment.state(node)
        )

    def _steps(self, message: Message) -> int:
        return min(Assignment.of(message).steps, int(self.full_steps[message.metadata.dst_node_id]))

    def _samples(self, message: Message) -> float:
        if message.metadata.dst_node_id in self.stationary:
            return 1.0
        return self._steps(message) * float(self.step_samples[message.metadata.dst_node_id])
