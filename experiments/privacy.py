"""Accuracy against ε, the choice of the default model, and masks against no masks.

python experiments/privacy.py    prints the tables of docs/privacy-results.md, and draws its plot
"""

import csv
import logging
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from flwr.app import Message

from sojourn import simulate
from sojourn.config.settings import IDEAL_WORLD
from sojourn.strategies import AVFL

SEEDS, EPSILONS = (0, 1, 2), (1, 3, 8)
TASKS = ("fashion-mnist-sample", "fashion-mnist")
PLOT = Path(__file__).parent.parent / "docs/accuracy-by-epsilon.svg"


class HalfDriveOff(AVFL):
    """Every other vehicle vanishes, and nobody takes its place: so timing cannot change cohorts."""

    needs_only_the_mean = True

    def next_replies(self) -> list[Message]:
        dispatcher = self.dispatcher
        if not dispatcher.accepted:
            dispatcher.cancel(dispatcher.unsettled[::2])
        return self.receive(len(awaited := dispatcher.unsettled), np.inf, awaited)


def run(settings: dict) -> tuple[float, set]:
    """The final accuracy in percent, and who delivered in which round."""
    settings = IDEAL_WORLD | settings | {"strategy.recipe": "paper"}
    with tempfile.TemporaryDirectory() as out:
        accuracy = simulate(settings | {"out": out, "evaluate-every": 0, "report": False}).accuracy
        attempts = csv.DictReader(Path(out, "attempts.csv").read_text().splitlines())
    return 100 * accuracy, {(a["round"], a["vehicle"]) for a in attempts if a["alpha"]}


def row(label: str, settings: dict) -> list[float]:
    found = [run(settings | {"seed": seed})[0] for seed in SEEDS]
    print(f"| {label} | {np.mean(found):.1f} | {min(found):.1f} to {max(found):.1f} |", flush=True)
    return found


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    for task in TASKS:
        found = [row(f"{task} | {e}", {"task.name": task, "privacy.epsilon": e}) for e in EPSILONS]
        axes.plot(EPSILONS, np.mean(found, axis=1), marker="o", label=task)
        axes.fill_between(EPSILONS, np.min(found, axis=1), np.max(found, axis=1), alpha=0.2)
    axes.set(xlabel="ε over a vehicle's life", ylabel="Test accuracy, %", xticks=EPSILONS)
    axes.legend()
    figure.savefig(PLOT, metadata={"Date": None})

    for model in ("linear", "mlp", "lenet"):
        row(model, {"task.model": model})

    fixed = {"traffic.source": "parked", "scheduler.name": "random", "round.growth": "constant"}
    for strategy in ("avfl", f"{__file__}:HalfDriveOff"):
        settings = fixed | {"strategy.name": strategy}
        masked, plain = (run(settings | {"secure-aggregation.enabled": on}) for on in (True, False))
        if masked[1] != plain[1]:
            raise SystemExit("The cohorts differ.")
        print(f"| {len(masked[1])} delivered | {masked[0]:.2f} | {plain[0]:.2f} |")


if __name__ == "__main__":
    main()
