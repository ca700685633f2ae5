"""Virtual time to 75% on Fashion-MNIST at Dirichlet 0.1: Sojourn against tuned rivals.

    python experiments/headline.py tune OUT              writes experiments/headline/*.toml
    python experiments/headline.py race OUT [TRAFFIC]    each of those, on the highway by default
    python experiments/headline.py ablate OUT            Sojourn without each of its parts
    python experiments/headline.py others OUT            parked, and under DP

Results are kept in OUT, so a command can be broken off and given again.
"""

import contextlib
import csv
import hashlib
import json
import logging
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tomli_w
import torch

import sojourn
from sojourn.config import recipes, settings
from sojourn.report.comparison_page import interval

STORED = Path(__file__).parent / "headline"
TARGET, SEEDS, TUNING_SEEDS = 0.75, (0, 1, 2), (100, 101)
FINAL_AT_S, GIVE_UP_S = 240, 400
WORLD = settings.IDEAL_WORLD | {
    "task.name": "fashion-mnist",
    "task.dirichlet-alpha": 0.1,
    "traffic.source": "highway",
    "privacy.enabled": False,
    "secure-aggregation.enabled": False,
}
RIVAL = {
    "rounds": 100_000,
    "round.growth": "constant",
    "scheduler.name": "random",
    "strategy.recipe": "paper",
}
TRICKS = {"train.batch-size": 16, "train.logit-adjustment": 1.0, "scheduler.name": "mamba"}

# Each method has four axes of three values. The search starts from the first of each.
RATE, EPOCHS, DEADLINE = "train.learning-rate", "train.epochs", "round.deadline"
MOMENTUM, OPTIONS, SERVER_MOMENTUM = (
    "train.momentum",
    "strategy.options",
    "strategy.server-momentum",
)
WHOLE = {RATE: [0.1, 0.05, 0.2], EPOCHS: [1, 2, 3], DEADLINE: [10.0, 6.0, 20.0]}
PARTIAL = {DEADLINE: [6.0, 3.5, 12.0], MOMENTUM: [0.5, 0.0, 0.8]}
AXES = {
    "fedavg": WHOLE | {"scheduler.name": ["random", "filter", "feddate"]},
    "ruan": {RATE: [0.05, 0.02, 0.1], EPOCHS: [1, 2, 5]} | PARTIAL,
    "fednova": {RATE: [0.1, 0.05, 0.2], EPOCHS: [2, 1, 5]} | PARTIAL,
    "fedbuff": WHOLE | {OPTIONS: ["buffer_size=10", "buffer_size=5", "server_learning_rate=2.0"]},
    "fedasync": WHOLE | {OPTIONS: [f"mixing={share}" for share in (0.6, 0.3, 0.9)]},
    "fadas": WHOLE | {OPTIONS: [f"server_learning_rate={rate}" for rate in (0.01, 0.003, 0.03)]},
    "port": WHOLE | {OPTIONS: [f"buffer_size={size}" for size in (10, 5, 15)]},
}
OURS = {
    RATE: [0.06, 0.04, 0.08],
    SERVER_MOMENTUM: [0.6, 0.45, 0.72],
    DEADLINE: ["auto", 2.0, 4.0],
    MOMENTUM: [0.7, 0.5, 0.8],
}
ABLATIONS = {
    "all of it": {},
    "no logit adjustment": {"train.logit-adjustment": 0},
    "weighed by all its data": {"train.count-seen": False},
    "no server momentum": {SERVER_MOMENTUM: 0},
    "batches of 64": {"train.batch-size": 64, RATE: 0.1},
    "a deadline of 30 s": {DEADLINE: 30},
    "`random` for `mamba`": {"scheduler.name": "random"},
    "`greedy` for `mamba`": {"scheduler.name": "greedy"},
    "amplified as scheduled": {"strategy.amplification": "scheduled"},
    "growing cohort": {
        "round.growth": "sigmoid",
        "round.growth-slope": 0.3,
        "round.growth-midpoint": 10,
    },
    "every vehicle in coverage": {"round.vehicles": 60},
    "messages that cost nothing": {
        **{"radio.overhead-s": 0, "radio.bandwidth-mhz": 2000, DEADLINE: 2.6},
        **{"radio.vehicle-min-mhz": 200, "radio.vehicle-max-mhz": 200, "radio.unit-dbm": 60},
        **{"radio.vehicle-min-dbm": 50, "radio.vehicle-max-dbm": 50},
    },
}


class Enough(Exception):
    pass


def measure(out, values, least_s=0, most_s=GIVE_UP_S):
    """Runs for `least_s` virtual seconds, and on to the target or to `most_s`."""
    values = WORLD | values
    name = hashlib.sha256(json.dumps([values, least_s, most_s], sort_keys=True).encode())
    if (path := out / f"{name.hexdigest()[:12]}.json").exists():
        return json.loads(path.read_text())
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    curve = []

    def watch(row):
        curve.extend([(row["virtual_s"], row["accuracy"])] if "accuracy" in row else [])
        reached = any(accuracy >= TARGET for _, accuracy in curve)
        if row["virtual_s"] >= (least_s if reached else most_s):
            raise Enough

    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(Enough):
            sojourn.simulate(values | {"out": folder, "workers": 1, "report": False}, watch)
        attempts = list(csv.DictReader(Path(folder, "attempts.csv").read_text().splitlines()))
    target_s = min([time_s for time_s, accuracy in curve if accuracy >= TARGET], default=math.inf)
    paid = [row for row in attempts if float(row["end_s"]) <= target_s]
    # Accuracy swings from round to round, so the final one is a mean over the last fifth.
    end_s = least_s or curve[-1][0]
    last = [a for t, a in curve if 0.8 * end_s <= t <= end_s] or [
        a for t, a in curve if t <= end_s
    ][-1:]
    found = {
        "target_s": target_s,
        "final": 100 * float(np.mean(last)),
        "best": max(accuracy for _, accuracy in curve),
        "mb": sum(float(row["bytes"] or 0) for row in paid) / 1e6,
        "kj": sum(float(row["energy_j"] or 0) for row in paid) / 1e3,
    }
    path.write_text(json.dumps(found))
    return found


def search(out, fixed, axes):
    """One pass over the axes on one seed, and on past an axis's end while that helps.

    The best three settings then meet a second seed.
    """

    def cost_s(values, seed, most_s):
        found = measure(out, values | {"seed": seed, "evaluate-on": "validation"}, 0, most_s)
        return min(found["target_s"], most_s * (1 + 10 * max(TARGET - found["best"], 0)))

    best = fixed | {key: values[0] for key, values in axes.items()}
    tried = [(cost_s(best, TUNING_SEEDS[0], 300), best)]

    def wins(values):
        most_s = min(300, round(1.2 * tried[0][0]))  # past that it has lost anyway
        tried.append((cost_s(values, TUNING_SEEDS[0], most_s), values))
        tried.sort(key=lambda each: each[0])
        return tried[0][1] is values

    for key, values in axes.items():
        best = tried[0][1]
        for value in values[1:]:
            wins(best | {key: value})
    for key in (key for key in axes if key in (RATE, EPOCHS, DEADLINE)):
        values, value = [each for each in axes[key] if each != "auto"], tried[0][1][key]
        factor = {max(values): 1.5, min(values): 1 / 1.5}.get(value)
        while factor and (further := type(value)(round(value * factor, 3))) not in (0, value):
            if not wins(tried[0][1] | {key: (value := further)}):
                break
    most_s = min(300, round(2 * tried[0][0]))
    return min(tried[:3], key=lambda each: each[0] + cost_s(each[1], TUNING_SEEDS[1], most_s))[1]


def tune_rival(out, name):
    # An asynchronous round is one change to the model, so the shortest are tested less often.
    every = {"fedasync": 10, "fadas": 2}.get(name, 1)
    plain = search(out, RIVAL | {"strategy.name": name, "evaluate-every": every}, AXES[name])
    store(STORED / f"{name}.toml", plain)
    axes = {
        RATE: [plain[RATE] * factor for factor in (0.5, 0.25, 1)],
        SERVER_MOMENTUM: [0.0, 0.3, 0.6],
        DEADLINE: [round(plain[DEADLINE] * factor, 2) for factor in (1, 0.6, 1.5)],
        "scheduler.name": ["greedy", "mamba", plain["scheduler.name"]],
    }
    tricked = search(out, plain | TRICKS, axes) | {"train.count-seen": True}
    store(STORED / "with-tricks" / f"{name}.toml", tricked)


def store(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tomli_w.dumps(settings.nest(WORLD | values)))


def tune(out, pool):
    ours = pool.submit(search, out, {}, OURS)
    for rival in [pool.submit(tune_rival, out, name) for name in AXES]:
        rival.result()
    print("The search's choice for Sojourn, from its defaults:", ours.result())
    defaults = settings.dump(settings.load(WORLD))
    store(STORED / "sojourn.toml", {key: defaults[key] for key in recipes.TUNED})


def table(out, pool, cases):
    """A case is its settings, and the time at which its final accuracy is taken, if any."""
    futures = {
        name: [pool.submit(measure, out, values | {"seed": seed}, least_s) for seed in SEEDS]
        for name, (values, least_s) in cases.items()
    }
    print("| Method | Virtual s to 75% | MB | kJ | Final, % |")
    for name, each in futures.items():
        runs = [future.result() for future in each]
        times_s = [run["target_s"] for run in runs]
        cells = [f"{sum(np.isfinite(times_s))} of {len(runs)} within {GIVE_UP_S}", "", ""]
        if np.isfinite(times_s).all():
            cells = [
                spread(times_s, 0),
                *(f"{np.mean([r[k] for r in runs]):.0f}" for k in ("mb", "kj")),
            ]
        final = spread([run["final"] for run in runs], 1) if cases[name][1] else ""
        print(f"| {name} |", " | ".join([*cells, final]), "|", np.round(times_s), flush=True)


def spread(values, digits):
    mean, half = interval(np.array(values))
    return f"{mean:.{digits}f} ± {half:.{digits}f}"


def race(out, pool, traffic="highway"):
    final_s, cases = FINAL_AT_S if traffic == "highway" else 0, {}
    for path in sorted(
        STORED.glob("**/*.toml" if final_s else "*.toml"), key=lambda path: (path.parent, path.stem)
    ):
        values = settings.read_file(path) | {"traffic.source": traffic}
        name = str(path.relative_to(STORED).with_suffix(""))
        cases[name] = values, final_s if path.parent == STORED else 0
    published = RIVAL | {"strategy.name": "fedavg", "traffic.source": traffic}
    table(out, pool, cases | {"fedavg, 5 epochs": (published, final_s)})


def ablate(out, pool):
    cases = {name: (changes, 0) for name, changes in ABLATIONS.items()}
    table(
        out, pool, cases | {"no logit adjustment": (ABLATIONS["no logit adjustment"], FINAL_AT_S)}
    )


def others(out, pool):
    def best_of(tried):
        own = {"seed": TUNING_SEEDS[0], "evaluate-on": "validation"}
        found = [pool.submit(measure, out, values | own, FINAL_AT_S) for values in tried]
        print("Tuned:", best := tried[int(np.argmax([each.result()["final"] for each in found]))])
        return best

    private = {"privacy.enabled": True, "secure-aggregation.enabled": True}
    fedavg = private | {
        "strategy.name": "fedavg",
        "strategy.recipe": "paper",
        "scheduler.name": "random",
        "round.growth": "constant",
    }
    # It spends the same budget over about the rounds that fit in the time.
    lengths = [{EPOCHS: epochs, "rounds": rounds} for epochs, rounds in ((1, 30), (2, 15), (5, 10))]
    parked = RIVAL | {"strategy.name": "fedavg", "traffic.source": "parked"}
    cases = {
        "private": private,
        "private fedavg": fedavg,
        "private fedavg, tuned": best_of(
            [fedavg | {RATE: r} | each for r in (0.1, 0.3, 0.9, 2.7) for each in lengths]
        ),
        "parked": {"traffic.source": "parked"},
        "parked fedavg, tuned": best_of(
            [parked | {RATE: r, EPOCHS: e} for r in (0.05, 0.1, 0.2) for e in (1, 2)]
        ),
    }
    table(out, pool, {name: (values, FINAL_AT_S) for name, values in cases.items()})


if __name__ == "__main__":
    (results := Path(sys.argv[2]).absolute()).mkdir(exist_ok=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        command = {"tune": tune, "race": race, "ablate": ablate, "others": others}[sys.argv[1]]
        command(results, executor, *sys.argv[3:])
