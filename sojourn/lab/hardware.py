"""Time a task's steps on this machine, and find the `fleet` settings that simulate it.

The steps are taken on the public test data, and are charged to a ledger that is thrown away.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from scipy import optimize

from sojourn.client.supervised import Supervised
from sojourn.client.training import Trainer, prepare_process
from sojourn.config import Config, settings
from sojourn.config.recipes import RADIO_TASK
from sojourn.errors import InputError
from sojourn.numerics import Floats, Ints
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import MemoryVault
from sojourn.tasks.drives import History
from sojourn.tasks.task import Examples

Clock = Callable[[], float]

MIN_LARGEST_BATCH = 8  # so that even a run with tiny batches has several sizes to fit a line to
TRIAL_S, TRIALS = 0.2, 3
MAX_TRIAL_STEPS = 1000
MAX_SLOWDOWN = 20.0  # more only shows that a plain sample was too quick to time
MIN_SAMPLES_SHARE = 1e-3  # of a step's time, since `fleet.sample-ms` cannot be 0


@dataclass(frozen=True)
class Measurement:
    batch_sizes: Ints
    measured_ms: Floats  # for a step of each size
    simulated_ms: Floats
    fleet: dict[str, float]  # the settings, by dotted key


def measure(config: Config, clock: Clock = time.perf_counter) -> Measurement:
    """Time steps at `train.batch-size` and at fractions of it, with DP if the run has it."""
    if config.task.name == RADIO_TASK:
        raise InputError("The radio task's updates last as long as its episodes, on any machine.")
    usual = config.train.batch_size
    largest = max(usual, MIN_LARGEST_BATCH)
    sizes = np.unique([usual, *(largest // divisor for divisor in (8, 4, 2, 1))])
    changes: dict[str, settings.Scalar] = {"train.batch-size": largest}
    if config.task.partition == "road":  # where the data lies is of no matter, and needs traffic
        changes["task.partition"] = "iid"
    config = settings.load(config, changes)
    workload = Supervised(config, history=cache(partial(_history, config)))
    prepare_process(workload.device, config.seed)

    def timed(private: bool) -> tuple[Floats, float, float]:
        with workload.rehearsal() as test:
            step_ms = partial(_step_ms, workload, test, private=private, clock=clock)
            times_ms = np.array([*map(step_ms, sizes.tolist())])
        return times_ms, *_line(sizes, times_ms, usual)

    measured_ms, step_ms, sample_ms = timed(config.privacy.enabled)
    slowdown = sample_ms / timed(False)[2] if config.privacy.enabled else 1.0
    slowdown = min(max(slowdown, 1.0), MAX_SLOWDOWN)
    fleet = {
        "fleet.step-ms": _rounded(step_ms),
        "fleet.sample-ms": _rounded(sample_ms / slowdown / workload.relative_cost),
        "fleet.sample-sigma": 0.0,
    }
    if config.privacy.enabled:
        fleet["fleet.private-slowdown"] = _rounded(slowdown)
    return Measurement(sizes, measured_ms, step_ms + sample_ms * sizes, fleet)


def _history(config: Config) -> History:
    """Only a task that makes its data from drives asks for traffic."""
    from sojourn.simulation.drives import Past  # loads SUMO

    return Past(config)()


def _line(sizes: Ints, times_ms: Floats, usual: int) -> tuple[float, float]:
    """Return a step's fixed time and its time per sample, which are exact at the usual size."""
    terms = np.column_stack([np.ones(len(sizes)), sizes]) / times_ms[:, None]
    step_ms, sample_ms = optimize.nnls(terms, np.ones(len(sizes)))[0]  # least relative errors
    sample_ms = max(sample_ms, MIN_SAMPLES_SHARE * step_ms / usual)
    scale = times_ms[sizes == usual][0] / (step_ms + sample_ms * usual)
    return float(scale * step_ms), float(scale * sample_ms)


def _step_ms(
    workload: Supervised, test: Examples, batch_size: int, private: bool, clock: Clock
) -> float:
    """Return a step's median time over a few updates, each long enough to hide its set-up."""
    batches = 1 if private else int(workload.epoch_steps(batch_size))  # that it is cut into
    data, random = (
        test.subset(np.arange(batches * batch_size) % len(test)),
        np.random.default_rng(0),
    )

    def update_s(steps: int) -> float:
        trainer, ledger = Trainer(workload, data, steps, random), Ledger(MemoryVault())
        if private:
            assert workload.budget is not None
            ledger.enrol(replace(workload.budget, sample_rate=1.0, steps=steps), batch_size)
        began_s = clock()
        if private:
            trainer.train_privately(ledger, steps, None, math.inf)
        else:
            trainer.train()
        if workload.device.type == "cuda":
            torch.cuda.synchronize(workload.device)
        return clock() - began_s

    update_s(1)  # the first step of a shape is slow
    steps = math.ceil(TRIAL_S / max(update_s(1), TRIAL_S / MAX_TRIAL_STEPS))
    return 1000 * statistics.median(update_s(steps) for _ in range(TRIALS)) / steps


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
