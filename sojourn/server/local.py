"""A simulation on this machine's cores."""

import contextlib
import os

from sojourn import settings
from sojourn.client.app import app
from sojourn.server.run import OnRound, Run
from sojourn.server.summary import Summary
from sojourn.simulation.pool import WorkerPool

MOST_GPU_WORKERS = 4  # each holds a CUDA context of its own


def simulate(config: settings.Settings = None, on_round: OnRound | None = None) -> Summary:
    """Run a simulation, and write its run folder.

    `config` is a Config, a mapping of dotted keys, or the path of a TOML file. `on_round` is
    called with each row of `rounds.csv`.
    """
    run = Run(settings.load(config))
    on_cpu = run.workload.device.type == "cpu"
    useful = min(_cores(), run.config.round.vehicles, 10**9 if on_cpu else MOST_GPU_WORKERS)
    with contextlib.closing(WorkerPool(app, run.config.workers or useful, fork=on_cpu)) as workers:
        return run.execute(workers, on_round)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
