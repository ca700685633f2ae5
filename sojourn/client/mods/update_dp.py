"""Update-level differential privacy for any ClientApp: clip the whole update, then add noise."""

import contextlib
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.guard import privacy_guard_mod
from sojourn.client.node import vault_of
from sojourn.client.trained import Received
from sojourn.numerics import stream
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger, noise_for
from sojourn.protocol import records
from sojourn.protocol.records import metrics_of
from sojourn.protocol.weights import Vector, Weights

LEDGER = "updates"  # apart from DP-SGD's: an ε per update and an ε per record do not add up

_calibrate = lru_cache(maxsize=8)(Budget.calibrate)


@dataclass(frozen=True)
class UpdateDP:
    """A mod under which all of a node's `updates` together cost at most (ε, δ).

    clip: the longest update. ε compares what is sent with a zero update.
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
        ledger = Ledger(vault_of(context, self.vault, self.simulated), LEDGER)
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
