"""Spawned workers, as with CUDA or on macOS, give what forked ones give."""

import os
import subprocess
import sys
from functools import partial

import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from typer.testing import CliRunner

from sojourn import cli, simulate
from sojourn.errors import RunFailedError
from sojourn.simulation import local
from sojourn.simulation.backends.pool import WorkerPool
from tests.stage import QUICK

SMALL = {"rounds": 1, "workers": 1, "report": False, "traffic.source": "highway"}
TASK = """
import torch
import sojourn

torch.manual_seed(0)

def task():
    inputs = torch.randn(900, 4)  # another process would draw others
    parts = list(zip(inputs.split(30), inputs.argmax(dim=1).split(30)))
    return sojourn.Task(lambda: torch.nn.Linear(4, 4), parts[1:], parts[0])
"""
SCRIPT = """
from sojourn.simulation import local

print("began", flush=True)
pool = local.WorkerPool
for fork in (True, False):
    torch.manual_seed(1)
    local.WorkerPool = lambda *arguments, **options: pool(*arguments, **options | dict(fork=fork))
    sojourn.simulate({config} | dict(out=str(fork)))
"""
SPAWNING = """
from pathlib import Path
from sojourn.simulation import local
from sojourn.simulation.backends.pool import WorkerPool

def spawning(*arguments, **options):
    Path(__file__).with_name("spawned").touch()
    return WorkerPool(*arguments, **options | dict(fork=False))

if Path(__file__).with_name("spawn").exists():
    local.WorkerPool = spawning
"""


def same_both_ways(folder, monkeypatch, config):
    simulate(config | {"out": folder / "True"})
    monkeypatch.setattr(local, "WorkerPool", lambda *a, **k: WorkerPool(*a, **k | {"fork": False}))
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as on macOS
    summary = simulate(config | {"out": folder / "False"})
    return summary.delivered and same_results(folder)


def same_results(folder):
    return all(
        (folder / "True" / name).read_bytes() == (folder / "False" / name).read_bytes()
        for name in ("model.safetensors", "attempts.csv")
    )


@pytest.mark.parametrize(
    "config",
    [
        {"round.vehicles": 8},
        {
            "task.name": "radio",
            "traffic.duration": 30,
            "roadside.units": 3,
            "edge.updates": 5,
            "edge.episodes": 1,
            "privacy.seeded": True,
        },
    ],
    ids=["private and masked", "radio"],
)
def test_spawned_workers_give_the_same_model(tmp_path, monkeypatch, caplog, capfd, config):
    assert same_both_ways(tmp_path, monkeypatch, SMALL | config)
    assert "anew" not in caplog.text + capfd.readouterr().err


def test_a_task_that_cannot_be_pickled_is_made_anew(tmp_path, monkeypatch, caplog):
    source = TASK.replace(
        "def task():", "import threading\n\ndef task():\n    torch.manual_seed(0)"
    )
    source = source.replace("parts[0])", "parts[0], loss=Loss())")
    source += "class Loss(torch.nn.CrossEntropyLoss):\n    lock = threading.Lock()\n"
    (tmp_path / "locked.py").write_text(source)
    config = QUICK | SMALL | {"task.name": f"{tmp_path}/locked.py:task"}
    assert same_both_ways(tmp_path, monkeypatch, config)
    assert "each makes it anew" in caplog.text


def test_a_script_needs_no_guard_and_may_hold_its_own_task(tmp_path):
    config = QUICK | SMALL | {"task.name": "__main__:task"}
    (tmp_path / "script.py").write_text(TASK + SCRIPT.format(config=config))
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.count("began") == 1
    assert same_results(tmp_path)


def test_compare_spawns_workers_for_a_task_file_whose_model_is_a_lambda(tmp_path):
    source = TASK.replace("def task():", "def task():\n    torch.manual_seed(0)")
    (tmp_path / "mine.py").write_text(source + SPAWNING)
    config = QUICK | SMALL | {"task.name": f"{tmp_path}/mine.py:task"}
    simulate(config | {"out": tmp_path / "True"})
    (tmp_path / "spawn").touch()
    pairs = [f"--set={key}={value}" for key, value in config.items()]
    pairs += ["--vary=scheduler.name=greedy", "--seeds=1", f"--out={tmp_path}/compared"]
    result = CliRunner().invoke(cli.app, ["compare", *pairs])
    assert result.exit_code == 0, result.output
    next(tmp_path.glob("compared/runs/*_seed0")).rename(tmp_path / "False")
    assert (tmp_path / "spawned").exists()
    assert same_results(tmp_path)


@pytest.mark.parametrize(
    ("fork", "prepare", "cause"),
    [
        (True, partial(os._exit, 7), "died with code 7"),
        (True, partial(int, "seven"), "ValueError.*seven"),
        (False, partial(os._exit, 7), "died with code 7"),
    ],
)
def test_a_worker_that_cannot_start_ends_the_run(fork, prepare, cause):
    with pytest.raises(RunFailedError, match=f"worker process could not start.*{cause}"):
        WorkerPool(ClientApp(), 1, fork, prepare)


def test_a_dead_worker_is_replaced_only_while_its_successors_start(tmp_path):
    def prepare():
        if (tmp_path / "broken").exists():
            os._exit(7)

    app = ClientApp()
    app.train()(lambda message, context: os._exit(3))
    pool = WorkerPool(app, 1, prepare=prepare)
    (reply,) = pool.send_and_receive([Message(RecordDict(), 0, "train")])
    assert reply.error.reason == "its worker died (code 3)"
    (tmp_path / "broken").touch()
    with pytest.raises(RunFailedError, match="code 7"):
        pool.send_and_receive([Message(RecordDict(), 0, "train")])
