"""A round on real Flower processes: Sojourn beside stock FedAvg with an Opacus client, on the same
nodes, and beside its own simulation. It needs what tests/deploy/engine.py needs.

    PYTHONPATH=. python benchmarks/deployment.py
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

import sojourn
from sojourn.config import settings
from sojourn.simulation.run import load_workload
from tests.deploy.fleet import running

VEHICLES, ROUNDS = 6, 6
JOB = {"rounds": ROUNDS, "round.vehicles": VEHICLES, "privacy.turns": 4 * ROUNDS, "train.epochs": 1}
JOB |= {"traffic.speed-mps": 1, "roadside.radius-m": 600, "round.deadline": 60, "report": False}


def round_s(rows: list[dict[str, str]]) -> float:
    return float(np.mean(np.diff([float(row["virtual_s"]) for row in rows])))


if __name__ == "__main__":
    unmasked = {"secure-aggregation.enabled": False}
    with (
        tempfile.TemporaryDirectory() as name,
        running(Path(name), VEHICLES, JOB | unmasked) as fleet,
    ):
        fleet.wait_for_end("run")
        plain_s = round_s(fleet.table("rounds", "run"))
        fleet.start_run("masked", **{"secure-aggregation.enabled": True})
        fleet.wait_for_end("masked")
        masked_s = round_s(fleet.table("rounds", "masked"))
        step_s = np.array([node.status.step_s for node in fleet.overview().nodes if node.status])

        shutil.copytree(
            Path(__file__).parent / "stock_deployment", fleet.folder / "server/public/stock"
        )
        for helper in ("helper-0", "helper-1"):  # stock FedAvg would ask them to train
            fleet.engine.stop(f"{helper}-supernode")
        output = fleet.engine.run("desk", "flwr", "run", "/box/stock", "--stream", timeout_s=400)
        stock_s = json.loads(re.search(r"round_s (\[.*\])", output.stdout + output.stderr)[1])
        stock_s = float(np.mean(stock_s[1:]))
        print(f"Stock {stock_s:.1f} s, Sojourn {plain_s:.1f} s, with masks {masked_s:.1f} s")

        # A message's cost is read off the unmasked run; the masked one is then a true prediction.
        config = settings.load(fleet.folder / "server/public/settings.toml")
        turns = fleet.table("attempts", "run")
        compute_s = np.mean([int(turn["steps"]) for turn in turns]) * step_s.mean()
        overhead_s = (
            np.mean([float(t["end_s"]) - float(t["start_s"]) for t in turns]) - compute_s
        ) / 2
        config = settings.load(config, {"fleet.step-ms": 0})  # the samples bear all of a step
        workload = load_workload(config)
        measured = {
            "radio.overhead-s": overhead_s,
            "fleet.sample-ms": 1e3 * np.median(step_s) / workload.step_cost.mean(),
            "fleet.sample-sigma": np.log(step_s).std(),
        }
        print("Measured:", {key: round(float(value), 3) for key, value in measured.items()})
        for masks, real_s in ((False, plain_s), (True, masked_s)):
            rows, own = [], {"secure-aggregation.enabled": masks, "out": Path(name, str(masks))}
            sojourn.simulate(settings.load(config, measured | own), rows.append)
            print(f"Masks {masks}: simulated {round_s(rows):.1f} s, deployed {real_s:.1f} s")
