"""The client backend that runs our own ClientApp, on however many workers a Grid has.

A worker gets its share of the vehicles' messages in one batch, since each message on Ray waits
for a poll. A vehicle's state travels with its message, so workers keep nothing.

Our own replies have a known size, so they are computed only when they are fetched, and a lost
update costs no real time. With a user's code on the vehicles, a reply is computed when its message
is sent, so that the road can charge its true size. Both ways, a vehicle's new state counts only
once its reply is fetched.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid

from sojourn.client.app import MESSAGE_BATCH
from sojourn.client.mods.privacy import SIMULATED_SETTING, state_vault
from sojourn.client.workload import COLLECTED, Workload
from sojourn.config import settings
from sojourn.config.plugins import place_in_users_code
from sojourn.errors import InputError
from sojourn.privacy import keys
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.report import Header
from sojourn.privacy.vault import MemoryVault
from sojourn.protocol import masked_round, records
from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, amend
from sojourn.protocol.flower_internals import (
    ensure_task_identity,
    error_reply,
    is_on_ray,
    message_from_state,
    message_state,
    poll_often,
    set_message_id,
)
from sojourn.simulation.backends import broadcast
from sojourn.simulation.backends.backend import Work, wait_for_nodes
from sojourn.storage.state import State
from sojourn.tasks.drives import Drive

# An estimate: masking a weight takes as long as training LeNet on this share of a sample.
MASK_SAMPLES_PER_WEIGHT = 4e-4
AHEAD_PER_WORKER = 3


@dataclass(frozen=True)
class Envelope:
    """One vehicle's message or reply inside a batch, with that vehicle's state."""

    node_id: int
    message_type: str
    content: RecordDict
    state: RecordDict
    error: str = ""
    ends_run: bool = False  # the error is an InputError, which every vehicle would meet


Answer = Envelope | str  # or the reason why the worker gave none


class BuiltInBackend:
    def __init__(self, grid: Grid, workload: Workload, enrolment: "Enrolment") -> None:
        config, budget = workload.config, workload.budget
        self._grid, self._enrolment, self._workload = grid, enrolment, workload
        self._run_config, self._is_eager = settings.dump(config), workload.plugins is not None
        if is_on_ray(grid):
            poll_often(grid)
            self._run_config |= broadcast.offer(workload)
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
        self._answers: dict[str, Answer] = {}  # computed, and not yet fetched
        self._driven_s: dict[str, float] = {}  # by its vehicle, when a message was sent

    def collect(self, drives: Iterable[Drive]) -> None:
        """Let the vehicles take up the records of these drives."""
        workload = self._workload
        assert workload.collection
        for drive in drives:
            workload.collection.add(drive)
        if not workload.budget:  # under DP, a vehicle's size and steps are fixed and public
            self.examples = workload.examples + workload.collection.counts
            self.full_steps, self.step_samples = workload.work_for(self.examples)

    def state_dict(self) -> State:
        pending = {name: message_state(message) for name, message in self._pending.items()}
        state = self._enrolment.state_dict() | {"steps_left": self.steps_left, "pending": pending}
        if self._workload.collection:
            state["driven_s"] = self._driven_s
        if self._is_eager:  # these were charged at their size, and may not come out alike again
            answers = self._answers.items()
            state["answers"] = {i: vars(a) if isinstance(a, Envelope) else a for i, a in answers}
        return state

    def load_state_dict(self, state: State) -> None:
        self._enrolment.load_state_dict(state)
        self.steps_left = state["steps_left"]
        self._pending = {name: message_from_state(each) for name, each in state["pending"].items()}
        self._driven_s = state.get("driven_s", {})
        answers = state.get("answers", {}).items()
        self._answers = {i: a if isinstance(a, str) else Envelope(**a) for i, a in answers}

    def begin(self, vehicles: Sequence[int], messages: Sequence[Message]) -> list[Work]:
        self._pending |= {message.metadata.message_id: message for message in messages}
        if collection := self._workload.collection:
            self._driven_s = {i: s for i, s in self._driven_s.items() if i in self._pending}
            for vehicle, message in zip(vehicles, messages, strict=True):
                self._driven_s[message.metadata.message_id] = float(collection.driven_s[vehicle])
        return self._works(messages)

    def ask(self, messages: Sequence[Message]) -> list[Message]:
        for index, message in enumerate(messages):
            set_message_id(message, f"wired {index}")
        self._compute(messages)
        return list(map(self._reply, messages))

    def shorten(self, message_id: str, steps: int) -> Work:
        message = self._pending[message_id]
        self._answers.pop(message_id, None)
        amend(message, replace(Assignment.of(message), steps=steps).to_config())
        return self._works([message])[0]

    def abandon(self, message_id: str, began_training: bool) -> None:
        """Drop an update. Its vehicle keeps the state that it had, but pays for its steps."""
        message = self._pending.pop(message_id)
        self._answers.pop(message_id, None)
        if began_training:
            self._charge(message)

    def replies(self, message_ids: Sequence[str]) -> list[Message]:
        messages = [self._pending.pop(message_id) for message_id in message_ids]
        missing = [m for m in messages if m.metadata.message_id not in self._answers]
        workers = len(self._workers())
        # An asynchronous strategy asks for one at a time. Idle workers do the oldest others.
        spare = AHEAD_PER_WORKER * workers - len(missing) if 0 < len(missing) < workers else 0
        others = (m for i, m in self._pending.items() if i not in self._answers)
        self._compute(missing, list(itertools.islice(others, spare)))
        return list(map(self._reply, messages))

    def _works(self, messages: Sequence[Message]) -> list[Work]:
        if self._is_eager:
            self._compute(messages)
        return [Work(self._samples(m), self._reply_bits(m), self._steps(m)) for m in messages]

    def _compute(self, needed: Sequence[Message], ahead: Sequence[Message] = ()) -> None:
        """Have the workers answer these messages. No vehicle's state changes yet."""
        answers = self._exchange([*needed, *ahead])
        self._answers |= {i: each for i, each in answers.items() if isinstance(each, Envelope)}
        for message in needed:
            if message.metadata.message_id not in self._answers:
                # A worker that crashed took its whole batch along. Alone, only the culprit fails.
                self._answers |= self._exchange([message]) if len(answers) > 1 else answers

    def _reply(self, message: Message) -> Message:
        """Turn a computed answer into the reply, and give its vehicle the new state."""
        answer = self._answers.pop(message.metadata.message_id)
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
        """Charge for an update that never arrived: a real vehicle pays before it trains."""
        node = message.metadata.dst_node_id
        if (ledger := self._enrolment.ledger(node)) and self.steps_left[node]:
            self.steps_left[node] -= ledger.charge(self._steps(message))

    def _exchange(self, messages: list[Message]) -> dict[str, Answer]:
        shares = self._share_out(messages)
        batches = [
            Message(pack(list(map(self._envelope, share)), self._run_config), n, MessageType.TRAIN)
            for n, share in shares.items()
        ]
        answers: dict[str, Answer] = {}
        reason = "its worker did not answer"
        for reply in self._grid.send_and_receive(batches):
            if reply.has_error():
                reason = str(reply.error.reason)
            else:
                ids = [each.metadata.message_id for each in shares[reply.metadata.src_node_id]]
                answers |= zip(ids, unpack(reply.content)[0], strict=True)
        return {message.metadata.message_id: reason for message in messages} | answers

    def _share_out(self, messages: list[Message]) -> dict[int, list[Message]]:
        """Give out the longest jobs first, each to the worker that has the least to do."""
        loads = dict.fromkeys(self._workers(), 0.0)
        shares = defaultdict(list)
        for message in sorted(messages, key=self._samples, reverse=True):
            worker = min(loads, key=loads.__getitem__)
            loads[worker] += self._samples(message)
            shares[worker].append(message)
        return shares

    def _workers(self) -> list[int]:
        return sorted(self._grid.get_node_ids()) or wait_for_nodes(self._grid, 1)

    def _envelope(self, message: Message) -> Envelope:
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        state, collection = self._enrolment.state(node), self._workload.collection
        driven_s = self._driven_s.get(message.metadata.message_id)
        if collection and driven_s and (added := collection.pack(node, driven_s)):
            state = RecordDict({**state, COLLECTED: added})
        return Envelope(node, kind, message.content, state)

    def _reply_bits(self, message: Message) -> int:
        if self._is_eager:
            if isinstance(answer := self._answers[message.metadata.message_id], str):
                return 0
            if answer.ends_run:
                raise InputError(answer.error)
            return records.bits(answer.content)
        model_bits = 8 * records.arrays_of(message).count_bytes()
        return masked_round.upload_factor(message) * model_bits + self._header_bits

    def _steps(self, message: Message) -> int:
        return min(Assignment.of(message).steps, int(self.full_steps[message.metadata.dst_node_id]))

    def _samples(self, message: Message) -> float:
        if message.metadata.dst_node_id in self.stationary:
            return 1.0
        return self._steps(message) * float(self.step_samples[message.metadata.dst_node_id])


class Enrolment:
    """Holds each node's state, whose keys and ledger are made when they are first needed."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.states: dict[int, RecordDict] = {}
        self.helpers: list[int] = []
        self.roster: keys.Roster | None = None
        self._authority_entries: dict[str, bytes] = {}
        config, masks = workload.config, workload.config.secure_aggregation
        if masks.enabled:
            self.helpers = [config.fleet.size + index for index in range(masks.helpers)]
            vaults = [state_vault(self.states.setdefault(n, RecordDict())) for n in self.helpers]
            for vault in vaults:
                keys.pin(vault, self._authority.public_key)
            public_keys = [keys.helper_key(vault) for vault in vaults]
            self.roster = self._authority.sign_roster(public_keys, masks.min_cohort)

    @property
    def _authority(self) -> keys.Authority:
        return keys.Authority(MemoryVault(self._authority_entries))

    def state_dict(self) -> State:
        roster = self.roster and vars(self.roster)
        return {"states": self.states, "roster": roster, "authority": self._authority_entries}

    def load_state_dict(self, state: State) -> None:
        self.states, self._authority_entries = state["states"], state["authority"]
        self.roster = state["roster"] and keys.Roster(**state["roster"])

    def state(self, node: int) -> RecordDict:
        if node not in self.states:
            self.states[node] = RecordDict()
            workload, vault = self._workload, state_vault(self.states[node])
            if workload.budget:
                counts, ledger = workload.noised_counts, Ledger(vault, workload.ledger_name)
                histogram = None if counts is None else np.maximum(counts[node], 0).tolist()
                ledger.enrol(workload.budget, int(workload.examples[node]), histogram)
            if self.roster:
                certificate = self._authority.certify(keys.vehicle_key(vault))
                keys.pin(vault, self._authority.public_key, certificate)
        return self.states[node]

    def ledger(self, node: int) -> Ledger | None:
        if self._workload.budget is None or node in self.helpers:
            return None
        return Ledger(state_vault(self.state(node)), self._workload.ledger_name)


def answer_batch(batch: Message, context: Context, answer: ClientAppCallable) -> Message:
    """On a worker, stand in for each vehicle of a batch, one after the other."""
    ensure_task_identity()
    requests, run_config = unpack(batch.content)
    if not broadcast.KEYS.isdisjoint(run_config):
        broadcast.receive(run_config)
    replies = []
    for request in requests:
        node, content, reason, ends_run = request.node_id, RecordDict(), "", False
        node_config = {"partition-id": node, SIMULATED_SETTING: True}
        vehicle = Context(context.run_id, node, node_config, request.state, run_config)  # type: ignore[arg-type]
        try:
            reply = answer(Message(request.content, node, request.message_type), vehicle)
            if reply.has_error():
                reason = str(reply.error.reason)
            else:
                content = reply.content
        except InputError as error:
            reason, ends_run = str(error), True
        except Exception as error:
            reason = f"{type(error).__name__}: {error}{place_in_users_code(error)}"
        kind = request.message_type
        vehicle.state.pop(COLLECTED, None)
        replies.append(Envelope(node, kind, content, vehicle.state, reason, ends_run))
    return Message(pack(replies, {}), reply_to=batch)


def pack(envelopes: Sequence[Envelope], run_config: Mapping[str, Any]) -> RecordDict:
    labels = [(each.node_id, each.message_type, each.error, each.ends_run) for each in envelopes]
    batch = RecordDict({MESSAGE_BATCH: ConfigRecord({"index": json.dumps([labels, run_config])})})
    for index, envelope in enumerate(envelopes):
        for part, content in enumerate((envelope.content, envelope.state)):
            for name, record in content.items():
                batch[f"{index}/{part}/{name}"] = record
    return batch


def unpack(batch: RecordDict) -> tuple[list[Envelope], dict[str, Any]]:
    labels, run_config = json.loads(str(batch[MESSAGE_BATCH]["index"]))
    envelopes = [Envelope(n, kind, RecordDict(), RecordDict(), *rest) for n, kind, *rest in labels]
    for key, record in batch.items():
        if key != MESSAGE_BATCH:
            index, part, name = key.split("/", 2)
            envelope = envelopes[int(index)]
            (envelope.content, envelope.state)[int(part)][name] = record
    return envelopes, run_config
