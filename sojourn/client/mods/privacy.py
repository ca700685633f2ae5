"""What keeps a node's data private: its vault, the guard on its replies, and update-level DP."""

import contextlib
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp.typing import ClientAppCallable

from sojourn.errors import RefusedError
from sojourn.numerics import stream
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger, noise_for
from sojourn.privacy.vault import FileVault, MemoryVault, Vault
from sojourn.protocol import records
from sojourn.protocol.flower_internals import error_reply
from sojourn.protocol.records import arrays_of, is_training, metrics_of
from sojourn.protocol.weights import Received, Vector, Weights

# These keys are in a node's own configuration, which no run can change.
VAULT_SETTING, UNMASKED_SETTING = "vault", "may-send-unmasked"
SIMULATED_SETTING = "sojourn-simulated"

VAULT_RECORD = "sojourn.vault"  # a simulated node keeps its vault in its state, under this name
PUBLIC_METRICS = (records.EXAMPLES, records.STEPS, records.DHM_SCORE)
HIDDEN_FAILURE = "it failed; under differential privacy it does not say why"
UPDATE_LEDGER = "updates"  # apart from DP-SGD's, since ε per update and per record do not add up

_calibrate = lru_cache(maxsize=8)(Budget.calibrate)


def is_real(context: Context) -> bool:
    return VAULT_SETTING in context.node_config


def is_simulated(context: Context) -> bool:
    return SIMULATED_SETTING in context.node_config and not is_real(context)


def state_vault(state: RecordDict) -> MemoryVault:
    if VAULT_RECORD not in state:
        state[VAULT_RECORD] = ConfigRecord()
    return MemoryVault(records.of_kind(state, ConfigRecord)[VAULT_RECORD])


def vault_of(context: Context, path: str | None = None, or_state: bool = False) -> Vault:
    """Return the node's vault. `path` may name its settings, as in `keys/{partition-id}`."""
    if is_real(context):
        return FileVault(str(context.node_config[VAULT_SETTING]))
    if path:
        return FileVault(path.format_map(context.node_config))
    if or_state:
        return state_vault(context.state)
    raise RefusedError(f"the node has no vault: start it with --node-config '{VAULT_SETTING}=...'")


def privacy_guard_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Let nothing out of a private node but its update.

    Evaluate and query messages never reach the app, and errors lose their text. Of a training
    reply's metrics only `PUBLIC_METRICS` pass, so `num-examples` must be the declared size, and
    not the true one.
    """
    if not is_training(message):
        if not message.metadata.message_type.startswith(MessageType.EVALUATE):
            return error_reply(message, "a private node answers no query")
        blank = RecordDict({records.METRICS: MetricRecord({records.EXAMPLES: 1})})
        return Message(blank, reply_to=message)
    try:
        names = list(arrays_of(message))
        reply = call_next(message, context)
        arrays, metrics = arrays_of(reply), metrics_of(reply)
        if sorted(arrays) != sorted(names) or len(records.of_kind(reply.content, ArrayRecord)) > 1:
            raise RefusedError("its reply holds other arrays than the model's")
        public = MetricRecord({key: metrics[key] for key in PUBLIC_METRICS if key in metrics})
    except RefusedError as error:
        return error_reply(message, str(error))
    except Exception:
        return error_reply(message, HIDDEN_FAILURE)
    return Message(RecordDict({records.ARRAYS: arrays, records.METRICS: public}), reply_to=message)


@dataclass(frozen=True)
class UpdateDP:
    """A mod that clips and noises each update, so that all `updates` together cost (ε, δ).

    clip: the largest norm of an update. ε compares what is sent with a zero update.
    examples: the declared size, which is reported in place of the true one.
    vault: the vault's file, where the node's own configuration names none.
    simulated: keep the ledger in `Context.state`, which each run starts afresh.
    seed: makes a simulation's noise repeatable. A node with a vault refuses it.
    """

    epsilon: float
    updates: int
    clip: float = 1.0
    delta: float = 1e-5
    examples: int = 1
    vault: str | None = None
    simulated: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        if not self.clip > 0:
            raise ValueError(f"clip must be positive, but is {self.clip}")
        _calibrate(self.epsilon, self.delta, 1.0, self.updates)  # fails as the app is loaded

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        return privacy_guard_mod(message, context, partial(self._train, call_next=call_next))

    def _train(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        ledger = Ledger(vault_of(context, self.vault, self.simulated), UPDATE_LEDGER)
        ledger.enrol(_calibrate(self.epsilon, self.delta, 1.0, self.updates), self.examples)
        account, received = ledger.account(), Received.of(message)
        seeded = (
            None
            if self.seed is None
            else stream(self.seed, "update", context.node_id, account.spent)
        )
        noise = noise_for(ledger.vault, seeded)
        ledger.charge(1, account.steps_within(self.epsilon, self.delta))

        # Whether training failed depends on the data too, so a failure is sent as a zero update.
        delta: Vector = np.zeros(received.layout.parameter_count)
        with contextlib.suppress(Exception):
            delta = self._clipped(received, call_next(message, context))
        delta = delta + account.budget.noise * self.clip * noise.normal(len(delta))

        before = received.weights  # its statistics go back unchanged: they would have no noise
        arrays = received.layout.record(Weights(before.parameters + delta, before.statistics))
        metrics = MetricRecord({records.EXAMPLES: account.examples, records.DHM_SCORE: 1.0})
        return Message(
            RecordDict({records.ARRAYS: arrays, records.METRICS: metrics}), reply_to=message
        )

    def _clipped(self, received: Received, reply: Message) -> Vector:
        # A score outside the noise would leak, so it scales the update and all weigh the same.
        score = np.float64(metrics_of(reply).get(records.DHM_SCORE, 1.0))  # type: ignore[arg-type]
        delta = received.change_in(reply).parameters.astype(np.float64) * score
        if not np.isfinite(norm := np.linalg.norm(delta)):
            raise ValueError("not finite")
        return np.asarray(delta * (self.clip / max(float(norm), self.clip)))
