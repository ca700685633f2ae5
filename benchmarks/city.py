"""The cost of a round, and memory, as the fleet grows to a city's.

The traffic is a generated trace with 5,000 vehicles on the road at all times, and the data is
generated too. Everything else is the default: DP, masks and the Mamba scheduler.

    python benchmarks/city.py [fleet] [rounds] [runs] [aggregation]
"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import sojourn

ON_ROAD, SIDE_M, SPEED_MPS, SECONDS = 5000, 3000.0, 14.0, 600
EXAMPLES, FEATURES, CLASSES = 30, 16, 10


def write_trace(path: Path) -> None:
    """Vehicles cross a square on straight streets, and a new one enters for each that leaves."""
    random, times = np.random.default_rng(0), np.arange(SECONDS)[:, None]
    driven_m = random.uniform(0, SIDE_M, ON_ROAD) + SPEED_MPS * times
    lap, along_m = np.divmod(driven_m, SIDE_M)
    across_m, eastward = random.integers(0, 31, ON_ROAD) * 100.0, np.arange(ON_ROAD) % 2 == 0
    columns = {
        "id": lap.astype(int) * ON_ROAD + np.arange(ON_ROAD),
        "time": times + 0 * lap,
        "x": np.where(eastward, along_m, across_m),
        "y": np.where(eastward, across_m, along_m),
    }
    pq.write_table(pa.table({name: values.ravel() for name, values in columns.items()}), path)


def write_data(path: Path, vehicles: int) -> None:
    random, count = np.random.default_rng(0), vehicles * EXAMPLES
    centres = random.standard_normal((CLASSES, FEATURES), np.float32)
    labels = random.integers(CLASSES, size=count + 1000)
    inputs = centres[labels] + random.standard_normal((len(labels), FEATURES), np.float32)
    np.savez(
        path,
        x_train=inputs[:count],
        y_train=labels[:count],
        x_test=inputs[count:],
        y_test=labels[count:],
    )


def memory_mb(process: psutil.Process) -> float:
    """Of a process and its workers, with shared pages counted once."""
    family = [process, *process.children(recursive=True)]
    return sum(member.memory_full_info().pss for member in family) / 1e6


def watched(settings: dict[str, object]) -> tuple[np.ndarray, list[float]]:
    """When each round of `sojourn run` ended, and its memory twice a second."""
    with tempfile.TemporaryDirectory() as out:
        pairs = [f"--set={key}={value}" for key, value in (settings | {"out": out}).items()]
        child = psutil.Popen(
            ["sojourn", "run", *pairs], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        samples = []
        while child.poll() is None:
            try:
                samples.append(memory_mb(child))
            except psutil.Error:
                continue
            time.sleep(0.5)
        summary = json.loads(Path(out, "summary.json").read_text())
        assert summary["stop_reason"] == "completed", summary
        return np.genfromtxt(Path(out, "rounds.csv"), delimiter=",", names=True)["wall_s"], samples


def fleet(folder: Path) -> None:
    write_trace(folder / "city.parquet")
    subprocess.run(
        ["sojourn", "traffic", folder / "city.parquet"], check=True, stdout=subprocess.DEVNULL
    )
    for vehicles in (1000, 100_000):
        write_data(folder / "data.npz", vehicles)
        ends_s, samples = watched(
            {
                "traffic.source": folder / "city.parquet",
                "task.name": folder / "data.npz",
                "task.partition": "iid",
                "fleet.size": vehicles,
                "rounds": 100,
                "round.growth": "constant",
                "privacy.turns": 10,
            }
        )
        print(
            f"{vehicles:,} vehicles: round 1 ends at {ends_s[0]:.1f} s, a round takes "
            f"{np.diff(ends_s).mean():.3f} s, and memory peaks at {max(samples):.0f} MB"
        )


def rounds(folder: Path) -> None:
    write_data(folder / "data.npz", 100)
    settings = {"task.name": folder / "data.npz", "rounds": 1000, "train.epochs": 1}
    _, samples = watched(settings | {"report": False, "traffic.source": "highway"})
    quarters = [f"{np.median(part):.0f}" for part in np.array_split(samples, 4)]
    print(f"1,000 rounds: {', '.join(quarters)} MB in each quarter of the run")


def runs(folder: Path) -> None:
    samples = []
    for seed in range(20):
        sojourn.simulate({"seed": seed, "rounds": 2, "out": folder / str(seed), "report": False})
        samples.append(psutil.Process().memory_info().rss / 1e6)
    print("20 runs in one process:", ", ".join(f"{samples[i]:.0f}" for i in (1, 9, 19)), end=" ")
    print("MB after runs 2, 10 and 20")


def aggregation(folder: Path) -> None:
    images = np.random.default_rng(0).integers(256, size=(1010, 12, 12, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % CLASSES
    np.savez(
        folder / "data.npz",
        x_train=images[10:],
        y_train=labels[10:],
        x_test=images[:10],
        y_test=labels[:10],
    )
    settings = {
        "task.name": folder / "data.npz",
        "task.model": "resnet18",
        "task.partition": "iid",
        "task.validation": 0,
    }
    settings |= {"fleet.size": 500, "round.vehicles": 500, "round.growth": "constant", "rounds": 1}
    settings |= {
        "traffic.source": "parked",
        "train.epochs": 1,
        "scheduler.name": "random",
        "report": False,
    }
    _, samples = watched(settings | {"privacy.enabled": False, "secure-aggregation.enabled": False})
    print(f"500 ResNet-18 updates of 45 MB each: memory peaks at {max(samples):.0f} MB")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    for name in sys.argv[1:] or ["fleet", "rounds", "runs", "aggregation"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(scratch))
