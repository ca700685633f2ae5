"""A grid of settings over seeds, on all cores."""

import csv
import hashlib
import io
import itertools
import logging
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sojourn import settings
from sojourn.config import Config
from sojourn.errors import InputError, RunFailedError
from sojourn.files import as_text, write_atomically
from sojourn.server import assembly
from sojourn.server.folder import CONFIG, check_same
from sojourn.server.local import cores, simulate
from sojourn.server.summary import Summary

MOST_RUNS = 10_000


@dataclass(frozen=True)
class Case:
    varied: dict[str, settings.Scalar]
    config: Config


def plan(base: Config, varied: Mapping[str, Sequence[Any]], seeds: int, out: Path) -> list[Case]:
    """Every setting is checked here, before anything runs."""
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
            if Path(config.out, CONFIG).is_file():
                check_same(config)
            cases.append(Case({key: settings.dump(config)[key] for key in keys}, config))
            if len(cases) > MOST_RUNS:
                raise InputError(f"That is more than {MOST_RUNS:,} runs.")
        assembly.check(config)
    return cases


def run_all(
    cases: list[Case], workers: int | None, on_done: Callable[[int, str], None]
) -> list[str]:
    """Finished runs are skipped, and broken-off ones resumed. Returns the failures' messages."""
    waiting = [case for case in cases if not Summary.of_finished(Path(case.config.out))]
    # Spawned, since this process may have used CUDA or threads. Each serves many runs.
    context, failures = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(workers or cores(), context, _prepare) as pool:
        futures = {pool.submit(_run, case.config): case for case in waiting}
        try:
            for done, future in enumerate(as_completed(futures), len(cases) - len(waiting) + 1):
                name = Path(futures[future].config.out).name
                try:
                    future.result()
                except (InputError, RunFailedError) as error:
                    failures.append(f"{name}: {error}")
                on_done(done, name)
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()  # their checkpoints stay, and their workers end with them
            raise
    return failures


def write_results(cases: list[Case], out: Path) -> None:
    rows = []
    for case in cases:
        summary = Summary.of_finished(Path(case.config.out))
        fields = summary.to_json() if summary else {}
        plain = {key: value for key, value in fields.items() if not isinstance(value, dict | list)}
        run = Path(case.config.out).relative_to(out.resolve()).as_posix()
        rows.append(
            case.varied
            | {"seed": case.config.seed}
            | fields.get("metrics", {})
            | plain
            | {"run": run}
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


def _run(config: Config) -> None:
    simulate(config, resume=True)
