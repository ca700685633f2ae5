"""A real vehicle's own task, ledger and pace."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message

from sojourn import settings
from sojourn.beacons import Fix, Status
from sojourn.client import process, training
from sojourn.client.loaded import keep_workload
from sojourn.client.supervised import Supervised
from sojourn.deploy.documents import A_RUN_MAY_SET, TrainerSettings, check_task
from sojourn.errors import InputError, RefusedError
from sojourn.fleet import Assignment, amend
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.noise import SecureNoise
from sojourn.privacy.vault import MemoryVault, Vault
from sojourn.tasks.examples import as_examples
from sojourn.tasks.labels import evenness

TRIAL_STEPS, MOST_TRIAL_ROWS = 10, 1000
PACE_MEMORY = 0.5


class Vehicle:
    def __init__(self, own: TrainerSettings, vault: Vault, folder: Path) -> None:
        self._floor = settings.load(settings.anchor_paths(settings.flatten(own.settings), folder))
        check_task(self._floor.task.name)
        if not (examples := self._floor.fleet.declared_examples):
            raise InputError(
                "A real node needs fleet.declared-examples, to keep its true size secret."
            )
        workload = self._workload = Supervised(self._floor)
        if workload.budget is None:
            raise InputError("A real node always trains with DP: leave privacy.enabled on.")
        if own.share >= len(workload.data):
            raise InputError(
                f"share is {own.share}, but the task has {len(workload.data)} vehicles."
            )
        self._share, self._ledger = own.share, Ledger(vault)
        self._ledger.enrol(workload.budget, examples)
        self._quality, counts = 1.0, workload.task.label_counts
        if counts is not None and self._ledger.account().budget.histogram_noise:
            noised = self._ledger.histogram(lambda: counts[own.share], SecureNoise())
            self._quality = min(1.0, float(evenness(np.array(noised))))
        self._step_s = self._trial_step_s()
        self._account = self._ledger.account()
        self.note_spending()

    @property
    def must_mask(self) -> bool:
        return self._floor.secure_aggregation.enabled

    def status(self, fix: Fix | None) -> Status:
        account = self._account
        return Status(
            fix=fix,
            step_s=self._step_s,
            examples=account.examples,
            full_steps=int(self._workload.full_steps[self._share]),
            steps_left=account.steps_left,
            lifetime_steps=account.budget.steps,
            quality=self._quality,
            epsilon_spent=self._epsilon,
            epsilon=account.budget.epsilon,
        )

    def prepare(self, message: Message, asked: Mapping[str, Any], left_s: float) -> dict[str, Any]:
        """Cut the turn to the time that is left, and return the settings that it runs under."""
        try:
            config = settings.load(self._floor, {k: asked[k] for k in A_RUN_MAY_SET if k in asked})
        except InputError:
            raise RefusedError("the run's settings are not valid") from None
        self._workload.config = config
        keep_workload(self._workload)
        # Steps are paid for before they are taken, so only those that should fit are asked for.
        if (steps := int(min(Assignment.of(message).steps, left_s / self._step_s))) < 1:
            raise RefusedError("its message came too late for a single step")
        amend(message, replace(Assignment.of(message), steps=steps, train_s=left_s).to_config())
        return settings.dump(config)

    def note_spending(self, took_s: float = 0.0) -> None:
        before, self._account = self._account, self._ledger.account()
        if (steps := self._account.spent - before.spent) > 0:
            self._step_s += (1 - PACE_MEMORY) * (took_s / steps - self._step_s)
        self._epsilon = self._account.epsilon

    def _trial_step_s(self) -> float:
        """On the public test data, so that it costs no budget."""
        workload, ledger = self._workload, Ledger(MemoryVault())
        account = self._ledger.account()
        rows = min(account.examples, MOST_TRIAL_ROWS)
        rate = min(1.0, account.budget.sample_rate * account.examples / rows)
        ledger.enrol(replace(account.budget, sample_rate=rate, steps=1 + TRIAL_STEPS), rows)
        process.prepare(workload.device, 0)
        test = workload.task.test
        stand_in = as_examples(test.batch(np.arange(rows) % len(test)))
        turn = training.Turn(workload, stand_in, 0.0)
        turn.train_privately(1, ledger, 1, None, math.inf)  # the first is slow
        began_s = time.perf_counter()
        steps = turn.train_privately(TRIAL_STEPS, ledger, 1 + TRIAL_STEPS, None, math.inf)
        return (time.perf_counter() - began_s) / steps
