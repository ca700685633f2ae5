"""A simulation on this machine's cores."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sojourn.client.app import app
from sojourn.client.workload import device_of
from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.server.run import OnRound
from sojourn.server.summary import Summary
from sojourn.server.unused_settings import NO_CHANGES, Changes
from sojourn.simulation.backends.broadcast import Handover
from sojourn.simulation.backends.pool import WorkerPool
from sojourn.simulation.run import SimulatedRun
from sojourn.tasks import given
from sojourn.tasks.task import Task

MAX_GPU_WORKERS = 4  # each holds a CUDA context of its own


def simulate(
    config: settings.Settings | Task = None,
    on_round: OnRound | None = None,
    resume: bool = False,
    *,
    task: Task | None = None,
) -> Summary:
    """Run a simulation, and write its run folder.

    `config` is a Config, a mapping of dotted keys, or the path of a TOML file. `on_round` is
    called with each row of `rounds.csv`. With `resume`, a run that `out` holds goes on from
    its last checkpoint. A Task object may be given as `task`, as the value of `task.name`, or
    alone in place of `config`.
    """
    config, task = _apart(config, task)
    with given.named(task) if task else contextlib.nullcontext() as name:
        loaded = settings.load(config, {"task.name": name} if name else {})
        return simulate_changed(loaded, NO_CHANGES, on_round, resume)


def _apart(config: settings.Settings | Task, task: Task | None) -> tuple[settings.Settings, Any]:
    """Return the settings without a Task object, and the one such object that was given."""
    if not isinstance(task, Task | None):
        raise InputError(f"`task` must be a sojourn.Task, but is a {type(task).__name__}.")
    if isinstance(config, Task):
        config = {"task": config}
    if not isinstance(config, Mapping):
        return config, task
    values = settings.flatten(config)
    tasks = [values.pop(k) for k in ("task", "task.name") if isinstance(values.get(k), Task)]
    tasks += [task] if task else []
    if len(tasks) + (values.get("task.name", given.NAME) != given.NAME) > 1:
        raise InputError("`simulate` was given two tasks. Leave one of them out.")
    return values, next(iter(tasks), None)


def simulate_changed(
    config: Config, changes: Changes, on_round: OnRound | None = None, resume: bool = False
) -> Summary:
    """Do as `simulate` does, for a configuration that was made by changing another."""
    if resume and not config.out:
        raise InputError("--resume needs the run's folder in --out.")
    finished = resume and Summary.of_finished(Path(config.out))
    if resume and not finished and config.traffic.source.startswith(settings.TRACI_SCHEME):
        raise InputError("A run in an attached SUMO cannot be resumed: its traffic is gone.")
    run = SimulatedRun(config, resume, changes)
    return finished.checked() if finished else execute(run, on_round)


def execute(run: SimulatedRun, on_round: OnRound | None = None) -> Summary:
    on_cpu = run.workload.device.type == "cpu"
    useful = min(cores(), run.config.round.vehicles, 10**9 if on_cpu else MAX_GPU_WORKERS)
    handed = Handover(run.workload)
    pool = WorkerPool(app, run.config.workers or useful, fork=on_cpu, prepare=handed)
    with contextlib.closing(pool) as workers:
        return run.execute(workers, on_round)


def parallel_runs(config: Config) -> int:
    """Return how many runs this machine should have going at once."""
    return cores() if device_of(config.device).type == "cpu" else min(cores(), MAX_GPU_WORKERS)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
