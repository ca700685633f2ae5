"""Run `signs`, `motion` and a frozen ResNet-18 with default settings, and print their table.

    python experiments/real_tasks.py OUT --gtsrb FOLDER --city SCENARIO.sumocfg

It skips the runs that have ended.
"""

import argparse
import json
import math
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from sojourn.config import settings
from sojourn.simulation.local import execute
from sojourn.simulation.run import SimulatedRun
from sojourn.tasks import motion
from sojourn.tasks.task import join

OPEN = {"privacy.enabled": False}
CENTRAL_RATES, CENTRAL_EPOCHS, CENTRAL_BATCH = (0.002, 0.005, 0.0125), 30, 256


def central_fde_m(workload) -> float:
    """Train the same model by Adam on all that the fleet has collected by the end of its run."""
    collection, task = workload.collection, workload.task
    added = (collection.added(v, driven_s) for v, driven_s in enumerate(collection.driven_s))
    parts = join([part for part in (*workload.data, *added) if part]), task.validation, task.test
    front = workload.model[0]
    (x, y), validation, test = ((front(x), y) for x, y in (part.tensors() for part in parts))
    results = []
    for rate in CENTRAL_RATES:
        torch.manual_seed(0)
        model = motion.predictor(task.validation.tensors()[0])[1:]
        adam = torch.optim.Adam(model.parameters(), fused=True)
        steps = CENTRAL_EPOCHS * math.ceil(len(y) / CENTRAL_BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, steps)
        for _ in range(CENTRAL_EPOCHS):
            for rows in torch.randperm(len(y)).split(CENTRAL_BATCH):
                adam.zero_grad()
                motion.smooth_distance_m(model(x[rows]), y[rows]).backward()
                adam.step()
                schedule.step()
        results.append([motion.fde_m(model(a), b).item() for a, b in (validation, test)])
    return min(results)[1]  # the rate is chosen on the validation data


def measure(values: dict) -> dict[str, float]:
    if not (path := values["out"] / "figures.json").is_file():
        torch.set_num_threads(1)
        shutil.rmtree(values["out"], ignore_errors=True)  # what an interruption left
        run = SimulatedRun(settings.load(values), resume=False)
        summary = execute(run)
        figures = summary.metrics | {"delivered": summary.delivered / summary.scheduled}
        if "fde_m" in figures and summary.epsilon is None:
            figures["central_fde_m"] = central_fde_m(run.workload)
        path.write_text(json.dumps(figures | {"virtual_s": summary.virtual_s}))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--gtsrb", default="")
    parser.add_argument("--city", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    signs = {"task.name": "signs", "task.path": options.gtsrb}
    tasks = {"motion": {"task.name": "motion"}, "signs": signs}
    cases = {
        f"{task}-{privacy}-{road}": tasks[task] | changes | {"traffic.source": source}
        for task in tasks
        for privacy, changes in (("open", OPEN), ("private", {"privacy.seeded": True}))
        for road, source in (("grid", "grid"), ("city", options.city))
    }
    cases["resnet-private-highway"] = {
        "task.model": "timm/resnet18.a1_in1k",
        "traffic.source": "highway",
    }
    cases = {name: values for name, values in cases.items() if re.search(options.only, name)}
    quick = {"workers": 1, "report": False, "evaluate-every": 0}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        started = {name: [] for name in cases}
        for seed in options.seeds:
            for name, values in cases.items():
                own = {"seed": seed, "out": options.out / f"{name}-{seed}"}
                started[name].append(pool.submit(measure, values | quick | own))
        for name, runs in started.items():
            found = [run.result() for run in runs]
            for key in found[0]:
                each = [figures[key] for figures in found]
                print(f"{name:24}{key:25}{np.mean(each):8.3f}  {np.round(each, 3)}", flush=True)


if __name__ == "__main__":
    main()
