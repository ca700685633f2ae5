"""Seconds per round of one FedAvg job, for Sojourn and its peers in one interleaved run.

The job: LeNet-5 on Fashion-MNIST in equal IID shares, 20 clients a round, one local epoch,
batch 64, SGD at 0.05 with momentum 0.9, one evaluation at the end.

A peer is a command that takes `--clients N --rounds N`, and whose last line of output is JSON
with `seconds_per_round` and `accuracy`:

    python benchmarks/round_time.py --peer "flower=python stock_flower.py"
"""

import argparse
import csv
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

APP = Path(__file__).parent.parent / "app"
JOB = {
    "task.name": "fashion-mnist",
    "task.model": "lenet",
    "task.partition": "iid",
    "task.validation": 0,
    "traffic.source": "parked",
    "round.growth": "constant",
    "strategy.name": "fedavg",
    "strategy.recipe": "paper",
    "scheduler.name": "random",
    "train.epochs": 1,
    "train.batch-size": 64,
    "train.learning-rate": 0.05,
    "train.momentum": 0.9,
    "evaluate-every": 0,
    "report": False,
    "privacy.enabled": False,
    "secure-aggregation.enabled": False,
}


WHOLE_SYSTEM = {
    "traffic.source": "grid",
    "scheduler.name": "mamba",
    "secure-aggregation.enabled": True,
}


def result_line(command: list[str], mark: str) -> tuple[str, float]:
    """The line of output that holds the mark, and the seconds from the launch to it."""
    for _ in range(5):  # under torchrun, one rank may abort at exit and take the other along
        began_s, env = time.perf_counter(), os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            lines = [(line, time.perf_counter() - began_s) for line in child.stdout]
        if found := [each for each in lines if mark in each[0]]:
            return found[-1]
    raise SystemExit("".join(line for line, _ in lines))


def sojourn(
    through_flower: bool, more: dict[str, object], clients: int, rounds: int
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        job = JOB | more | {"fleet.size": clients, "rounds": rounds, "out": out}
        pairs = [f"{key}={json.dumps(value)}" for key, value in job.items()]
        command = ["sojourn", "run", *(f"--set={pair}" for pair in pairs)]
        if through_flower:
            one_actor_a_core = ["--federation-config", "client-resources-num-cpus=1"]
            command = [
                "flwr",
                "run",
                str(APP),
                "--stream",
                "-c",
                " ".join(pairs),
                *one_actor_a_core,
            ]
        _, whole_s = result_line(command, "Stopped after")
        rows = list(csv.DictReader(Path(out, "rounds.csv").read_text().splitlines()))
    # As for the peers: the median, without the rounds that warm up and evaluate.
    round_s = float(np.median(np.diff([float(row["wall_s"]) for row in rows])[1:-1]))
    return {
        "seconds_per_round": round_s,
        "accuracy": float(rows[-1]["accuracy"]),
        "whole_s": whole_s,
    }


def peer(command: str, clients: int, rounds: int) -> dict[str, float]:
    arguments = [*shlex.split(command), f"--clients={clients}", f"--rounds={rounds}"]
    line, whole_s = result_line(arguments, '{"seconds_per_round"')
    return json.loads(line[line.index("{") :]) | {"whole_s": whole_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--clients", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    programs = {
        "sojourn run": partial(sojourn, False, {}),
        "with traffic, Mamba and masks": partial(sojourn, False, WHOLE_SYSTEM),
        "flwr run app": partial(sojourn, True, {}),
    }
    programs |= {name: partial(peer, cmd) for name, cmd in (p.split("=", 1) for p in args.peer)}

    print("| Clients | Program | s per round | Ratio | Accuracy | Start and round 1, s |")
    print("|---|---|---|---|---|---|")
    for clients in args.clients:
        runs = [
            {name: program(clients, args.rounds) for name, program in programs.items()}
            for _ in range(args.repeats)
        ]
        seconds, accuracy, whole_s = (
            {name: statistics.median(run[name][field] for run in runs) for name in programs}
            for field in ("seconds_per_round", "accuracy", "whole_s")
        )
        for name in programs:
            ratio = seconds[name] / seconds["sojourn run"]
            print(
                f"| {clients} | {name} | {seconds[name]:.3f} | {ratio:.2f} | {accuracy[name]:.1%} "
                f"| {whole_s[name] - (args.rounds - 1) * seconds[name]:.1f} |"
            )


if __name__ == "__main__":
    main()
