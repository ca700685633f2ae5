"""`flwr run` on a Ray cluster of two nodes, whose workers can read none of the task's files."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from sojourn import simulate
from tests.processes import environment, serving, simulating_superlink

TASK = """
import os
from pathlib import Path

import ray
import torch

import sojourn
from sojourn.simulation.backends import broadcast

FOLDER = {folder!r}


class Network(torch.nn.Linear):
    def forward(self, inputs):
        if self.training and ray.is_initialized():
            Path(FOLDER, "trained on " + ray.get_runtime_context().get_node_id()).touch()
            if ray.get_runtime_context().get_actor_id():
                broadcast.reveal_gpus()  # as in a run on CUDA, which needs a GPU
                Path(FOLDER, "saw GPUs " + os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        return super().forward(inputs)


def task():
    Path(FOLDER, "task.py").unlink()  # whoever comes after the server finds nothing
    inputs = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
    parts = list(zip(inputs.split(30), inputs.argmax(dim=1).split(30)))
    return sojourn.Task(lambda: Network(4, 4), parts[1:], parts[0])
"""

GPUS = {"CUDA_VISIBLE_DEVICES": "3,5"}
CLUSTER = """
import pathlib, sys, time
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=200_000_000)
pathlib.Path("address.partial").write_text(cluster.address)
pathlib.Path("address.partial").rename("address")
time.sleep(600)
"""


@contextlib.contextmanager
def cluster(folder):
    """In a folder of its own, or Ray would take it for this machine's cluster ever after."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving([sys.executable, "-c", CLUSTER], environment(RAY_TMPDIR=scratch, **GPUS), folder),
    ):
        for _ in range(300):
            if not (folder / "address").exists():
                time.sleep(0.2)
        yield (folder / "address").read_text()


def test_two_nodes_give_the_same_run_as_the_local_pool(tmp_path):
    config = {"rounds": 3, "task.name": f"{tmp_path}/task.py:task", "report": False}
    config |= {"traffic.source": "highway", "privacy.seeded": True}
    (tmp_path / "task.py").write_text(source := TASK.format(folder=str(tmp_path)))
    simulate(config | {"out": tmp_path / "local"})
    (tmp_path / "task.py").write_text(source)
    (home := tmp_path / "flower").mkdir()
    with cluster(home) as address, simulating_superlink(home, RAY_ADDRESS=address) as flwr_run:
        status, output = flwr_run(
            Path(__file__).parent.parent / "app",
            config | {"out": str(tmp_path / "ray")},
            *("--federation-config", "num-supernodes=2 client-resources-num-cpus=1"),
        )
    assert status == "finished:completed", output
    assert len(list(tmp_path.glob("trained on *"))) == 2
    assert [path.name for path in tmp_path.glob("saw GPUs*")] == ["saw GPUs 3,5"]
    for name in ("attempts.csv", "model.safetensors"):
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()
