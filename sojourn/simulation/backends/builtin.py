"""ClientBackend that run our own ClientApp, multiplexed over however many nodes a Grid has.

Their work is known in advance, so it is computed only once a reply is asked for: a lost update
costs no real time. A vehicle's state travels with its message, and workers keep nothing.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from sojourn.client import shipment
from sojourn.client.workload import Workload
from sojourn.config import settings
from sojourn.privacy.report import Header
from sojourn.protocol import bundle, masked_round
from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, amend
from sojourn.protocol.flower_internals import (
    error_reply,
    is_on_ray,
    message_from_state,
    message_state,
    poll_often,
    set_message_id,
)
from sojourn.protocol.records import arrays_of
from sojourn.simulation.backends.backend import Work, wait_for_nodes
from sojourn.simulation.backends.enrolment import Enrolment
from sojourn.storage.state import State

# An estimate: masking a weight takes as long as training LeNet on this share of a sample.
MASK_SAMPLES_PER_WEIGHT = 4e-4
AHEAD_A_WORKER = 3


class BuiltInBackend:
    def __init__(self, grid: Grid, workload: Workload, enrolment: Enrolment) -> None:
        config, budget = workload.config, workload.budget
        self._grid, self._enrolment = grid, enrolment
        self._run_config = settings.dump(config)
        if is_on_ray(grid):
            poll_often(grid)
            self._run_config |= shipment.offer(workload)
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
        self._ahead: dict[str, bundle.Parcel] = {}  # answers that nobody has asked for yet

    def state_dict(self) -> State:
        pending = {name: message_state(message) for name, message in self._pending.items()}
        return self._enrolment.state_dict() | {"steps_left": self.steps_left, "pending": pending}

    def load_state_dict(self, state: State) -> None:
        self._enrolment.load_state_dict(state)
        self.steps_left = state["steps_left"]
        self._pending = {name: message_from_state(each) for name, each in state["pending"].items()}

    def begin(self, owners: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        self._pending |= {message.metadata.message_id: message for message in messages}
        return [Work(self._samples(m), self._reply_bits(m), self._steps(m)) for m in messages]

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        for index, message in enumerate(messages):
            set_message_id(message, f"wired {index}")
        return self._answer(list(messages))

    def shorten(self, message_id: str, steps: int) -> None:
        message = self._pending[message_id]
        self._ahead.pop(message_id, None)
        amend(message, replace(Assignment.of(message), steps=steps).to_config())

    def abandon(self, message_id: str, began_training: bool) -> None:
        message = self._pending.pop(message_id)
        self._ahead.pop(message_id, None)
        if began_training:
            self._charge(message)

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        messages = [self._pending.pop(message_id) for message_id in message_ids]
        missing = sum(message_id not in self._ahead for message_id in message_ids)
        workers = len(wait_for_nodes(self._grid, 1))
        # An asynchronous strategy asks for one at a time. Idle workers do the oldest others.
        spare = AHEAD_A_WORKER * workers - missing if 0 < missing < workers else 0
        others = (m for i, m in self._pending.items() if i not in self._ahead)
        return self._answer(messages, list(itertools.islice(others, spare)))

    def _answer(self, messages: list[Message], ahead: Sequence[Message] = ()) -> list[Message]:
        missing = [m for m in messages if m.metadata.message_id not in self._ahead]
        answers = self._compute([*missing, *ahead])
        self._ahead |= {i: each for i, each in answers.items() if not isinstance(each, str)}
        replies = []
        for message in messages:
            message_id = message.metadata.message_id
            answer = self._ahead.pop(message_id, None) or answers[message_id]
            # A worker that crashed took its whole bundle along. Alone, only the culprit fails.
            if isinstance(answer, str) and len(answers) > 1:
                answer = self._compute([message])[message_id]
            replies.append(self._reply(message, answer))
        return replies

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

    def _reply_bits(self, message: Message) -> int:
        model_bits = 8 * arrays_of(message).count_bytes()
        return masked_round.upload_factor(message) * model_bits + self._header_bits

    def _steps(self, message: Message) -> int:
        return min(Assignment.of(message).steps, int(self.full_steps[message.metadata.dst_node_id]))

    def _samples(self, message: Message) -> float:
        if message.metadata.dst_node_id in self.stationary:
            return 1.0
        return self._steps(message) * float(self.step_samples[message.metadata.dst_node_id])
