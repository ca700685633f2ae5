"""Reward and decision time of trained policies as the fleet grows, after MR-VFL's Fig. 10.

    sojourn scheduler train --encoder lstm --out lstm
    python experiments/encoders.py sojourn/scheduler/trained lstm ...

The vehicles are parked, so that all of them are candidates in every round.
"""

import logging
import sys
from pathlib import Path

import torch

from sojourn.config import settings
from sojourn.lab import evaluation
from sojourn.scheduler.policies.learned import Learned, load_actor

WORLD = {"task.name": "fashion-mnist", "traffic.source": "parked", "privacy.enabled": False}
WORLD |= settings.IDEAL_WORLD | {"strategy.recipe": "paper"}

if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    actors = [load_actor(Path(folder, "policy.safetensors")) for folder in sys.argv[1:]]
    print("| Vehicles | " + " | ".join(actor.shape.encoder for actor in actors) + " |")
    for vehicles in (50, 200, 500, 1000):
        cases, cells = (
            list(evaluation.worlds(settings.load(WORLD, {"fleet.size": vehicles}), 5)),
            [],
        )
        for actor in actors:
            mean = evaluation.mean_of([evaluation.measure(*case, Learned(actor)) for case in cases])
            cells.append(f"{mean['reward']:.2f}, {mean['decision_ms']:.1f} ms")
        print(f"| {vehicles} | " + " | ".join(cells) + " |", flush=True)
