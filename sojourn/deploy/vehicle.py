"""A real vehicle's task and privacy ledger, and the pace at which it is seen to train."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from sojourn.client.app import keep_workload
from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer, prepare_process
from sojourn.client.workload import COLLECTED
from sojourn.config import settings
from sojourn.config.recipes import MOTION_TASK
from sojourn.deploy.beacons import Fix, Status
from sojourn.deploy.documents import TrainerSettings
from sojourn.deploy.drives import HISTORY, LOG, DriveLog, read_history
from sojourn.deploy.positions import is_simulated_source
from sojourn.deploy.terms import check_private
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys
from sojourn.privacy.ledger import Account, Ledger, SecureNoise
from sojourn.privacy.vault import MemoryVault, Vault
from sojourn.protocol.fleet import Assignment, amend
from sojourn.protocol.masked_round import A_RUN_MAY_SET
from sojourn.tasks.drives import Drive
from sojourn.tasks.partition import evenness

TRIAL_STEPS = 10
FIXED_COST_S = 0.25  # a local update's time beside its steps: model, ledger and masks

log = logging.getLogger("flwr.sojourn")


def padded_s(took_s: float, planned_s: float) -> float:
    """Return how long an update is made to last: its plan, doubled until that is long enough."""
    return planned_s * 2.0 ** math.ceil(math.log2(max(1.0, took_s / planned_s)))


class Vehicle:
    """A vehicle that hides its true data size, which the real time of a step would reveal."""

    def __init__(self, own: TrainerSettings, vault: Vault, folder: Path) -> None:
        config = settings.load(settings.anchor_paths(settings.flatten(own.settings), folder))
        check_private(config)
        self._floor = settings.load(config, {"privacy.seeded": False})
        masks = config.secure_aggregation
        keys.set_floor(vault, masks.min_cohort, masks.helpers)
        if not (examples := self._floor.fleet.declared_examples):
            raise InputError(
                "A real node needs fleet.declared-examples, to keep its true size secret."
            )
        history, self._projection = read_history(folder / HISTORY)
        # With `road`, each host lays out the same data set, so two could drive past one record.
        is_laid_out = config.task.partition == "road"
        if not history.test and (is_laid_out or config.task.name == MOTION_TASK):
            raise InputError(f"The task needs {folder / HISTORY}. Copy it from server/public.")
        self._logs_drives = not (is_laid_out or is_simulated_source(own.position, own.server))
        if self._logs_drives:
            history = replace(history, fleet=[])
        workload = self._workload = Supervised(self._floor, history=lambda: history)
        self._collecting = threading.Lock()
        assert workload.budget is not None  # `check_private` has seen to it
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
        self._step_s = own.headroom * self._trial_step_s()
        self._spending = self._read_ledger()

    @property
    def must_mask(self) -> bool:
        return self._floor.secure_aggregation.enabled

    def log_drives(self, folder: Path) -> DriveLog | None:
        """Return a log whose drives become this vehicle's records, if it is to collect any."""
        collection = self._workload.collection
        if collection is None or not self._logs_drives:
            return None

        def take(drive: Drive) -> None:
            with self._collecting:
                collection.add(drive)

        return DriveLog(folder / LOG, self._share, take, self._projection, collection.retention_s)

    def state(self) -> RecordDict:
        """Return the state for a local update, which brings the records collected so far."""
        added = None
        if collection := self._workload.collection:
            with self._collecting:
                added = collection.pack(self._share, collection.driven_s[self._share])
        return RecordDict({COLLECTED: added} if added else {})

    def status(self, fix: Fix | None) -> Status | None:
        """Return None until the vehicle has driven enough to have data worth its budget."""
        collection, workload = self._workload.collection, self._workload
        if collection and self._logs_drives and not any(workload.data):
            wanted_s = min(self._floor.task.history_s, collection.retention_s / 2)
            if collection.driven_s[self._share] < wanted_s:
                return None
        account, epsilon_spent = self._spending
        return Status(
            fix=fix,
            step_s=self._step_s,
            examples=account.examples,
            full_steps=int(self._workload.full_steps[self._share]),
            steps_left=account.steps_left,
            lifetime_steps=account.budget.steps,
            quality=self._quality,
            epsilon_spent=epsilon_spent,
            epsilon=account.budget.epsilon,
            delta=account.budget.delta,
        )

    def prepare(self, message: Message, asked: Mapping[str, Any], left_s: float) -> dict[str, Any]:
        """Cut the update to the time that is left, and return the settings it runs under."""
        try:
            config = settings.load(self._floor, {k: asked[k] for k in A_RUN_MAY_SET if k in asked})
        except InputError:
            raise RefusedError("the run's settings are not valid") from None
        privacy, floor = config.privacy, self._floor.privacy
        if not privacy.enabled or privacy.epsilon > floor.epsilon or privacy.delta > floor.delta:
            raise RefusedError("the run asks for less privacy than the node's own settings allow")
        self._workload.config = config
        keep_workload(self._workload)
        # Steps are paid for before they are taken, so only those that should fit are asked for.
        if (steps := int(min(Assignment.of(message).steps, left_s / self._step_s))) < 1:
            raise RefusedError("its message came too late for a single step")
        # All of them are then taken: a count that the clock had cut would tell the true size.
        amend(message, replace(Assignment.of(message), steps=steps, train_s=math.inf).to_config())
        return settings.dump(config)

    def finish(self, began_s: float) -> None:
        """Wait out the update's public duration. Only then may a reply or a beacon show its end."""
        if steps := self._ledger.account().spent - self._spending[0].spent:
            took_s, planned_s = time.monotonic() - began_s, FIXED_COST_S + steps * self._step_s
            if took_s > planned_s:
                log.warning(
                    "A local update took %.1f s, where %.1f s were planned, so its reply is late. "
                    "If that keeps happening, raise `headroom` in trainer.toml.",
                    *(took_s, planned_s),
                )
            time.sleep(padded_s(took_s, planned_s) - took_s)
            self._spending = self._read_ledger()

    def _read_ledger(self) -> tuple[Account, float]:
        """Return the account and its ε, which is too slow to work out for each beacon."""
        account = self._ledger.account()
        return account, account.epsilon

    def _trial_step_s(self) -> float:
        """Measure a step's time on the public test data, which costs no privacy budget."""
        workload, ledger = self._workload, Ledger(MemoryVault())
        account = self._ledger.account()
        ledger.enrol(replace(account.budget, steps=1 + TRIAL_STEPS), account.examples)
        prepare_process(workload.device, 0)
        test = workload.task.test  # repeated to the declared size
        data = test.subset(np.arange(account.examples) % len(test))
        random = np.random.default_rng()
        first, timed = (Trainer(workload, data, steps, random) for steps in (1, TRIAL_STEPS))
        first.train_privately(ledger, 1, None, math.inf)  # the first step is slow
        began_s = time.perf_counter()
        steps = timed.train_privately(ledger, 1 + TRIAL_STEPS, None, math.inf)
        return (time.perf_counter() - began_s) / steps
