"""The node's side of secure aggregation: a vehicle masks its update, a helper opens batches."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.privacy import vault_of
from sojourn.errors import BadReplyError, RefusedError
from sojourn.privacy import keys, report
from sojourn.privacy.encoding import Words
from sojourn.privacy.vault import Vault
from sojourn.protocol import masked_round, records
from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, config_of
from sojourn.protocol.flower_internals import error_reply
from sojourn.protocol.masked_round import MaskedRound
from sojourn.protocol.records import arrays_of, is_training, metrics_of
from sojourn.protocol.weighting import MIN_SCORE, wanted_steps
from sojourn.protocol.weights import Received

# A node with this key in its configuration takes only `A_RUN_MAY_SET` from a run, and seals those.
OWN_SETTINGS = "has-own-settings"
_LAST_REPORT = "last-report"


@dataclass(frozen=True)
class SecureAggregationMod:
    """With this mod outermost, no update leaves the node unmasked.

    vault: the vault's file, where the node's own configuration names none.
    relayed_keys: trust the helpers' keys as the server relays them. With no vault, keys then
        live in `Context.state`. This protects only against a server that is merely curious.
    simulated: the vault is in `Context.state`, and no round is ever asked for twice.
    min_cohort, min_helpers: the node refuses a roster with fewer, as after `keys.set_floor`.
    """

    vault: str | None = None
    relayed_keys: bool = False
    simulated: bool = False
    min_cohort: int | None = None
    min_helpers: int | None = None

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        kind = masked_round.fields_of(message).get(masked_round.REQUEST)
        if not is_training(message):
            return call_next(message, context)
        try:
            vault = vault_of(context, self.vault, self.relayed_keys or self.simulated)
            with vault.transaction() as entries:
                authority = entries.get(keys.PINNED_AUTHORITY)
            if authority is None and not self.relayed_keys:
                raise RefusedError(
                    "the node pins no authority, and has not opted in to relayed keys"
                )
            if (self.min_cohort, self.min_helpers) != (None, None):
                keys.set_floor(vault, self.min_cohort, self.min_helpers)
            if kind == masked_round.HELLO:
                return Message(_hello(vault, authority), reply_to=message)
            if kind == masked_round.OPEN:
                return Message(_open(vault, message), reply_to=message)
            return self._report(vault, authority, message, context, call_next)
        except (RefusedError, BadReplyError) as error:
            return error_reply(message, str(error))

    def _report(
        self,
        vault: Vault,
        authority: bytes | None,
        message: Message,
        context: Context,
        call_next: ClientAppCallable,
    ) -> Message:
        terms = MaskedRound.from_config(config_of(message))
        keys.accept(vault, terms.roster)
        if authority is None:
            keys.vehicle_key(vault)
        binding = terms.context(arrays_of(message))
        with vault.transaction() as entries:
            secret, certificate = entries.get(keys.VEHICLE_KEY), entries.get(keys.CERTIFICATE)
            last = entries.get(_LAST_REPORT) or b""
        if secret is None:
            raise RefusedError("the node has no vehicle's key")
        if last.startswith(binding):
            end = len(last) - 4 * terms.encoding.slots
            head = last[len(binding) : end]
            return _reply(message, head, np.frombuffer(last, "<u4", offset=end))

        received, assignment = Received.of(message, terms.buffers), Assignment.of(message)
        settings = masked_round.settings_digest(message, self._run_settings(context))
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        if len(records.of_kind(reply.content, ArrayRecord)) > 1:
            raise RefusedError("its reply holds further arrays, but masks carry only the model")
        words, steps, training = _encode(terms, received, assignment, message, reply)
        training, certificate = training._replace(settings=settings), certificate or keys.UNSIGNED
        header = report.mask(words, binding, terms.roster, secret, certificate, training)
        head = steps.to_bytes(4) + header.to_bytes()
        if not self.simulated:
            with vault.transaction() as entries:
                entries[_LAST_REPORT] = binding + head + words.tobytes()
        return _reply(message, head, words)

    def _run_settings(self, context: Context) -> Mapping[str, Any]:
        """Return those of the node's settings that the server can choose."""
        if self.simulated or context.node_config.get(OWN_SETTINGS):
            return {key: context.run_config.get(key) for key in masked_round.A_RUN_MAY_SET}
        return context.run_config


secure_aggregation_mod = SecureAggregationMod()


def _encode(
    terms: MaskedRound, received: Received, assignment: Assignment, message: Message, reply: Message
) -> tuple[Words, int, report.Training]:
    change, rule = received.change_in(reply), terms.weighting
    said: Any = metrics_of(reply)
    steps, own_full_steps = said.get(records.STEPS, 0), wanted_steps(said.get(records.FULL_STEPS))
    full_steps = wanted_steps(own_full_steps, assignment.full_steps, rule.full_steps)
    if not 0 <= steps < UNLIMITED_STEPS:
        raise RefusedError(f"its metric {records.STEPS!r} is no count")
    if not rule.takes_unfinished and 0 < steps < (full_steps or 0):
        raise RefusedError("it did not finish")
    weight = rule.weight(said, change.parameters)
    if rule.by == "score" and not MIN_SCORE <= weight <= 1:
        raise RefusedError(f"its metric {records.DHM_SCORE!r} is out of range")

    # Where the vehicle knows its own full steps, they bound steps·α.
    effort = steps, full_steps, assignment.alpha_cap
    applied = rule if own_full_steps else rule.bounded()
    gain, work = applied.gain_and_work(*effort)
    finished = steps >= own_full_steps if own_full_steps else _had_room(message, assignment, steps)
    by_work = rule.momentum is not None
    training = report.Training(
        steps=(steps or 1) / work,
        alpha=1.0 if by_work else gain,
        finished=finished or not steps,
        capped=applied.alpha(*effort) < rule.alpha(*effort),
    )

    vector = masked_round.to_vector(received.layout, change, gain, work)
    if terms.encoding.weight_limit < weight < math.inf:
        return terms.encoding.overflow(), int(steps), training
    detail = masked_round.detail(received.layout, vector, received.weights, by_work)
    # Rounding needs no secrecy. Seeded from the update, it leaves a simulation repeatable.
    random = np.random.default_rng(int(vector[:4096].view(np.uint32).sum()))
    return terms.encoding.encode(vector, weight, random, detail), int(steps), training


def _had_room(message: Message, assignment: Assignment, steps: float) -> bool:
    """Whether the assignment's steps and its time would both have allowed another step."""
    elapsed_s = max(0.0, time.time() - message.metadata.created_at)
    return steps < assignment.steps and 2 * elapsed_s < assignment.train_s


def _reply(message: Message, head: bytes, words: Words) -> Message:
    """Return the masked reply. `head` is the steps in four bytes, then the report's header."""
    content = masked_round.content({"header": head[4:]}, words)
    if steps := int.from_bytes(head[:4]):  # the server could tell them from the timing anyway
        content[records.METRICS] = MetricRecord({records.STEPS: steps})
    return Message(content, reply_to=message)


def _hello(vault: Vault, authority: bytes | None) -> RecordDict:
    with vault.transaction() as entries:
        may_help = authority is None or entries.get(keys.HELPER_KEY) is not None
    return masked_round.content({"helper": keys.helper_key(vault) if may_help else b""})


def _open(vault: Vault, message: Message) -> RecordDict:
    asked = masked_round.fields_of(message)
    try:
        roster = keys.Roster.from_json(asked["roster"])
        total = report.open_batch(vault, roster, asked["context"], asked["headers"], asked["slots"])
    except RefusedError as error:
        return masked_round.content({"refused": str(error)})
    return masked_round.content({}, total)
