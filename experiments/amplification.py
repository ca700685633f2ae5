"""How accuracy depends on α = β^exponent. The fit is the scheduler's stand-in for learning.

Each figure is the validation accuracy, averaged over the second half of a run's rounds.
"""

import logging
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np

from sojourn import simulate
from sojourn.config.settings import IDEAL_WORLD
from sojourn.scheduler import Offer

EXPONENTS, SEEDS = (0.0, 0.15, 0.3, 0.5), (101, 102)
OPEN = {"privacy.enabled": False, "secure-aggregation.enabled": False}
SHARED = {"task.name": "fashion-mnist", "traffic.source": "highway", "scheduler.name": "greedy"}
SHARED |= IDEAL_WORLD | {"strategy.recipe": "paper", "evaluate-on": "validation"}
SETTINGS = {"open": OPEN, "private": {}}


def accuracy(settings: dict, exponent: float) -> float:
    fill, found = Offer.fill, []
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(
            Offer, "fill", lambda o, plan: fill(o, replace(plan, alpha_exponent=exponent))
        ),
    ):
        simulate(
            SHARED | settings | {"rounds": 20, "report": False, "out": out},
            lambda row: found.append(row["accuracy"]),
        )
    return 100 * float(np.mean(found[10:]))


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    means = []
    for name, settings in SETTINGS.items():
        means.append(
            [np.mean([accuracy(settings | {"seed": s}, e) for s in SEEDS]) for e in EXPONENTS]
        )
        print(f"| {name} | " + " | ".join(f"{mean:.1f}" for mean in means[-1]) + " |", flush=True)
    curve, slope, level = np.polyfit(EXPONENTS, np.mean(means, axis=0), 2)
    print(f"best exponent {-slope / (2 * curve):.2f}, penalty {-curve / level:.2f}")
