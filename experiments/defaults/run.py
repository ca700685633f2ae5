"""Compare the default settings with nine hand-set rates and batch sizes, on six tasks.

    python experiments/defaults/run.py OUT --gtsrb FOLDER [--only tabular:8 lenet:off ...]

It resumes, and prints the table of what has been run. Each seed is one of the fleet and its data.
"""

import argparse
import itertools
import json
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from sojourn import simulate
from sojourn.errors import RunFailedError

HERE = Path(__file__).parent
# The method was chosen on the first four.
TASKS = {
    "tabular": {"task.name": f"{HERE}/tasks.py:tabular"},
    "lenet": {"task.model": "lenet"},
    "motion": {"task.name": "motion"},
    "signs": {"task.name": "signs"},
    "lstm": {"task.name": f"{HERE}/tasks.py:lstm"},
    "cnn": {"task.model": "cnn", "radio.preset": "cellular"},
}
RATES = {"off": (0.015, 0.05, 0.15), "8": (0.03, 0.1, 0.3), "1": (0.005, 0.015, 0.05)}
BATCHES = {"off": (16, 32, 64), "8": (32, 64, 128), "1": (32, 64, 128)}


def settings_of(case: str, gtsrb: str, seed: int) -> dict:
    task, epsilon = case.split(":")
    private = {"privacy.epsilon": epsilon, "privacy.seeded": True}
    values = TASKS[task] | ({"privacy.enabled": False} if epsilon == "off" else private)
    values |= {"task.path": gtsrb} if task == "signs" else {}
    return values | {"seed": seed, "workers": 1, "report": False, "evaluate-every": 10}


def score(values: dict) -> tuple[str, float]:
    """Return the name and the value of the score at the end, which is NaN after a divergence."""
    try:
        simulate(values, resume=True)
    except RunFailedError:
        return "", math.nan
    summary = json.loads(Path(values["out"], "summary.json").read_text())
    scores = {"loss": summary["loss"]} | summary["metrics"]
    name = next(name for name in ("accuracy", "fde_m", "loss") if name in scores)
    return name, scores[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--gtsrb", default="")
    parser.add_argument("--only", nargs="+", default=[f"{t}:{e}" for t in TASKS for e in RATES])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    print("| Task | ε | Score | Defaults | Best by hand | Its rate and batch | Worst by hand |")
    print("|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        started = {}
        for case in options.only:
            base, epsilon = settings_of(case, options.gtsrb, options.seed), case.split(":")[1]
            folder = options.out / f"{case.replace(':', '-')}-{options.seed}"
            started[case] = {"defaults": pool.submit(score, base | {"out": folder / "defaults"})}
            for rate, batch in itertools.product(RATES[epsilon], BATCHES[epsilon]):
                by_hand = {"train.learning-rate": rate, "train.batch-size": batch}
                values = base | by_hand | {"out": folder / f"{rate}-{batch}"}
                started[case][f"{rate}, {batch}"] = pool.submit(score, values)
        for case, runs in started.items():
            name, default = runs.pop("defaults").result()
            sign = -1 if name == "accuracy" else 1
            found = {label: run.result()[1] for label, run in runs.items()}
            ranked = sorted(found, key=lambda k: (math.isnan(found[k]), sign * found[k]))
            cells = default, found[ranked[0]], found[ranked[-1]]
            ours, best, worst = ("diverged" if math.isnan(c) else f"{c:.4g}" for c in cells)
            row = *case.split(":"), name, ours, best, ranked[0], worst
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
