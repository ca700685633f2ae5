"""The vehicles' learning rate: a short search for it, and its course over a run.

The search trains a miniature of the run at a few rates, on public data. So it costs no privacy,
and serves a real fleet as it does a simulated one.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from flwr.app import ArrayRecord

from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer
from sojourn.client.workload import Workload
from sojourn.numerics import stream
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.torch_models import preserved, seeded
from sojourn.privacy.vault import MemoryVault
from sojourn.protocol import records
from sojourn.scheduler.policies.networks import one_thread
from sojourn.storage.state import State
from sojourn.tasks.prepared import blamed
from sojourn.tasks.task import Examples

FIRST_RATE, RATIO, MAX_NOTCHES = 0.05, 2.5, 30
SAFETY = 1 / 1.5  # unclipped steps blow up sooner on a vehicle's skewed data than on public data
BOLDNESS = 2.0  # clipping makes a classifier overconfident, so accuracy peaks later than the loss
MEMORISED_LOSS = 0.02
PILOT_RECORDS, PILOT_ROUNDS, PILOT_STEPS = 1000, 6, 150
MAX_RETREATS = 3


class LearningRate:
    """Says which rate each round trains at, and goes back when a searched one proves too high."""

    def __init__(self, workload: Workload) -> None:
        train = workload.config.train
        self._workload, self.rate = workload, train.learning_rate
        is_ours = isinstance(workload, Supervised) and not workload.task.optimizer
        self.is_searched, self._decays = is_ours and train.search, is_ours and train.decay
        self._retreats = 0
        self._sound: ArrayRecord | None = None  # the latest model that was no worse than the first

    def search(self) -> None:
        if self.is_searched:
            assert isinstance(self._workload, Supervised)
            self.rate = search(self._workload)

    def told(self, progress: float) -> dict[str, float]:
        """Return what a round's messages say of the rate, once this share of the run is over."""
        if not (self.is_searched or self._decays):
            return {}
        share = decay(progress) if self._decays else 1.0
        return {records.LEARNING_RATES[0]: self.rate * share / RATIO**self._retreats}

    def note_sound(self, arrays: ArrayRecord) -> None:
        self._sound = arrays if self.is_searched else None

    def retreat(self) -> ArrayRecord | None:
        """Lower the rate and return the model to go on from, or return None to give up."""
        if self._sound is None or self._retreats == MAX_RETREATS:
            return None
        self._retreats += 1
        return self._sound

    def state_dict(self) -> State:
        return {"rate": self.rate, "retreats": self._retreats, "sound": self._sound}

    def load_state_dict(self, state: State) -> None:
        self.rate, self._retreats, self._sound = state["rate"], state["retreats"], state["sound"]


def decay(progress: float) -> float:
    """Return the share of the rate: all of it for half of the run, and then ever less."""
    return min(1.0, max(0.02, 2 * (1 - progress)))


def search(workload: Supervised) -> float:
    """Return the rate at which the miniature of this run ends with the lowest loss."""
    with (
        blamed("The task cannot be trained on its public data"),
        one_thread(),
        workload.rehearsal(on_validation=True) as public,
    ):
        rate = lowest(_Pilot(workload, public).loss)
    factor = SAFETY if not workload.budget else BOLDNESS if workload.task.classes else 1.0
    return float(f"{factor * rate:.2g}")


def lowest(loss_at: Callable[[float], float]) -> float:
    """Walk downhill over the rates, and then fit a parabola through the best and its neighbours."""

    @cache
    def loss(notch: int) -> float:
        found = loss_at(FIRST_RATE * RATIO**notch)
        return found if math.isfinite(found) else math.inf

    notch = 0
    while notch > -MAX_NOTCHES and (loss(notch) == math.inf or loss(notch - 1) < loss(notch)):
        notch -= 1
    while notch < MAX_NOTCHES and loss(notch + 1) < loss(notch):
        notch += 1
    if loss(notch) == math.inf:
        return FIRST_RATE  # no rate is to blame, and the run will say what is
    below, above = (loss(notch + side) - loss(notch) for side in (-1, 1))
    shift = 0.0 if below == math.inf else 0.5 - above / (below + above or 1)
    return float(FIRST_RATE * RATIO ** (notch + (-0.5 if above == math.inf else shift)))


class _Pilot:
    """One vehicle that stands for the whole fleet, and trains on public data."""

    def __init__(self, workload: Supervised, public: Examples) -> None:
        config, self._workload = workload.config, workload
        rows = stream(config.seed, "pilot").permutation(len(public))[:PILOT_RECORDS]
        self._data = public.subset(rows)
        run_steps = config.rounds * int(np.median(workload.full_steps))
        cohort = min(config.round.vehicles, config.fleet.size)
        if workload.budget:  # it may be spent before the last round
            run_steps = min(run_steps, workload.budget.steps * config.fleet.size // cohort)
        self._rounds = min(config.rounds, run_steps, PILOT_ROUNDS)
        self._steps = min(run_steps, PILOT_STEPS) // self._rounds
        self._gain, self._budget = 1.0, None
        if budget := workload.budget:
            # Clipped steps do not blow up, so noise sets the limit. Fewer and longer steps must go
            # as far as the run's, and gather as much noise as is left in the mean of a cohort.
            stretch = run_steps / (self._rounds * self._steps)
            self._gain = stretch / (1 - config.strategy.server_momentum)
            batch = budget.sample_rate * float(workload.examples.mean())
            own_batch = min(batch, len(self._data))
            self._budget = replace(
                budget,
                sample_rate=own_batch / len(self._data),
                noise=budget.noise * own_batch / batch / math.sqrt(cohort * stretch),
                steps=PILOT_STEPS,
            )

    def loss(self, rate: float) -> float:
        """Train at this rate, with the same draws for every rate, and put the model back."""
        workload, ledger = self._workload, Ledger(MemoryVault())
        random = stream(workload.config.seed, "pilot", 1)
        if self._budget:
            ledger.enrol(self._budget, len(self._data))
        with preserved(workload.model, workload.task.loss), seeded(workload.device):
            for done in range(self._rounds):
                told = {records.LEARNING_RATES[0]: rate * self._gain * decay(done / self._rounds)}
                trainer = Trainer(workload, self._data, self._steps, random, told=told)
                if self._budget:
                    trainer.train_privately(ledger, PILOT_STEPS, random, math.inf)
                else:
                    with workload.frozen.shown():
                        trainer.train()
            trainer.zero_gradients()
            loss = workload.task.evaluate(self._data, workload.device, only_loss=True)["loss"]
        # A lower loss only shows that these few records are known by heart, so it counts against.
        is_classifier = self._budget and workload.task.classes and loss > 0
        return loss + MEMORISED_LOSS**2 / loss if is_classifier else loss
