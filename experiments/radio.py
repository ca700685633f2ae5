"""FedHeRM against its rivals, with its ablations. Results are kept in OUT, so it can be resumed.

python experiments/radio.py study OUT    tunes each learner, then prints docs/radio.md's tables
python experiments/radio.py scale        5, 10 and 20 units
python experiments/radio.py uploads      a fleet's rounds over NOMA and over OFDMA
python experiments/radio.py public       trains the warm starts that ship with the package
"""

import csv
import hashlib
import itertools
import json
import logging
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import differential_evolution

import sojourn
from sojourn.client.training import prepare_process
from sojourn.config import settings
from sojourn.lab import evaluation, radio_baselines
from sojourn.lab.dry_run import DryRun
from sojourn.privacy.budget import Budget
from sojourn.radio import edge
from sojourn.radio.heuristic import Heuristic, at_random
from sojourn.report.comparison_page import interval
from sojourn.simulation.run import load_workload
from sojourn.tasks.radio import files

SEEDS, TUNING_SEED, PUBLIC_SEED = range(5), 100, 1000
BASE = {"task.name": "radio", "workers": 1, "report": False, "evaluate-every": 2}
OPEN = {"privacy.enabled": False, "secure-aggregation.enabled": False}
TRIED = [
    {"train.learning-rate": rate, "edge.interference-price": price}
    for rate, price in itertools.product((0.004, 0.012), (1.3, 2.2))
]
HEURISTIC_LIMITS = [(0, 45), (0, 1), (-0.3, 1), (0.3, 2), (0.6, 3), (0, 1.2)]
COLUMNS = ("reward", "throughput_mbps", "latency_ms", "energy_mj", "fairness")


def load(changes):
    units = load_workload(settings.load(BASE | changes))
    prepare_process(units.device, 0)
    return units, units.scenario


def federated(changes, out):
    summary = sojourn.simulate(BASE | changes | {"out": out}, resume=True)
    rows = list(csv.DictReader((out / "rounds.csv").read_text().splitlines()))
    _, scenario = load(changes | OPEN)
    policy = files.load(out / "policy.safetensors").policy
    return summary.metrics | {
        "validation": scenario.score(policy(), scenario.validation)["reward"],
        "curve": [float(row["reward"]) for row in rows if row["reward"]],
        "epsilon": summary.epsilon,
        "wall_s": summary.wall_s,
    }


def kilobytes(out):
    attempts = csv.DictReader((out / "attempts.csv").read_text().splitlines())
    return sum(int(row["bytes"]) for row in attempts) / 1e3


def learner(kind, changes, _):
    units, scenario = load(changes | OPEN)
    curve = []
    for number, policy in enumerate(getattr(radio_baselines, kind)(units), 1):
        if number % BASE["evaluate-every"] == 0:
            curve.append(scenario.score(policy(), scenario.test)["reward"])
    validation = scenario.score(policy(), scenario.validation)["reward"]
    return scenario.score(policy(), scenario.test) | {"curve": curve, "validation": validation}


def fixed(kind, changes, _):
    """The heuristic is tuned anew for each seed's own cells."""
    _, scenario = load(changes | OPEN)
    policy = at_random(np.random.default_rng(0))
    if kind == "frozen":
        policy = files.load(files.PUBLIC / "sac.safetensors").policy()
    if kind == "heuristic":
        found = differential_evolution(
            lambda x: -scenario.score(Heuristic(*x), scenario.validation)["reward"],
            HEURISTIC_LIMITS,
            x0=astuple(Heuristic())[:6],
            **{"popsize": 4, "maxiter": 10, "seed": 0, "polish": False},
        )
        policy = Heuristic(*found.x)
    return scenario.score(policy, scenario.test)


def tiny(changes, _):
    """One slot in a lone cell with two sub-channels and three busy vehicles."""
    small = {"roadside.units": 1, "radio.sub-channels": 2, "radio.bandwidth-mhz": 4}
    _, scenario = load(changes | OPEN | small | {"traffic.density": 3})
    random, world, rewards = np.random.default_rng(0), scenario.world, []
    agent = files.load(files.PUBLIC / "sac.safetensors")
    while len(rewards) < 12:
        network = edge.EdgeNetwork(world, scenario.test, 1, 1, random)
        if np.count_nonzero(network.vehicles.queue) == 3:
            policies = (at_random(random), Heuristic(), agent.policy())
            services = (edge.serve(world, network.vehicles, p(network.observe())) for p in policies)
            grid = [0.01, 0.1, 1], np.linspace(0.3, 1, 8)
            best = radio_baselines.best_reward(world, network.vehicles, *grid)
            rewards.append([*(service.reward.item() for service in services), best])
    names = ("random", "heuristic", "warm start", "exhaustive")
    return dict(zip(names, np.mean(rewards, axis=0), strict=True))


METHODS = {"federated": federated, "tiny": tiny}
METHODS |= {kind: partial(learner, kind) for kind in ("independent", "centralised")}
METHODS |= {kind: partial(fixed, kind) for kind in ("random", "heuristic", "frozen")}


def result(out, method, changes):
    logging.getLogger("flwr").setLevel(logging.WARNING)
    name = hashlib.sha256(json.dumps([method, changes], sort_keys=True).encode()).hexdigest()[:12]
    if not (path := out / f"{name}.json").exists():
        path.write_text(json.dumps(METHODS[method](changes, out / name)))
    return json.loads(path.read_text())


def spread(values, digits=3):
    mean, half = interval(np.array(values, float))
    return f"{mean:.{digits}f} ± {half:.{digits}f}"


def composed_epsilon(per_round):
    rounds = settings.load(BASE).rounds
    return round(Budget.calibrate(per_round, 1e-5, 1.0, 1).epsilon_after(rounds), 2)


def study(out, pool):
    def run_all(cases, seeds=SEEDS):
        futures = {
            name: [pool.submit(result, out, method, changes | {"seed": seed}) for seed in seeds]
            for name, (method, changes) in cases.items()
        }
        return {name: [future.result() for future in each] for name, each in futures.items()}

    learners = {
        "federated": ("federated", OPEN),
        "FedAvg": ("federated", OPEN | {"strategy.name": "fedavg"}),
        "independent": ("independent", {}),
        "centralised": ("centralised", {}),
        "DRQN": ("federated", OPEN | {"task.model": "drqn"}),
    }
    for name, (method, own) in learners.items():
        found = run_all({i: (method, own | t) for i, t in enumerate(TRIED)}, [TUNING_SEED])
        best = TRIED[max(found, key=lambda i: found[i][0]["validation"])]
        print(name, best, [round(each[0]["validation"], 3) for each in found.values()])
        learners[name] = method, own | best

    cases = {kind: (kind, {}) for kind in ("random", "heuristic", "frozen")} | learners
    cases["private, the default"] = "federated", {}
    masks = {"secure-aggregation.enabled": True}
    cases["federated, masked"] = "federated", learners["federated"][1] | masks
    for level, name in itertools.product(("low", "high"), ("federated", "FedAvg")):
        cases[f"{name}, {level}"] = "federated", learners[name][1] | {"edge.heterogeneity": level}
    for per_round in (1, 5, 10):
        cases[f"ε = {per_round} a round"] = (
            "federated",
            {"privacy.epsilon": composed_epsilon(per_round)},
        )
    cases["private, all weights"] = (
        "federated",
        {"edge.shared": "all", "privacy.clip": 1, "rounds": 10},
    )
    results = run_all(cases)
    print("| Method |", " | ".join(COLUMNS), "| ε | Wall s |")
    for name, runs in results.items():
        cells = [spread([r["reward"] for r in runs])]
        cells += [
            f"{np.mean([r.get(c) or np.nan for r in runs]):.3g}"
            for c in (*COLUMNS[1:], "epsilon", "wall_s")
        ]
        print(f"| {name} |", " | ".join(cells), "|")

    rewards = {name: np.array([r["reward"] for r in runs]) for name, runs in results.items()}
    span = rewards["heuristic"] - rewards["random"]
    for one, other in [
        *(
            ("federated", other)
            for other in ("heuristic", "centralised", "independent", "federated, masked")
        ),
        *((f"federated{level}", f"FedAvg{level}") for level in (", low", "", ", high")),
        *(("private, the default", other) for other in ("heuristic", "frozen")),
    ]:
        gain = rewards[one] - rewards[other]
        print(f"{one} - {other}: {spread(gain, 4)}, {spread(100 * gain / span, 1)}% of the span")
    for name in ("federated", "independent"):
        print(name, "by round:", np.mean([r["curve"] for r in results[name]], axis=0).round(3))
    (cells,) = run_all({"tiny": ("tiny", {})}).values()
    print("Tiny cells:", {name: spread([each[name] for each in cells]) for name in cells[0]})


def scale():
    print("| Units | Server's CPU, ms a round | kB a round |")
    for units in (5, 10, 20):
        changes = {
            "roadside.units": units,
            "privacy.enabled": False,
            "rounds": 6,
            "edge.updates": 1,
        }
        with tempfile.TemporaryDirectory() as out:
            cpu_s = []
            sojourn.simulate(
                BASE | changes | {"evaluate-every": 0, "out": out},
                lambda _: cpu_s.append(time.process_time()),  # noqa: B023
            )
            round_kb = kilobytes(Path(out)) / 6
        print(f"| {units} | {1e3 * np.median(np.diff(cpu_s)):.0f} | {round_kb:.0f} |")


def uploads():
    world = OPEN | {"traffic.source": "highway", "task.name": "fashion-mnist", "rounds": 5}
    world |= settings.IDEAL_WORLD | {"strategy.recipe": "paper", "round.growth": "constant"}
    noma = {"radio.access": "noma"}
    radios = {
        "OFDMA": {},
        "heuristic": noma,
        "policy": noma | {"radio.policy": files.PUBLIC / "sac.safetensors"},
    }
    for model, own in (("lenet", {}), ("cnn", {"fleet.sample-ms": 0.1})):
        cases = list(
            evaluation.worlds(settings.load(world | own | {"task.model": model}), len(SEEDS))
        )
        for name, radio in radios.items():
            changes = radio | {"scheduler.name": "greedy", "scheduler.predictor": "kinematic"}
            runs = [list(DryRun(settings.load(c, changes), burden).rounds()) for c, burden in cases]
            round_s = [np.mean([each.round_s for each in run]) for run in runs]
            delivered = np.mean([len(each.delivered) for run in runs for each in run])
            print(f"| {model} | {name} | {spread(round_s, 1)} | {delivered:.1f} |", flush=True)


def public():
    for name in files.AGENTS:
        units, scenario = load(OPEN | {"task.model": name, "seed": PUBLIC_SEED, "rounds": 60})
        replay, random = None, np.random.default_rng(0)
        for number in range(1, units.config.rounds + 1):
            replay, _ = units.practise(units.agent, slice(None), replay, number, random)
        files.save(units.agent, files.PUBLIC / f"{name}.safetensors")
        print(name, scenario.score(units.agent.policy(), scenario.validation))


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    if sys.argv[1] != "study":
        {"scale": scale, "uploads": uploads, "public": public}[sys.argv[1]]()
    else:
        (folder := Path(sys.argv[2]).absolute()).mkdir(exist_ok=True)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
            study(folder, executor)
