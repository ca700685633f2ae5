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
import shlex
import statistics
import subprocess
import tempfile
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


def output_of(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def sojourn(through_flower: bool, clients: int, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        job = JOB | {"fleet.size": clients, "rounds": rounds, "out": out}
        pairs = [f"{key}={json.dumps(value)}" for key, value in job.items()]
        if through_flower:
            one_actor_a_core = ["--federation-config", "client-resources-num-cpus=1"]
            output_of(
                ["flwr", "run", str(APP), "--stream", "-c", " ".join(pairs), *one_actor_a_core]
            )
        else:
            output_of(["sojourn", "run", *(f"--set={pair}" for pair in pairs)])
        rows = list(csv.DictReader(Path(out, "rounds.csv").read_text().splitlines()))
    # As for the peers: the median, without the rounds that warm up and evaluate.
    seconds = np.diff([float(row["wall_s"]) for row in rows])[1:-1]
    return {"seconds_per_round": float(np.median(seconds)), "accuracy": float(rows[-1]["accuracy"])}


def peer(command: str, clients: int, rounds: int) -> dict[str, float]:
    arguments = [*shlex.split(command), f"--clients={clients}", f"--rounds={rounds}"]
    for _ in range(5):  # under torchrun, one rank may abort at exit and take the other along
        done = subprocess.run(arguments, capture_output=True, text=True)
        if done.stdout.rstrip().endswith("}"):
            return json.loads(done.stdout.splitlines()[-1])
    raise SystemExit(done.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--clients", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    programs = {"sojourn run": partial(sojourn, False), "flwr run app": partial(sojourn, True)}
    programs |= {name: partial(peer, cmd) for name, cmd in (p.split("=", 1) for p in args.peer)}

    print("| Clients | Program | s per round | Against `sojourn run` | Accuracy |")
    print("|---|---|---|---|---|")
    for clients in args.clients:
        runs = [
            {name: program(clients, args.rounds) for name, program in programs.items()}
            for _ in range(args.repeats)
        ]
        seconds, accuracy = (
            {name: statistics.median(run[name][field] for run in runs) for name in programs}
            for field in ("seconds_per_round", "accuracy")
        )
        for name in programs:
            ratio = seconds[name] / seconds["sojourn run"]
            print(
                f"| {clients} | {name} | {seconds[name]:.3f} | {ratio:.2f} | {accuracy[name]:.1%} |"
            )


if __name__ == "__main__":
    main()
