"""A run: its rounds, tests, checkpoints and files, on any Fleet."""

import contextlib
import gc
import importlib.util
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from sojourn.client.app import forget_workload, keep_workload
from sojourn.client.training import keep_freed_memory
from sojourn.client.workload import Workload
from sojourn.config import Config, settings
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError, RunFailedError
from sojourn.numerics import Floats, Ints
from sojourn.privacy.keys import Roster
from sojourn.protocol.fleet import Fleet, Outcome
from sojourn.rounds.dispatch import Attempt, log
from sojourn.rounds.loop import EarlyStopping
from sojourn.rounds.round import RoundStrategy
from sojourn.scheduler.policies.networks import one_thread
from sojourn.server import checkpoint, factory, migrations, provenance, unused_settings
from sojourn.server.folder import (
    CHECKPOINT,
    CONFIG,
    INPUTS,
    NOISED_COUNTS,
    SUMMARY,
    RunFolder,
    check_free,
    check_same,
    read_noised_counts,
)
from sojourn.server.interruption import deferred_interrupt
from sojourn.server.journal import Journal
from sojourn.server.learning_rate import LearningRate
from sojourn.server.summary import Summary
from sojourn.server.unused_settings import NO_CHANGES, Changes
from sojourn.storage import weight_files
from sojourn.storage.state import State
from sojourn.tasks.prepared import load_arrays, to_arrays

TIMEOUT_S = 3600.0  # for an asynchronous buffer to fill
NOT_FINITE = "NaN or infinity"  # in the reason for which an update was left out
MAX_LOSS_GROWTH = 100.0
MAX_EXCESS_UPDATES = 10

notices = logging.getLogger("flwr.sojourn.notices")  # heard even where Flower's progress is not
notices.setLevel(logging.INFO)

OnRound = Callable[[Mapping[str, Any]], None]


class Run(ABC):
    """One run on some fleet. Making it checks every setting and loads the task."""

    IS_SIMULATED: ClassVar[bool]
    WEIGHT_HEADROOM = 1  # a masked update may weigh this many times the task's largest share

    def __init__(self, config: Config, resume: bool = False, changes: Changes = NO_CHANGES) -> None:
        self._began_s = time.perf_counter()
        self._resumes, counts = resume and Path(config.out, CONFIG).is_file(), None
        if self._resumes:
            # The run goes on with the kind of noise that it began with.
            began = {"privacy.seeded": settings.load(Path(config.out, CONFIG)).privacy.seeded}
            config = settings.load(config, began if config.privacy.seeded is None else {})
            if Path(config.out, CHECKPOINT).is_file():
                counts = read_noised_counts(Path(config.out))
        else:
            check_free(config.out)
        if config.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise InputError("tensorboard=true needs: pip install tensorboard")
        self.workload = self._load_workload(config, counts)
        keep_workload(self.workload)
        frozen, saved = self.workload.frozen, Path(config.out, CHECKPOINT)
        if self._resumes and frozen and frozen.names and saved.is_file():
            checkpoint.restore(saved, partial(migrations.keep_sending, frozen))
        self._told = (
            frozen.fingerprint if frozen and (frozen.hidden or not self.IS_SIMULATED) else {}
        )
        config = self.config = settings.load(config, {"fleet.size": len(self.workload.examples)})
        world, roster = self._enrol()
        self._world = factory.with_deadline(world, self.workload)
        self._deadline_s = factory.deadline_s(self._world)
        self._rule = factory.build_strategy(self._world)
        self._unused = unused_settings.find(config, self.workload, self._rule)
        self.digests = provenance.digests(config, self.workload, self._traffic_digest())
        if self._resumes:
            check_same(config, self._unused)
            provenance.check_folder(config, self.digests)
        elif self.IS_SIMULATED:  # a deployment's settings also serve its other services
            self.config = unused_settings.check(config, self._unused, changes)
        self._budget = self.workload.budget
        stopping, self._early_stopping = config.early_stopping, None
        if (
            stopping.patience or config.evaluate_on == "validation"
        ) and not self.workload.has_validation:
            raise InputError(
                "early-stopping.patience and evaluate-on need validation data; this task has none."
            )
        if stopping.patience:
            self._early_stopping = EarlyStopping(stopping.patience, stopping.min_improvement)
        self._rate = LearningRate(self.workload)
        if self._resumes and self._rate.is_searched and saved.is_file():
            checkpoint.restore(saved, lambda state: self._rate.load_state_dict(state["rate"]))
        elif not (self._resumes and Summary.of_finished(Path(config.out))):
            self._rate.search()
        self._strategy = factory.protect(
            self._rule, self.workload, self._world, roster, self.WEIGHT_HEADROOM, self._rate.rate
        )
        self._arrays = to_arrays(self.workload.model)
        self._scores: dict[str, float] | None = None  # of the current arrays, once tested
        self._rounds, self._last_failure = 0, ""

    def execute(self, workers: Grid, on_round: OnRound | None = None) -> Summary:
        config = self.config
        for replaced, count in Counter(self.workload.converted).items():
            log.warning("For DP-SGD, replaced the model's %s (%d layers).", replaced, count)
        for notice in self.workload.notices:
            notices.info("%s", notice)
        if self._rate.is_searched:
            data = "validation" if self.workload.has_validation else "test"
            notices.info(
                "A search on the %s data chose the learning rate %g.", data, self._rate.rate
            )
        keep_freed_memory()
        self._first_scores = self._test()
        if math.isnan(self._first_scores["loss"]):
            raise InputError(
                "The untrained model's loss on the task's public data is NaN. "
                "Check the data for NaN, and the loss."
            )
        self._divergence, self._diverged_by = Divergence(self._first_scores["loss"]), ""
        self._rate.note_sound(self._arrays)
        with contextlib.ExitStack() as stack:
            stack.callback(forget_workload)
            if frozen := self.workload.frozen:  # the user may hold on to the model
                stack.callback(setattr, frozen, "hidden", False)
            # Freezing spares each full collection 70 ms on torch's objects. Collect first, so that
            # an earlier run's garbage is not frozen with them.
            gc.collect()
            gc.freeze()
            stack.callback(gc.unfreeze)
            fleet = self._fleet = self._open(workers, stack)
            self._strategy.bind(fleet, max(TIMEOUT_S, self._deadline_s))
            try:
                self._folder = stack.enter_context(RunFolder.claim(config, self._resumes))
                self._journal = Journal(config)
                self._journal.open(self._folder, self.workload.metrics)
                fleet.listen(self._journal.hear)
                if self._resumes and (saved := self._folder.path / CHECKPOINT).is_file():
                    checkpoint.restore(saved, self.load_state_dict)
                else:
                    self._record_inputs()
                (self._folder.path / SUMMARY).unlink(missing_ok=True)
                summary = self._finish(self._loop(on_round))
            except OSError as error:
                raise RunFailedError(
                    f"Cannot write the run's files: {error.strerror or error}. What was saved is "
                    "intact: make room, then add --resume with this --out."
                ) from error
        return summary.checked()

    @abstractmethod
    def _load_workload(self, config: Config, noised_counts: Floats | None) -> Workload: ...

    def _traffic_digest(self) -> str:
        """Real traffic is read from no file."""
        return ""

    @abstractmethod
    def _enrol(self) -> tuple[Config, Roster | None]:
        """Return the settings of the world in which the nodes move, and their roster."""

    @abstractmethod
    def _open(self, workers: Grid, stack: contextlib.ExitStack) -> Fleet:
        """Return the fleet, with whatever must end after the run left on the stack."""

    def _steps_left(self) -> Ints:
        return self._fleet.steps_left()

    def _epsilon(self) -> float | None:
        """Return the largest ε that any vehicle has spent."""
        return self._budget.epsilon_after(self._private_steps()) if self._budget else None

    def _record_inputs(self) -> None:
        self._folder.write_json(INPUTS, provenance.record(self.config, self.digests), indent=2)
        if self.IS_SIMULATED and self.workload.noised_counts is not None:
            content = self._folder.write_noised_counts(self.workload.noised_counts)
            self._journal.count_on(NOISED_COUNTS, content)

    def state_dict(self) -> State:
        return {
            "arrays": self._arrays,
            "scores": self._scores,
            "rounds": self._rounds,
            "wall_s": self._wall_s(),
            "last_failure": self._last_failure,
            # These are not keyed, so they hold on a machine without the cache's key too.
            "digests": self.digests,
            "settings": provenance.bound_settings(self.config),
            "early_stopping": self._early_stopping and self._early_stopping.state_dict(),
            "divergence": self._divergence.state_dict(),
            "rate": self._rate.state_dict(),
            "strategy": self._saved_strategy.state_dict(),
            "fleet": self._fleet.state_dict(),
            "journal": self._journal.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        provenance.check_settings(self.config, state["settings"], self._unused)
        provenance.check(str(self._folder.path), state["digests"], self.digests)
        if odd := sorted(set(state["arrays"]) ^ set(self._arrays)):
            raise InputError(
                f"The model of {self._folder.path} differs from the task's in the array "
                f"{odd[0]!r}. Start the run again in another --out."
            )
        self._journal.load_state_dict(state["journal"])
        self._arrays, self._scores = state["arrays"], state["scores"]
        self._rounds, self._last_failure = state["rounds"], state["last_failure"]
        self._began_s = time.perf_counter() - state["wall_s"]
        if self._early_stopping:
            self._early_stopping.load_state_dict(state["early_stopping"])
        if state["divergence"]:
            self._divergence.load_state_dict(state["divergence"])
        if self._rate.is_searched:
            self._rate.load_state_dict(state["rate"])
        self._saved_strategy.load_state_dict(state["strategy"])
        self._fleet.load_state_dict(state["fleet"])

    @property
    def _saved_strategy(self) -> RoundStrategy:
        return self._strategy

    def _loop(self, on_round: OnRound | None) -> str:
        saved_s = time.perf_counter()
        with deferred_interrupt() as interrupted:
            while True:
                row, stop_reason = self._round()
                if on_round:
                    on_round(row)
                if stop_reason:
                    return stop_reason
                if (
                    interrupted.is_set()
                    or time.perf_counter() - saved_s >= self.config.checkpoint_every_s
                ):
                    self._checkpoint()
                    saved_s = time.perf_counter()
                if interrupted.is_set():
                    return "interrupted"

    def _round(self) -> tuple[dict[str, Any], str | None]:
        config, strategy, dispatcher = self.config, self._strategy, self._strategy.dispatcher
        number = self._rounds = self._rounds + 1
        began_s = self._fleet.now()
        self._fit_deadline()
        with one_thread():
            progress = began_s / config.until_s if config.until_s else (number - 1) / config.rounds
            told = ConfigRecord({**self._told, **self._rate.told(progress)})
            arrays, _ = strategy.train_round(number, self._arrays, told, self._fleet)
        if arrays is not None:
            self._arrays, self._scores = arrays, None
        stop_reason = self._stop_reason(arrays is not None, self._fleet.now() > began_s)
        due = stop_reason or (config.evaluate_every and number % config.evaluate_every == 0)
        loss = self._test()["loss"] if due else None
        self._diverged_by = self._divergence.cause(dispatcher.finished, loss, bool(stop_reason))
        if self._diverged_by and not stop_reason:
            self._retreat()
        elif loss is not None and loss <= self._first_scores["loss"]:
            self._rate.note_sound(self._arrays)
        if stop_reason := "diverged" if self._diverged_by else stop_reason:
            strategy.finish()
        for attempt in dispatcher.finished:
            if attempt.outcome is Outcome.FAILED:
                self._last_failure = f"vehicle {attempt.vehicle}: {attempt.reason}"
        row = {
            **(self._test() if due or stop_reason else {}),
            "round": number,
            "virtual_s": self._fleet.now(),
            "wall_s": self._wall_s(),
            "scheduled": len(dispatcher.selected),
            "delivered": sum(a.outcome is Outcome.DELIVERED for a in dispatcher.finished),
            **({"private_steps": self._private_steps()} if self._budget else {}),
        }
        self._journal.add_round(row, dispatcher.finished)
        return row, stop_reason

    def _retreat(self) -> None:
        """Go on from the last sound model at a lower rate, if the rate was ours to choose."""
        if sound := self._rate.retreat():
            log.warning("Going back to a lower learning rate, since %s.", self._diverged_by)
            self._arrays, self._scores = sound, None
            self._divergence, self._diverged_by = Divergence(self._first_scores["loss"]), ""
            self._rule.memory = {name: np.zeros_like(v) for name, v in self._rule.memory.items()}

    def _fit_deadline(self) -> None:
        """Give a masked round on a thin road the time for enough vehicles to come by."""
        masks, short_s = self.config.secure_aggregation, self._deadline_s
        if masks.enabled and self.config.round.deadline is None:
            is_thin = len(self._fleet.statuses()) < 2 * masks.min_cohort
            self._rule.deadline_s = max(short_s, factory.LONGEST_S) if is_thin else short_s

    def _stop_reason(self, model_changed: bool, time_passed: bool) -> str | None:
        if self._fleet.ended:
            return self._fleet.ended
        if (until_s := self.config.until_s) is None:
            if self._rounds == self.config.rounds:
                return "completed"
        elif self._fleet.now() >= until_s:
            return "time-limit"
        stopping = self._early_stopping
        if model_changed and stopping and stopping.should_stop(self._evaluate(on_validation=True)):
            return "early-stopping"
        if self._is_spent():
            return "privacy-budget"
        # All vehicles are in reach and none can take part, so the time would never be up.
        return "too-few-vehicles" if until_s and not (model_changed or time_passed) else None

    def _is_spent(self) -> bool:
        """Return whether too few vehicles have steps left to make a round."""
        if not self._budget or self._strategy.dispatcher.unsettled:
            return False
        needed = int(self.workload.full_steps.max())  # under DP, the same for all
        if self._rule.keeps_partial_work:
            needed = min(needed, self.config.scheduler.least_steps)
        return int((self._steps_left() >= needed).sum()) < self._rule.min_cohort

    def _private_steps(self) -> int:
        """Return the most steps that any vehicle has spent of its budget."""
        steps = self._budget.steps if self._budget else 0
        return steps - int(self._steps_left().min(initial=steps))

    def _test(self) -> dict[str, float]:
        if self._scores is None:
            self._scores = self._evaluate(self.config.evaluate_on == "validation")
        return self._scores

    def _evaluate(self, on_validation: bool) -> dict[str, float]:
        load_arrays(self.workload.model, self._arrays)
        return self.workload.evaluate(on_validation)

    def _wall_s(self) -> float:
        return time.perf_counter() - self._began_s

    def _checkpoint(self) -> None:
        self._journal.flush()
        checkpoint.write(self._folder.path / CHECKPOINT, self.state_dict())

    def _applied(self) -> dict[str, float]:
        """Return the defaults that the rule could not take, so that a comparison shows them."""
        applied = {}
        if "strategy.server-momentum" in self._unused:
            applied["strategy.server-momentum"] = 0.0
        if not (self._rule.keeps_partial_work or "round.deadline" in self._unused):
            applied["round.deadline"] = self.config.round.deadline or factory.LONGEST_S
        return applied

    def _finish(self, stop_reason: str) -> Summary:
        dispatcher, folder, budget = self._strategy.dispatcher, self._folder, self._budget
        outcomes, scores = +dispatcher.outcomes, self._test()
        if not dispatcher.dispatched:
            self._last_failure = getattr(self._rule.selector.scheduler, "complaint", "")
        summary = Summary(
            folder=folder.path,
            rounds=self._rounds,
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            metrics={name: scores.get(name) for name in self.workload.metrics},
            virtual_s=self._fleet.now(),
            wall_s=self._wall_s(),
            scheduled=dispatcher.dispatched,
            delivered=outcomes[Outcome.DELIVERED],
            outcomes={str(outcome): count for outcome, count in sorted(outcomes.items())},
            epsilon=self._epsilon(),
            budget=vars(budget) if budget else None,
            scheduler_fallbacks=getattr(self._rule.selector.scheduler, "fallbacks", []),
            last_failure=self._last_failure,
            stop_reason=stop_reason,
            seeded_noise=bool(self.IS_SIMULATED and budget and not noise_is_secret(self.config)),
            privacy_unit=self.workload.privacy_unit,
            first_scores=dict(self._first_scores),
            applied=self._applied(),
            divergence=self._diverged_by,
            learning_rate=self._rate.rate if self._rate.is_searched else None,
        )
        load_arrays(self.workload.model, self._arrays)
        model = weight_files.encode(self.workload.saved_state())
        folder.write_model(model, summary.guarantee(), **self.workload.metadata)
        self.workload.export(folder.path)
        self._journal.finish(self._fleet.cells, self._fleet.streets())
        if self.config.report:
            from sojourn.report import run_page  # Matplotlib is slow to import

            run_page.write(folder.path, summary.to_json())
        folder.write_json(SUMMARY, summary.to_json(), indent=2)  # last: it marks the run as ended
        if stop_reason != "interrupted":
            (folder.path / CHECKPOINT).unlink(missing_ok=True)
        return summary


class Divergence:
    """A run has diverged when its loss explodes, or when most of its updates are not finite."""

    def __init__(self, first_loss: float) -> None:
        self._first_loss, self._was_high = first_loss, False
        self._updates = self._not_finite = 0
        self._excess = 0  # of recent updates that were not finite, over those that were

    def cause(self, attempts: Iterable[Attempt], loss: float | None, is_last: bool) -> str:
        """Take in a round and its loss, if it was tested. Return the evidence, or nothing."""
        finite = [
            NOT_FINITE not in attempt.reason
            for attempt in attempts
            if attempt.outcome in (Outcome.DELIVERED, Outcome.BELOW_COHORT)
            or NOT_FINITE in attempt.reason
        ]
        self._updates += len(finite)
        self._not_finite += finite.count(False)
        self._excess = max(0, self._excess + finite.count(False) - finite.count(True))
        if self._excess >= MAX_EXCESS_UPDATES or (is_last and 2 * self._not_finite > self._updates):
            return f"{self._not_finite} of {self._updates} updates held {NOT_FINITE}"
        if loss is None or not math.isfinite(self._first_loss):
            return ""
        # An optimiser may overshoot once and recover, so a finite loss gets a second test.
        is_high = loss > MAX_LOSS_GROWTH * max(abs(self._first_loss), 1)
        exploded = not math.isfinite(loss) or (is_high and (self._was_high or is_last))
        self._was_high = is_high
        return f"the loss went from {self._first_loss:.3g} to {loss:.3g}" if exploded else ""

    def state_dict(self) -> State:
        counts = {"updates": self._updates, "not_finite": self._not_finite}
        return counts | {"excess": self._excess, "was_high": self._was_high}

    def load_state_dict(self, state: State) -> None:
        self._updates, self._not_finite = state["updates"], state["not_finite"]
        self._excess, self._was_high = state["excess"], state["was_high"]
