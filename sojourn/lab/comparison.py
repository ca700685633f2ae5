"""A comparison: every combination of some settings, run over seeds on all cores."""

import csv
import hashlib
import io
import itertools
import logging
import math
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sojourn.config import Config, settings
from sojourn.errors import InputError, RunFailedError
from sojourn.report.records import RunRecords, differing_settings
from sojourn.server import factory, provenance
from sojourn.server.folder import CONFIG, SUMMARY
from sojourn.server.summary import Summary
from sojourn.server.unused_settings import Changes
from sojourn.simulation import local
from sojourn.simulation.run import SimulatedRun
from sojourn.storage.files import as_text, write_atomically

MAX_RUNS = 10_000

Failure = tuple[str, InputError | RunFailedError]  # of the run with this name


@dataclass(frozen=True)
class Case:
    varied: dict[str, settings.Scalar]
    config: Config


def plan(base: Config, varied: Mapping[str, Sequence[Any]], seeds: int, out: Path) -> list[Case]:
    """Return a case for each combination and seed, and check their settings before any runs."""
    if not varied:
        raise InputError("There is nothing to compare. Add --vary KEY=A,B.")
    axes = [
        [settings.flatten(each if isinstance(each, dict) else {key: each}) for each in values]
        for key, values in settings.flatten(varied).items()
    ]
    axes = [list({repr(change): change for change in axis}.values()) for axis in axes]
    keys = list(dict.fromkeys(key for axis in axes for change in axis for key in change))
    if {"seed", "out"} & {*keys}:
        raise InputError("seed and out cannot be varied: use --seeds and --out.")
    cases = []
    for parts in itertools.product(*axes):
        changes = {key: value for part in parts for key, value in part.items()}
        # The name is for people, and the hash keeps two that read alike apart.
        name = re.sub(r"[^\w.]+", "-", "_".join(map(str, changes.values())))[-60:].strip(".-")
        name += "_" + hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()[:6]
        for seed in range(base.seed, base.seed + seeds):
            own = {"seed": seed, "out": out / "runs" / f"{name}_seed{seed}", "workers": 1}
            config = settings.load(base, changes | own)
            cases.append(Case({key: settings.dump(config)[key] for key in keys}, config))
            if len(cases) > MAX_RUNS:
                raise InputError(f"That is more than {MAX_RUNS:,} runs.")
        factory.check(config)
    return cases


def run_all(
    cases: list[Case],
    overridden: Collection[str],
    workers: int | None,
    by_rounds: bool,
    on_done: Callable[[int, str], None],
) -> list[Failure]:
    """Run what is new or has changed, and resume what was broken off.

    All runs end at one virtual time, unless `by_rounds` lets each take its own for its rounds.
    """
    changes, failures = Changes(overridden, list(cases[0].varied)), list[Failure]()
    configs = [case.config for case in cases]
    # Spawned, since this process may have used CUDA or threads. Each serves many runs.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers or local.parallel_runs(configs[0]), context, _prepare) as pool:
        try:
            if not by_rounds:
                configs = _ending_together(configs, changes, workers, pool)
            futures = {pool.submit(_run, config, changes): config for config in configs}
            for done, future in enumerate(as_completed(futures), 1):
                name = Path(futures[future].out).name
                try:
                    if not future.result():
                        continue
                except (InputError, RunFailedError) as error:
                    failures.append((name, error))
                on_done(done, name)
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()  # their checkpoints stay, and their workers end with them
            raise
    return failures


def _ending_together(
    configs: list[Config], changes: Changes, workers: int | None, pool: ProcessPoolExecutor
) -> list[Config]:
    """Give each run its end: the time that is set, or else what the first needs for its rounds."""
    ends_s = [
        config.until_s or (config.traffic.duration or 0) / config.traffic.tempo
        for config in configs
    ]
    pilot_s = 0.0 if all(ends_s) else _pilot_s(configs, changes, workers, pool)
    return [
        settings.load(config, {"until-s": end_s or pilot_s})
        for config, end_s in zip(configs, ends_s, strict=True)
    ]


def _pilot_s(
    configs: list[Config], changes: Changes, workers: int | None, pool: ProcessPoolExecutor
) -> float:
    errors = []
    for config in (each for each in configs if each.seed == configs[0].seed):
        out = Path(config.out).parents[1] / "pilot" / Path(config.out).name
        pilot = settings.load(config, {"out": out, "workers": workers, "report": False})
        try:
            pool.submit(_run, pilot, changes).result()
            return math.ceil(float(RunRecords.read(out).summary["virtual_s"]))
        except RunFailedError as error:  # a method that fails sets no time for the others
            errors.append(error)
    raise errors[0]


def ended_runs(cases: list[Case]) -> list[Path]:
    return [Path(case.config.out) for case in cases if Path(case.config.out, SUMMARY).is_file()]


def write_results(cases: list[Case], out: Path) -> None:
    rows, folders = [], ended_runs(cases)
    differing = differing_settings([RunRecords.read(folder) for folder in folders])
    for case in cases:
        summary = Summary.of_finished(folder := Path(case.config.out))
        fields = summary.to_json() if summary else {}
        plain = {key: value for key, value in fields.items() if not isinstance(value, dict | list)}
        rows.append(
            case.varied
            | differing.get(folder, {})
            | {"seed": case.config.seed}
            | fields.get("metrics", {})
            | plain
            | {"run": folder.relative_to(out.resolve()).as_posix()}
        )
    columns, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in (columns, *([row.get(column) for column in columns] for row in rows)):
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    write_atomically(out / "results.csv", text.getvalue().encode())


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    logging.getLogger("flwr").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(config: Config, changes: Changes) -> bool:
    """Return whether there was anything left to run."""
    folder = Path(config.out)
    if (folder / CONFIG).is_file():
        same_end = settings.load(folder / CONFIG).until_s == config.until_s
        if not (same_end and provenance.is_comparable(config)):
            _set_aside(folder)
    try:
        run = SimulatedRun(config, True, changes)
        if finished := Summary.of_finished(folder):
            finished.checked()
            return False
        local.execute(run)
    except provenance.StaleRunError:
        _set_aside(folder)
        local.execute(SimulatedRun(config, False, changes))
    return True


def _set_aside(folder: Path) -> None:
    """Move an outdated run to where the comparison does not look, so that nothing is lost."""
    outdated = folder.parents[1] / "outdated" / folder.parent.name
    outdated.mkdir(parents=True, exist_ok=True)
    places = (outdated / f"{folder.name}_{count}" for count in itertools.count(1))
    folder.rename(next(place for place in places if not place.exists()))
