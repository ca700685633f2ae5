import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import sumo
from flwr.app import ConfigRecord, Context, Message, RecordDict
from safetensors.numpy import load_file

from sojourn import simulate
from sojourn.client import app
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.simulation.traffic import programs
from tests.stage import QUICK, run, table

OWN_TASK = """
import os, torch
from torch import nn
from sojourn import Task

class Model(nn.Linear):
    def forward(self, x):
        if self.training and x[0, 0] == 7:
            {fault}
        return super().forward(x)

x = torch.linspace(-1, 1, 80).reshape(40, 2)
y = x.sum(1).numpy().astype("float64")
odd = torch.full((40, 2), 7.0), y
task = Task(lambda: Model({inputs}, 1), [{first}] + [(x, y)] * 3, (x, y),
            metrics={{"=worst": lambda out, y: (out[:, 0] - y).abs().max()}})
"""


def own_task(folder, fault="pass", first="(x, y)", inputs=2):
    (folder / "mine.py").write_text(OWN_TASK.format(fault=fault, first=first, inputs=inputs))
    return {
        "task.name": f"{folder}/mine.py:task",
        "traffic.source": "parked",
        "round.growth": "constant",
    }


def test_a_run_learns_and_its_folder_adds_up(tmp_path):
    summary = run(tmp_path, rounds=8, train__epochs=5, round__vehicles=10, strategy__recipe="paper")
    saved = json.loads((tmp_path / "summary.json").read_text())
    rounds, attempts = table(tmp_path / "rounds.csv"), table(tmp_path / "attempts.csv")
    assert saved["accuracy"] == summary.accuracy == float(rounds[-1]["accuracy"]) > 0.35
    assert (saved["format"], saved["rounds"], saved["stop_reason"]) == (1, 8, "completed")
    assert saved["scheduled"] == len(attempts) == sum(int(row["scheduled"]) for row in rounds)
    assert saved["delivered"] == sum(row["outcome"] == "delivered" for row in attempts)
    assert [row["delivered"] for row in rounds] == ["6", "7", "8", "9", "10", "10", "10", "10"]


@pytest.mark.parametrize("strategy", ["avfl", "port"])  # for which idle workers compute ahead
def test_one_seed_gives_one_model_with_any_workers_and_from_its_saved_configuration(
    tmp_path, strategy
):
    run(tmp_path / "a", workers=1, strategy__name=strategy)
    simulate(
        {**settings.read_file(tmp_path / "a/config.toml"), "workers": 2, "out": tmp_path / "b"}
    )
    run(tmp_path / "c", seed=1, strategy__name=strategy)
    for name in ("model.safetensors", "attempts.csv"):
        a, b, c = ((tmp_path / folder / name).read_bytes() for folder in "abc")
        assert a == b != c


def test_a_run_folder_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="never overwrites"):
        run(tmp_path)


def test_the_run_stops_when_the_traffic_ends(tmp_path):
    motorway = Path(sumo.SUMO_HOME, "tools/game/A10KW.sumocfg")
    summary = run(tmp_path, rounds=999, traffic__source=motorway, traffic__duration=30)
    assert (summary.stop_reason, summary.virtual_s) == ("traffic-ended", 30)
    assert "the traffic ended" in summary.describe()
    assert summary.accuracy is not None


def test_a_run_that_delivers_nothing_fails_and_says_why(tmp_path):
    with pytest.raises(RunFailedError, match=r"round\.deadline"):
        run(tmp_path / "a", round__deadline=0.44)
    with pytest.raises(RunFailedError, match="too few vehicles came into coverage"):
        run(
            tmp_path / "b",
            traffic__source="highway",
            traffic__density=1,
            roadside__positions="0,9999",
        )


def test_a_users_regression_task(tmp_path):
    summary = run(tmp_path / "out", own_task(tmp_path), rounds=8, train__epochs=5)
    assert summary.accuracy is None
    assert summary.loss < 1e-3
    assert summary.metrics["=worst"] < 0.1
    assert "'=worst" in table(tmp_path / "out/rounds.csv")[0]  # stays text in a spreadsheet


@pytest.mark.parametrize("fault", ["raise OSError", "x = x * torch.nan", "os._exit(9)"])
def test_a_failing_vehicle_costs_only_its_own_update(tmp_path, fault):
    summary = run(tmp_path / "out", own_task(tmp_path, fault, first="odd"), workers=1)
    assert summary.outcomes == {"delivered": 6, "failed": 2}
    assert np.isfinite(load_file(tmp_path / "out/model.safetensors")["weight"]).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"inputs": 3}, "does not fit the data of vehicle 0"),
        ({"first": "(x, y), (x[:, :1], y)"}, "does not fit the data of vehicle 1"),
        ({"first": "(x[:0], y[:1])"}, "vehicle 0 cannot be used"),
        ({"first": "undefined"}, "cannot import.*NameError"),
    ],
)
def test_a_broken_task_fails_before_round_one(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(tmp_path / "out", own_task(tmp_path, **changes))
    assert not (tmp_path / "out").exists()


def test_early_stopping_watches_the_validation_loss(tmp_path):
    stopping = {"early-stopping.patience": 2, "early-stopping.min-improvement": 9}
    summary = run(tmp_path, stopping, rounds=99)
    assert (summary.rounds, summary.stop_reason) == (3, "early-stopping")


@pytest.mark.parametrize("name", ["dhm", "ruan", "fednova", "fedbuff", "fedasync", "fadas", "port"])
def test_every_strategy_runs_on_the_road(tmp_path, name):
    summary = run(tmp_path, strategy__name=name, traffic__source="highway", task__model="mlp")
    assert summary.loss < 0.9 * summary.first_scores["loss"]
    assert summary.scheduled == len(table(tmp_path / "attempts.csv"))


def test_port_gets_a_stale_vehicles_unfinished_work(tmp_path):
    port = {"strategy.name": "port", "strategy.options": "staleness_bound=1, buffer_size=2"}
    run(
        tmp_path,
        port,
        traffic__source="parked",
        task__partition="iid",
        train__epochs=9,
        task__model="mlp",
        fleet__sample_ms=50,
        strategy__recipe="paper",
    )
    done = {
        int(a["steps"]) for a in table(tmp_path / "attempts.csv") if a["outcome"] == "delivered"
    }
    assert min(done) < max(done) == 18


@pytest.fixture
def highway_empty_at_first(tmp_path):
    line = ["--grid", "--grid.x-number", "2", "--grid.y-number", "1", "--grid.length", "1000"]
    programs.run("netgenerate", [*line, "-S", "30", "-o", "a.net.xml"], "a highway", tmp_path)
    flow = '<flow id="f" from="A0B0" to="A0B0" begin="90" end="900" period="2" departSpeed="max"/>'
    (tmp_path / "a.rou.xml").write_text(f"<routes>{flow}</routes>")
    (tmp_path / "a.sumocfg").write_text(
        '<configuration><n v="a.net.xml"/><r v="a.rou.xml"/></configuration>'
    )
    return tmp_path / "a.sumocfg"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAvg", "min_train_nodes=5"),
        ("FedProx", "proximal_mu=0.1"),
        ("FedAdam", "eta=0.01"),
        ("Krum", ""),
    ],
)
def test_flowers_strategies_finish_under_traffic(tmp_path, highway_empty_at_first, name, options):
    stock = {"strategy.name": f"flwr.serverapp.strategy:{name}", "strategy.options": options}
    for folder, source in (("full", "highway"), ("empty", highway_empty_at_first)):
        summary = run(
            tmp_path / folder,
            stock,
            traffic__source=source,
            task__model="mlp",
            task__partition="iid",
        )
        assert summary.stop_reason == "completed"
        assert summary.loss < 0.9 * summary.first_scores["loss"]
    assert summary.virtual_s > 90


def test_the_proximal_term_holds_a_vehicle_near_the_global_model(tmp_path):
    def loss(mu):
        stock = {
            "strategy.name": "flwr.serverapp.strategy:FedProx",
            "strategy.options": f"proximal_mu={mu}",
        }
        return run(tmp_path / f"out{mu}", own_task(tmp_path) | stock, train__epochs=9).loss

    assert loss(10) > 10 * loss(0.01)


def test_a_masked_round_waits_longer_on_a_thin_road(tmp_path):
    thin = {"traffic__source": "highway", "traffic__density": 1.2, "rounds": 3}
    assert run(tmp_path, secure_aggregation__enabled=True, **thin).delivered >= 5


def test_logit_adjustment_keeps_a_label_that_no_vehicle_of_the_round_has():
    config = settings.load(QUICK, {"task.dirichlet-alpha": 0.01, "task.model": "linear"})
    falls = []
    for strength in (0, 1):
        workload = Supervised(settings.load(config, {"train.logit-adjustment": strength}))
        vehicle = int(workload.examples.argmax())
        absent, bias = workload.task.label_counts[vehicle] == 0, workload.model[-1].bias
        before = bias.detach().clone()
        train(workload, vehicle, 1)
        falls.append((before - bias.detach())[absent].sum())
        assert not workload.model._forward_hooks
    assert 0 < falls[1] < falls[0] / 10


@pytest.mark.parametrize(("steps", "examples"), [(2, 32), (20, 96)])
def test_an_update_is_weighed_by_the_examples_that_it_saw(steps, examples):
    changes = {
        "task.partition": "iid",
        "task.validation": 0.04,
        "task.model": "linear",
        "train.epochs": 5,
    }
    workload = Supervised(settings.load(QUICK, changes))
    assert train(workload, 0, steps)["num-examples"] == examples  # it holds 96, in batches of 16


def train(workload, vehicle, steps):
    context = Context(0, 0, {"partition-id": vehicle, "sojourn-simulated": True}, RecordDict(), {})
    message = Message(RecordDict({"config": ConfigRecord({"assigned-steps": steps})}), 0, "train")
    return workload.train(message, context, np.random.default_rng(0))["metrics"]


def test_a_run_frees_the_one_before(tmp_path):
    first = []
    simulate(
        QUICK | {"out": tmp_path / "a"}, lambda _: first.append(weakref.ref(app._loaded[0][1]))
    )
    run(tmp_path / "b")
    assert first[0]() is None
